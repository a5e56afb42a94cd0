//! The operations on stacks of experts.

use std::ffi::c_char;

use skinnygemm::internal::bindings::With;
use skinnygemm::{Experts, GroupedLinear};

use crate::options::{finish, operate};
use crate::pointers::{Growing, parsed};
use crate::tensor::{optional_view, view, view_mut};
use crate::weight::packed_or_dense;
use crate::{sg_options, sg_status, sg_tensor, sg_weight};

/// The operands of `sg_experts`. It needs `x`, `ids`, `weights`, `out`, and each projection in one of its two forms.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct sg_experts_args {
    /// `sizeof(sg_experts_args)`.
    pub struct_size: usize,
    /// `[..., H]`, of f32, f16 or bf16.
    pub x: *const sg_tensor,
    /// A stack of `[E, 2I, H]`, or of `[E, I, H]` with an activation that is not gated.
    pub gate_up: *const sg_weight,
    /// Or your own tensor of that shape.
    pub dense_gate_up: *const sg_tensor,
    /// A stack of `[E, H, I]`.
    pub down: *const sg_weight,
    /// Or your own tensor of that shape.
    pub dense_down: *const sg_tensor,
    /// Each token's experts: `[..., top_k]`, of i32 or i64. One that names no expert, such as -1, contributes nothing.
    pub ids: *const sg_tensor,
    /// The router's weights: `[..., top_k]`, of f32, f16 or bf16.
    pub weights: *const sg_tensor,
    /// `[..., H]`, of f32, f16 or bf16.
    pub out: *const sg_tensor,
    /// `[E, 2I]`, or `[E, I]`.
    pub gate_up_bias: *const sg_tensor,
    /// `[E, H]`.
    pub down_bias: *const sg_tensor,
    /// A vector of i32 or i64 that gives each id its expert in the stacks, or a negative number for none.
    pub expert_map: *const sg_tensor,
    /// Is added to the sum, and broadcasts to `out`. It may be `out` itself.
    pub residual: *const sg_tensor,
    /// What follows `gate_up`, as in `sg_linear_args`. NULL is "swiglu".
    pub activation: *const c_char,
    /// A format such as "int8-g128" that the input of each projection is first quantized to. This loses accuracy.
    pub quantize_x: *const c_char,
    /// Unless 0, the router's weights multiply `x` instead of the experts' results, as in Llama 4.
    pub weights_on_input: i64,
    /// Unless 0, the bits of a token's result depend neither on the other tokens nor on their number.
    pub batch_invariant: i64,
}

// SAFETY: it is its size, then pointers and numbers of 8 bytes.
unsafe impl Growing for sg_experts_args {
    const FIRST_SIZE: usize = 136;
}

/// A mixture-of-experts layer: `out = sum over j of weights[j] * (down[e] h + down_bias[e]) + residual`. There `e` is
/// `ids[j]`, or `expert_map[ids[j]]`, and `h = activation(gate_up[e] x + gate_up_bias[e])`, rounded to the type of `x`.
/// Ids are never read back from the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_experts(args: *const sg_experts_args, options: *const sg_options) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        operate("sg_experts", args, options, |args, options| {
            let (input, out) = (Experts::input(view("x", args.x)?), view_mut("out", args.out)?);
            let gate_up = packed_or_dense(["gate_up", "dense_gate_up"], args.gate_up, args.dense_gate_up)?;
            let call = input
                .stacks(gate_up, packed_or_dense(["down", "dense_down"], args.down, args.dense_down)?)
                .routing(view("ids", args.ids)?, view("weights", args.weights)?)
                .with(optional_view("gate_up_bias", args.gate_up_bias)?, Experts::gate_up_bias)
                .with(optional_view("down_bias", args.down_bias)?, Experts::down_bias)
                .with(optional_view("expert_map", args.expert_map)?, Experts::expert_map)
                .with(optional_view("residual", args.residual)?, Experts::residual)
                .with(parsed("activation", args.activation)?, Experts::activation)
                .with(parsed("quantize_x", args.quantize_x)?, Experts::quantize_x)
                .weights_on_input(args.weights_on_input != 0)
                .batch_invariant(args.batch_invariant != 0);
            finish!(call, options, out)
        })
    }
}

/// The operands of `sg_grouped_linear`. It needs `x`, `ids`, `out` and one of the two stacks.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct sg_grouped_linear_args {
    /// `sizeof(sg_grouped_linear_args)`.
    pub struct_size: usize,
    /// `[..., K]`, or `[..., top_k, K]` with a row for each choice, of f32, f16 or bf16.
    pub x: *const sg_tensor,
    /// A stack of `[E, N, K]`.
    pub stack: *const sg_weight,
    /// Or your own tensor of that shape.
    pub dense_stack: *const sg_tensor,
    /// Each token's experts: `[..., top_k]`, of i32 or i64. One that names no expert, such as -1, gives zeros.
    pub ids: *const sg_tensor,
    /// `[..., top_k, N]`, or `[..., top_k, N / 2]` with a gated activation, of f32, f16 or bf16.
    pub out: *const sg_tensor,
    /// `[E, N]`.
    pub bias: *const sg_tensor,
    /// A vector of i32 or i64 that gives each id its expert in the stack, or a negative number for none.
    pub expert_map: *const sg_tensor,
    /// As in `sg_linear_args`.
    pub activation: *const c_char,
    /// A format such as "int8-g128" that `x` is first quantized to. This loses accuracy.
    pub quantize_x: *const c_char,
    /// Unless 0, the bits of a token's result depend neither on the other tokens nor on their number.
    pub batch_invariant: i64,
}

// SAFETY: it is its size, then pointers and numbers of 8 bytes.
unsafe impl Growing for sg_grouped_linear_args {
    const FIRST_SIZE: usize = 88;
}

/// One projection of an expert layer: `out[..., j, :] = activation(stack[e] x + bias[e])`, where `e` is `ids[..., j]`,
/// or `expert_map` of that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_grouped_linear(
    args: *const sg_grouped_linear_args,
    options: *const sg_options,
) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        operate("sg_grouped_linear", args, options, |args, options| {
            let (input, out) = (GroupedLinear::input(view("x", args.x)?), view_mut("out", args.out)?);
            let call = input
                .stack(packed_or_dense(["stack", "dense_stack"], args.stack, args.dense_stack)?, view("ids", args.ids)?)
                .with(optional_view("bias", args.bias)?, GroupedLinear::bias)
                .with(optional_view("expert_map", args.expert_map)?, GroupedLinear::expert_map)
                .with(parsed("activation", args.activation)?, GroupedLinear::activation)
                .with(parsed("quantize_x", args.quantize_x)?, GroupedLinear::quantize_x)
                .batch_invariant(args.batch_invariant != 0);
            finish!(call, options, out)
        })
    }
}
