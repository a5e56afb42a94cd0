//! `experts` and `grouped_linear`.

use pyo3::prelude::*;
use skinnygemm::{Experts, GroupedLinear};

use crate::activation::activation_of;
use crate::array::Array;
use crate::call::{Call, finish, set_if_given};
use crate::errors::Optional;
use crate::format;
use crate::operand::Operand;

/// A mixture-of-experts layer: the sum, over each token's choices ``j``, of ``weights[j] * (down[e] @ h + down_bias[e])``.
///
/// There ``e`` is ``ids[j]``, or ``expert_map[ids[j]]``, and ``h = activation(gate_up[e] @ x + gate_up_bias[e])``, rounded
/// to the type of ``x``. The sum and ``residual`` are added in f32, and rounded once.
///
/// ``x`` is ``[..., H]``. ``ids``, in int32 or int64, and ``weights`` are ``[..., top_k]``. ``gate_up`` is ``[E, 2I, H]``,
/// or ``[E, I, H]`` with an activation that is not gated, and ``down`` is ``[E, H, I]``. Each is a stack or an array with
/// any strides. Biases have a row for each expert.
///
/// Ids are never read back from the device. One that names no expert, such as -1, contributes nothing, and one that is
/// repeated counts each time. With ``weights_on_input`` the weights multiply ``x`` instead of the results.
///
/// The other options are those of ``linear``, and hold for both projections. ``kernel`` may also have a part for each,
/// with ";" between them.
#[pyfunction]
#[pyo3(signature = (
    x, gate_up, down, ids, weights, *, activation=None, gate_up_bias=None, down_bias=None, expert_map=None,
    weights_on_input=false, residual=None, out=None, out_dtype=None, quantize_x=None, batch_invariant=false, strict=false,
    kernel=None,
), text_signature = "(x, gate_up, down, ids, weights, *, activation='swiglu', gate_up_bias=None, down_bias=None, \
    expert_map=None, weights_on_input=False, residual=None, out=None, out_dtype=None, quantize_x=None, \
    batch_invariant=False, strict=False, kernel=None)")]
pub fn experts<'py>(
    x: &Bound<'py, PyAny>,
    gate_up: &Bound<'py, PyAny>,
    down: &Bound<'py, PyAny>,
    ids: &Bound<'py, PyAny>,
    weights: &Bound<'py, PyAny>,
    #[pyo3(from_py_with = given)] activation: Option<Bound<'py, PyAny>>,
    gate_up_bias: Optional<'_, 'py>,
    down_bias: Optional<'_, 'py>,
    expert_map: Optional<'_, 'py>,
    weights_on_input: bool,
    residual: Optional<'_, 'py>,
    out: Optional<'_, 'py>,
    out_dtype: Optional<'_, 'py>,
    quantize_x: Optional<'_, 'py>,
    batch_invariant: bool,
    strict: bool,
    kernel: Optional<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let call = Call::new("experts", x, out, strict, kernel)?;
    let array = |name, value| Array::new(call.argument(name), value);
    let optional = |name, value: Optional<'_, 'py>| value.map(|it| Array::new(call.argument(name), it)).transpose();
    let (gate_up, down) =
        (Operand::new(call.argument("gate_up"), gate_up)?, Operand::new(call.argument("down"), down)?);
    let (ids, weights) = (array("ids", ids)?, array("weights", weights)?);
    let (gate_up_bias, down_bias) = (optional("gate_up_bias", gate_up_bias)?, optional("down_bias", down_bias)?);
    let (expert_map, residual) = (optional("expert_map", expert_map)?, optional("residual", residual)?);

    let stacks = Experts::input(call.x.view()).stacks(gate_up.for_a_call(&call.x)?, down.for_a_call(&call.x)?);
    let mut builder = stacks.routing(ids.view(), weights.view());
    set_if_given!(builder:
        activation = activation.map(|it| activation_of(call.argument("activation"), &it)).transpose()?,
        gate_up_bias = gate_up_bias.as_ref().map(Array::view),
        down_bias = down_bias.as_ref().map(Array::view),
        expert_map = expert_map.as_ref().map(Array::view),
        weights_on_input = weights_on_input.then_some(true),
        residual = residual.as_ref().map(Array::view),
        out_dtype = call.dtype("out_dtype", out_dtype)?,
        quantize_x = quantize_x.map(|format| format::format(call.argument("quantize_x"), format)).transpose()?,
        batch_invariant = batch_invariant.then_some(true),
    );
    let [a, b, c, d] =
        [&gate_up_bias, &down_bias, &expert_map, &residual].map(|it| it.as_ref().and_then(Array::tensor));
    finish!(call, builder, &[gate_up.tensor(), down.tensor(), ids.tensor(), weights.tensor(), a, b, c, d])
}

/// Keeps `None` as a value, so that it is refused and not taken for the default.
fn given<'py>(value: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    Ok(Some(value.clone()))
}

/// One projection of an expert layer: ``y[..., j, :] = activation(stack[e] @ x + bias[e])``, where ``e`` is ``ids[..., j]``.
///
/// ``x`` is ``[..., K]``, or ``[..., top_k, K]`` with a row for each choice, and the result is ``[..., top_k, N]``. An id
/// that names no expert gives zeros. The options are those of ``experts``.
#[pyfunction]
#[pyo3(signature = (
    x, stack, ids, bias=None, *, activation=None, expert_map=None, out=None, out_dtype=None, quantize_x=None,
    batch_invariant=false, strict=false, kernel=None,
))]
pub fn grouped_linear<'py>(
    x: &Bound<'py, PyAny>,
    stack: &Bound<'py, PyAny>,
    ids: &Bound<'py, PyAny>,
    bias: Optional<'_, 'py>,
    activation: Optional<'_, 'py>,
    expert_map: Optional<'_, 'py>,
    out: Optional<'_, 'py>,
    out_dtype: Optional<'_, 'py>,
    quantize_x: Optional<'_, 'py>,
    batch_invariant: bool,
    strict: bool,
    kernel: Optional<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let call = Call::new("grouped_linear", x, out, strict, kernel)?;
    let optional = |name, value: Optional<'_, 'py>| value.map(|it| Array::new(call.argument(name), it)).transpose();
    let (stack, ids) = (Operand::new(call.argument("stack"), stack)?, Array::new(call.argument("ids"), ids)?);
    let (bias, expert_map) = (optional("bias", bias)?, optional("expert_map", expert_map)?);

    let mut builder = GroupedLinear::input(call.x.view()).stack(stack.for_a_call(&call.x)?, ids.view());
    set_if_given!(builder:
        bias = bias.as_ref().map(Array::view),
        activation = activation.map(|it| activation_of(call.argument("activation"), it)).transpose()?,
        expert_map = expert_map.as_ref().map(Array::view),
        out_dtype = call.dtype("out_dtype", out_dtype)?,
        quantize_x = quantize_x.map(|format| format::format(call.argument("quantize_x"), format)).transpose()?,
        batch_invariant = batch_invariant.then_some(true),
    );
    let [a, b] = [&bias, &expert_map].map(|it| it.as_ref().and_then(Array::tensor));
    finish!(call, builder, &[stack.tensor(), ids.tensor(), a, b])
}
