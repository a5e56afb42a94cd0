//! Casts and quantizers.

use std::ffi::c_char;

use skinnygemm::internal::bindings::With;
use skinnygemm::{Convert, DType, DynamicQuantize, Scale, View};

use crate::options::{finish, operate};
use crate::pointers::{Growing, optional, parsed, required, size};
use crate::status::{Outcome, invalid, require};
use crate::tensor::{optional_view, scale, view, view_mut};
use crate::{sg_dtype, sg_options, sg_status, sg_tensor};

/// The operands of `sg_cast`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct sg_cast_args {
    /// `sizeof(sg_cast_args)`.
    pub struct_size: usize,
    /// Of any type.
    pub x: *const sg_tensor,
    /// Of any type, with the shape of `x`.
    pub out: *const sg_tensor,
    /// Unless 0, a value past the range of an FP8 type becomes infinity or NaN instead of its largest.
    pub no_saturate: i64,
}

// SAFETY: it is its size, then pointers and numbers of 8 bytes.
unsafe impl Growing for sg_cast_args {
    const FIRST_SIZE: usize = 32;
}

/// Converts each element with one rounding, as ONNX's Cast does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_cast(args: *const sg_cast_args, options: *const sg_options) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        operate("sg_cast", args, options, |args, options| {
            let (x, out) = (view("x", args.x)?, view_mut("out", args.out)?);
            finish!(Convert::cast(x, out.view().dtype()).saturate(args.no_saturate == 0), options, out)
        })
    }
}

/// The operands of the three linear quantizers. They need `x`, `scale` and `out`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct sg_quantize_args {
    /// `sizeof(sg_quantize_args)`.
    pub struct_size: usize,
    /// The values, or for `sg_dequantize_linear` the codes.
    pub x: *const sg_tensor,
    /// One value, a vector along `axis`, a tensor of the rank of `x` that broadcasts to it, or one value for each
    /// block.
    pub scale: *const sg_tensor,
    /// With the shape of `scale` and the type of the codes.
    pub zero_point: *const sg_tensor,
    /// With the shape of `x`.
    pub out: *const sg_tensor,
    /// The type of the codes, which only `sg_fake_quantize` needs to be told.
    pub code_dtype: *const sg_dtype,
    /// The axis of a vector of scales, or of the blocks. NULL means 1, and -1 is the last.
    pub axis: *const i64,
    /// The elements along that axis that share a scale. 0 means that there are no blocks.
    pub block_size: i64,
    /// As in `sg_cast_args`.
    pub no_saturate: i64,
}

// SAFETY: it is its size, then pointers and numbers of 8 bytes.
unsafe impl Growing for sg_quantize_args {
    const FIRST_SIZE: usize = 72;
}

/// `start` gets `x`, the scale, the type of the codes if the caller names it, and that of `out`.
unsafe fn quantizer(
    function: &str,
    args: *const sg_quantize_args,
    options: *const sg_options,
    start: impl for<'a> FnOnce(View<'a>, Scale<'a>, Option<DType>, DType) -> Outcome<Convert<'a>>,
) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        operate(function, args, options, |args, options| {
            let (x, out) = (view("x", args.x)?, view_mut("out", args.out)?);
            let code = optional("code_dtype", args.code_dtype)?.map(|dtype| dtype.checked());
            let code = code.transpose().map_err(|failure| failure.within("code_dtype"))?;
            let call = start(x, required("scale", scale("scale", args.scale)?)?, code, out.view().dtype())?
                .with(optional_view("zero_point", args.zero_point)?, Convert::zero_point)
                .with(optional("axis", args.axis)?.map(|&axis| axis as isize), Convert::axis)
                .block_size(size("block_size", args.block_size)?)
                .saturate(args.no_saturate == 0);
            finish!(call, options, out)
        })
    }
}

fn check_codes(name: &str, dtype: DType, named: Option<DType>) -> Outcome<DType> {
    let named = named.unwrap_or(dtype);
    require!(named == dtype, "code_dtype is {named}, but the codes in {name} are {dtype}");
    Ok(dtype)
}

/// `out = saturate(round(x / scale) + zero_point)`, as ONNX's QuantizeLinear.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_quantize_linear(args: *const sg_quantize_args, options: *const sg_options) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        quantizer("sg_quantize_linear", args, options, |x, scale, code, out| {
            Ok(Convert::quantize(x, scale, check_codes("out", out, code)?))
        })
    }
}

/// `out = (x - zero_point) * scale`, as ONNX's DequantizeLinear.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_dequantize_linear(args: *const sg_quantize_args, options: *const sg_options) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        quantizer("sg_dequantize_linear", args, options, |x, scale, code, _| {
            check_codes("x", x.dtype(), code).map(|_| Convert::dequantize(x, scale))
        })
    }
}

/// Both of those in one pass, through codes of `code_dtype`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_fake_quantize(args: *const sg_quantize_args, options: *const sg_options) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        quantizer("sg_fake_quantize", args, options, |x, scale, code, _| {
            let code = code.ok_or_else(|| invalid!("code_dtype is NULL; name the type that x is rounded to"))?;
            Ok(Convert::fake_quantize(x, scale, code))
        })
    }
}

/// The operands of `sg_dynamic_quantize`, which needs all of them.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct sg_dynamic_quantize_args {
    /// `sizeof(sg_dynamic_quantize_args)`.
    pub struct_size: usize,
    /// Of f32, f16 or bf16.
    pub x: *const sg_tensor,
    /// Such as "fp8" or "int8-g128".
    pub format: *const c_char,
    /// Receives the codes, with the shape of `x`.
    pub codes: *const sg_tensor,
    /// Receives the scales: one for "tensor", `[..., 1]` for "channel" and `[..., groups]` for groups. They are f32
    /// unless the format names their type.
    pub scales: *const sg_tensor,
}

// SAFETY: it is its size, then pointers.
unsafe impl Growing for sg_dynamic_quantize_args {
    const FIRST_SIZE: usize = 40;
}

/// Finds codes and scales such that `x` is close to their product.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_dynamic_quantize(
    args: *const sg_dynamic_quantize_args,
    options: *const sg_options,
) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        operate("sg_dynamic_quantize", args, options, |args, options| {
            let call = DynamicQuantize::new(view("x", args.x)?, required("format", parsed("format", args.format)?)?);
            let (codes, scales) = (view_mut("codes", args.codes)?, view_mut("scales", args.scales)?);
            finish!(call, options, codes, scales)
        })
    }
}
