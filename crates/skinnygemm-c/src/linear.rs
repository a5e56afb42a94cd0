//! The linear operation.

use std::ffi::c_char;

use skinnygemm::Linear;
use skinnygemm::internal::bindings::With;

use crate::options::{finish, operate};
use crate::pointers::{Growing, parsed, size};
use crate::tensor::{optional_view, scale, view, view_mut};
use crate::weight::packed_or_dense;
use crate::{sg_options, sg_status, sg_tensor, sg_weight};

/// The operands of `sg_linear`. It needs `x`, `out` and one of the two weights.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct sg_linear_args {
    /// `sizeof(sg_linear_args)`.
    pub struct_size: usize,
    /// `[..., K]`, of f32, f16, bf16, an FP8 type or i8.
    pub x: *const sg_tensor,
    /// A packed `[N, K]` weight.
    pub weight: *const sg_weight,
    /// Or your own `[N, K]` matrix, of any type that `x` can have.
    pub dense_weight: *const sg_tensor,
    /// `[..., N]`, or `[..., N / 2]` with a gated activation, of f32, f16, bf16 or an FP8 type.
    pub out: *const sg_tensor,
    /// `[N]`, or what broadcasts to `[..., N]`.
    pub bias: *const sg_tensor,
    /// Is added after the activation, and broadcasts to `out`. It may be `out` itself.
    pub residual: *const sg_tensor,
    /// Multiplies `x`: one value, `[..., 1]` or `[..., groups]`.
    pub x_scale: *const sg_tensor,
    /// Multiplies `dense_weight`: one value, `[N]` or `[N, 1]`.
    pub weight_scale: *const sg_tensor,
    /// One value that multiplies the result, just before the rounding.
    pub out_scale: *const sg_tensor,
    /// "relu", "relu2", "gelu", "gelu_tanh" or "silu", or the gated "swiglu", "geglu" or "geglu_tanh". The gate is the
    /// first N / 2 rows. "swiglu(alpha=A,beta=B,limit=L,interleaved)", with any of those settings, gives
    /// `g * sigmoid(A * g) * (u + B)` for `g = min(gate, L)` and `u = clamp(up, -L, L)`. By default A is 1, B is 0, and
    /// there is no limit. With "interleaved", each row of the gate is followed by its partner.
    pub activation: *const c_char,
    /// A format such as "int8-g128" that `x` is quantized to, after any norm. This loses accuracy.
    pub quantize_x: *const c_char,
    /// The columns of a group of `x_scale`, where their number leaves it open.
    pub x_group_size: i64,
    /// Unless 0, the bits of a row depend neither on the size of the batch nor on its place in it.
    pub batch_invariant: i64,
    /// A gain of shape `[K]`. Each row of `x` first becomes `x * gain / sqrt(mean(x^2) + eps)`, rounded to its type.
    pub rms_norm: *const sg_tensor,
    /// Of that norm, such as 1e-6.
    pub eps: f64,
}

// SAFETY: it is its size, then pointers and numbers of 8 bytes.
unsafe impl Growing for sg_linear_args {
    const FIRST_SIZE: usize = 112;
}

/// `out = (activation(x_scale * weight_scale * x W^T + bias) + residual) * out_scale`, in f32 and rounded once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_linear(args: *const sg_linear_args, options: *const sg_options) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        operate("sg_linear", args, options, |args, options| {
            let (input, out) = (Linear::input(view("x", args.x)?), view_mut("out", args.out)?);
            let call = input
                .weight(packed_or_dense(["weight", "dense_weight"], args.weight, args.dense_weight)?)
                .with(optional_view("bias", args.bias)?, Linear::bias)
                .with(optional_view("residual", args.residual)?, Linear::residual)
                .with(scale("x_scale", args.x_scale)?, Linear::x_scale)
                .with(scale("weight_scale", args.weight_scale)?, Linear::weight_scale)
                .with(scale("out_scale", args.out_scale)?, Linear::out_scale)
                .with(parsed("activation", args.activation)?, Linear::activation)
                .with(optional_view("rms_norm", args.rms_norm)?, |call, gain| call.rms_norm(gain, args.eps as f32))
                .with(parsed("quantize_x", args.quantize_x)?, Linear::quantize_x)
                .with(Some(size("x_group_size", args.x_group_size)?).filter(|&size| size > 0), Linear::x_group_size)
                .batch_invariant(args.batch_invariant != 0);
            finish!(call, options, out)
        })
    }
}
