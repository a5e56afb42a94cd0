//! The small operations of a decoder layer, for `generate`. `skinnygemm::internal::decoder` has their operands.

use pyo3::prelude::*;
use skinnygemm::DType;
use skinnygemm::internal::decoder::{self, Action, Normalize, Outcome, Rotary, TopK};

use crate::array::Array;
use crate::errors::{Argument, Optional, OrRaise};
use crate::observer::PyObserver;
use crate::torch;

/// Runs an operation on PyTorch's current stream for the device of `x`.
fn run(x: &Array<'_>, operation: impl FnOnce(Action<'_>) -> Outcome + Send) -> PyResult<()> {
    let py = x.object.py();
    let (stream, observer) = (torch::current_stream(py, x.device())?, PyObserver::new(py, x.torch));
    py.detach(|| operation(Action::Run(&stream, Some(&observer))).map(drop)).or_raise(py)?;
    observer.finish(py)
}

/// The size along an axis, or 0 if it has no such axis. The operation then refuses it.
fn size(array: &Array<'_>, axis: usize) -> usize {
    array.view().shape().get(axis).copied().unwrap_or(0)
}

/// ``x * gain / sqrt(mean(x**2) + eps) + residual``, for a matrix whose columns are a multiple of eight.
#[pyfunction]
pub fn rms_norm<'py>(
    x: &Bound<'py, PyAny>,
    gain: &Bound<'py, PyAny>,
    eps: f32,
    residual: Optional<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let (named, array) = (Argument("rms_norm", "out"), |name, it| Array::new(Argument("rms_norm", name), it));
    let (x, gain) = (array("x", x)?, array("gain", gain)?);
    let residual = residual.map(|it| array("residual", it)).transpose()?;
    let out = x.empty_like(named, x.view().shape(), x.view().dtype())?;
    let residual = residual.as_ref().map(Array::view);
    let operands = Normalize { x: x.view(), gain: gain.view(), eps, residual, out: out.view_mut(named)? };
    run(&x, |action| decoder::rms_norm(operands, action)).map(|()| out.object.clone())
}

/// Gives the turned queries, turns the keys in ``qkv``, and writes keys and values to ``cache``.
#[pyfunction]
pub fn rotary<'py>(
    qkv: &Bound<'py, PyAny>,
    cache: &Bound<'py, PyAny>,
    table: &Bound<'py, PyAny>,
    positions: &Bound<'py, PyAny>,
    sequences: &Bound<'py, PyAny>,
    norms: Option<(Bound<'py, PyAny>, Bound<'py, PyAny>, f32)>,
) -> PyResult<Bound<'py, PyAny>> {
    let (named, array) = (Argument("rotary", "a result"), |name, it| Array::new(Argument("rotary", name), it));
    let (qkv, cache, table) = (array("qkv", qkv)?, array("cache", cache)?, array("table", table)?);
    let (positions, sequences) = (array("positions", positions)?, array("sequences", sequences)?);
    let norms = match &norms {
        Some((query, key, eps)) => Some(([array("a gain", query)?, array("a gain", key)?], *eps)),
        None => None,
    };
    let columns = size(&qkv, 1).saturating_sub(2 * size(&cache, 2) * size(&cache, 4));
    let queries = qkv.empty_like(named, &[size(&qkv, 0), columns], qkv.view().dtype())?;
    let operands = Rotary {
        qkv: qkv.view_mut(named)?,
        queries: queries.view_mut(named)?,
        cache: cache.view_mut(named)?,
        table: table.view(),
        positions: positions.view(),
        sequences: sequences.view(),
        norms: norms.as_ref().map(|(gains, eps)| (gains.each_ref().map(Array::view), *eps)),
    };
    run(&qkv, |action| decoder::rotary(operands, action)).map(|()| queries.object.clone())
}

/// The ids of each token's ``count`` experts, and their weights.
#[pyfunction]
pub fn top_k<'py>(
    logits: &Bound<'py, PyAny>,
    count: usize,
    renormalizes: bool,
) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let (named, logits) = (Argument("top_k", "a result"), Array::new(Argument("top_k", "logits"), logits)?);
    let result = |dtype| logits.empty_like(named, &[size(&logits, 0), count], dtype);
    let (ids, weights) = (result(DType::I32)?, result(DType::F32)?);
    let operands =
        TopK { logits: logits.view(), ids: ids.view_mut(named)?, weights: weights.view_mut(named)?, renormalizes };
    run(&logits, |action| decoder::top_k(operands, action)).map(|()| (ids.object.clone(), weights.object.clone()))
}
