//! `linear`.

use pyo3::prelude::*;
use skinnygemm::{ErrorKind, Linear, WeightRef};

use crate::activation::activation_of;
use crate::array::Array;
use crate::call::{Call, finish, set_if_given};
use crate::errors::Optional;
use crate::format;
use crate::operand::{self, Operand};
use crate::scale::ScaleArgument;

/// Compute ``(activation(x_scale * weight_scale * x @ weight.T + bias) + residual) * out_scale`` in f32, and round
/// once.
///
/// ``x`` is ``[..., K]`` in f32, f16, bf16, an FP8 type or int8. ``weight`` is a ``Weight``, or an ``[N, K]`` array of
/// those types that is read in place. ``bias`` is ``[N]`` or broadcasts to ``[..., N]``. Any of them may have any
/// strides.
///
/// A scale is a number or an array on the device. ``x_scale`` is one value, ``[..., 1]`` or ``[..., groups]``, and
/// ``x_group_size`` settles the size of its groups where their number does not. ``weight_scale`` is one value, ``[N]``
/// or ``[N, 1]``, for a borrowed weight.
///
/// ``rms_norm``, a gain of shape ``[K]``, first replaces each row of x with ``x * gain / sqrt(mean(x**2) + eps)``,
/// rounded to the type of x. ``eps`` is 1e-6 by default. ``quantize_x``, a format such as "int8-g128", then quantizes x, which loses accuracy.
///
/// ``activation`` is "relu", "relu2", "gelu", "gelu_tanh" or "silu", or the gated "swiglu", "geglu", "geglu_tanh" or a
/// ``Swiglu``. Those take the first N / 2 rows as the gate of the others, and give N / 2 outputs. ``residual`` broadcasts
/// to the result, and may be ``out``. With ``batch_invariant``, the bits of a row depend neither on M nor on its place in the batch.
///
/// The result is ``out``, or else a new array of the kind of ``x``. Its type is ``out_dtype``, else that of ``out``,
/// else that of ``x``, and bf16 for an ``x`` of one byte. On a GPU the work is queued on PyTorch's current stream.
///
/// ``strict`` forbids emulation, operand copies and the generic kernel. ``kernel`` overrides the rule with one of a
/// plan's ``candidates``, or with just a kernel's name.
#[pyfunction]
#[pyo3(signature = (
    x, weight, bias=None, *, out_dtype=None, out=None, x_scale=None, weight_scale=None, out_scale=None,
    x_group_size=None, activation=None, residual=None, rms_norm=None, eps=None, quantize_x=None,
    batch_invariant=false, strict=false, kernel=None,
))]
pub fn linear<'py>(
    x: &Bound<'py, PyAny>,
    weight: &Bound<'py, PyAny>,
    bias: Optional<'_, 'py>,
    out_dtype: Optional<'_, 'py>,
    out: Optional<'_, 'py>,
    x_scale: Optional<'_, 'py>,
    weight_scale: Optional<'_, 'py>,
    out_scale: Optional<'_, 'py>,
    x_group_size: Optional<'_, 'py>,
    activation: Optional<'_, 'py>,
    residual: Optional<'_, 'py>,
    rms_norm: Optional<'_, 'py>,
    eps: Optional<'_, 'py>,
    quantize_x: Optional<'_, 'py>,
    batch_invariant: bool,
    strict: bool,
    kernel: Optional<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let call = Call::new("linear", x, out, strict, kernel)?;
    let operand = Operand::new(call.argument("weight"), weight)?;
    let bias = bias.map(|bias| Array::new(call.argument("bias"), bias)).transpose()?;
    let residual = residual.map(|residual| Array::new(call.argument("residual"), residual)).transpose()?;
    let gain = rms_norm.map(|gain| Array::new(call.argument("rms_norm"), gain)).transpose()?;
    let eps = eps.map(|eps| call.argument("eps").number(eps)).transpose()?;
    if eps.is_some() && gain.is_none() {
        return Err(call.argument("eps").error(x.py(), ErrorKind::InvalidArgument, "needs an rms_norm"));
    }
    let activation = activation.map(|it| activation_of(call.argument("activation"), it)).transpose()?;
    let scale = |name, value: Optional<'_, 'py>| {
        value.map(|value| ScaleArgument::new(call.argument(name), value, call.x.device())).transpose()
    };
    let scales = [scale("x_scale", x_scale)?, scale("weight_scale", weight_scale)?, scale("out_scale", out_scale)?];
    let [x_scale, weight_scale, out_scale] = scales.each_ref().map(Option::as_ref);
    let out_dtype = call.dtype("out_dtype", out_dtype)?;
    let x_group_size = x_group_size.map(|size| call.argument("x_group_size").size(size)).transpose()?;
    let quantize_x = quantize_x.map(|format| format::format(call.argument("quantize_x"), format)).transpose()?;

    let mut builder = Linear::input(call.x.view()).weight(operand.for_a_call(&call.x)?);
    set_if_given!(builder:
        bias = bias.as_ref().map(Array::view),
        activation = activation,
        residual = residual.as_ref().map(Array::view),
        batch_invariant = batch_invariant.then_some(true),
        out_dtype = out_dtype,
        x_scale = x_scale.map(ScaleArgument::scale),
        weight_scale = weight_scale.map(ScaleArgument::scale),
        out_scale = out_scale.map(ScaleArgument::scale),
        x_group_size = x_group_size,
        quantize_x = quantize_x,
    );
    if let Some(gain) = &gain {
        builder = builder.rms_norm(gain.view(), eps.unwrap_or(1e-6));
    }
    let [a, b, c] = [x_scale, weight_scale, out_scale].map(|scale| scale.and_then(ScaleArgument::array));
    let [a, b, c, d, e, f] =
        [bias.as_ref(), residual.as_ref(), gain.as_ref(), a, b, c].map(|array| array.and_then(Array::tensor));
    finish!(call, builder, &[operand.tensor(), a, b, c, d, e, f])
}

/// ``linear`` with the rows of ``weights`` as one weight, and ``biases``, one for each or none, as one bias.
///
/// Gives None unless both lie in memory one after the other, as nothing is copied.
#[pyfunction]
pub fn joined_linear<'py>(
    x: &Bound<'py, PyAny>,
    weights: Vec<Bound<'py, PyAny>>,
    biases: Vec<Bound<'py, PyAny>>,
    activation: Option<&str>,
    batch_invariant: bool,
    quantize_x: Optional<'_, 'py>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let call = Call::new("linear", x, None, false, None)?;
    let operands = weights.iter().map(|it| Operand::new(call.argument("weight"), it)).collect::<PyResult<Vec<_>>>()?;
    let biases = biases.iter().map(|it| Array::new(call.argument("bias"), it)).collect::<PyResult<Vec<_>>>()?;
    let (owned, borrowed) =
        (operand::adjoined_weights(&operands), operand::adjoined_arrays(operands.iter().map(Operand::array)));
    let Some(weight) = owned.as_ref().map(WeightRef::from).or(borrowed.map(WeightRef::from)) else { return Ok(None) };
    let bias = operand::adjoined_arrays(biases.iter().map(Some));
    if bias.is_none() && !biases.is_empty() {
        return Ok(None);
    }
    // They share their memory, so what is noted for one holds for all.
    operands[0].for_a_call(&call.x)?;
    let activation = activation.map(|name| call.argument("activation").parse(x.py(), name)).transpose()?;
    let mut builder = Linear::input(call.x.view()).weight(weight);
    set_if_given!(builder:
        bias = bias,
        activation = activation,
        batch_invariant = batch_invariant.then_some(true),
        quantize_x = quantize_x.map(|format| format::format(call.argument("quantize_x"), format)).transpose()?,
    );
    let tensors: Vec<_> = operands.iter().map(Operand::tensor).chain(biases.iter().map(Array::tensor)).collect();
    finish!(call, builder, &tensors).map(Some)
}
