//! The `Packing` class, with which PyTorch keeps the bytes of a weight in a tensor of its own.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use skinnygemm::internal;
use skinnygemm::internal::memory::Packing;

use crate::array::{self, Array};
use crate::errors::{Argument, OrRaise};
use crate::format::PyFormat;
use crate::memory::{Lender, idle};
use crate::weight::{self, PyWeight};

/// Writes the bytes of a weight to ``memory`` as they are, whichever device they are packed for.
#[pyfunction]
pub fn copy_into(weight: &PyWeight, memory: &Bound<'_, PyAny>) -> PyResult<()> {
    let (py, named) = (memory.py(), Argument("copy_into", "memory"));
    let (weight, array) = (weight.checked(py)?, idle(named, memory)?);
    let view = array.view_mut(named)?;
    // SAFETY: the memory is idle.
    py.detach(|| unsafe { internal::memory::copy_into(weight, &view) }).map(drop).or_raise(py)
}

/// The rows of ``parts`` as one weight, without a copy. None unless they lie one below the other in one buffer.
///
/// Calls with it are not noted on that buffer, so the caller must see to its own streams and graphs.
#[pyfunction]
pub fn adjoined(py: Python<'_>, parts: Vec<PyRef<'_, PyWeight>>) -> PyResult<Option<PyWeight>> {
    let parts: Vec<_> = parts.iter().map(|it| it.checked(py)).collect::<PyResult<_>>()?;
    let whole = internal::memory::adjoined(&parts).map(|it| internal::memory::without_owner(&it));
    Ok(whole.transpose().or_raise(py)?.map(PyWeight::from))
}

/// What the bytes of a packed weight mean. ``str`` gives a text that parses back.
#[pyclass(frozen, eq, hash, from_py_object, name = "Packing", module = "skinnygemm._core")]
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PyPacking(Packing);

#[pymethods]
impl PyPacking {
    #[new]
    fn new(py: Python<'_>, text: &str) -> PyResult<Self> {
        text.parse().map(Self).or_raise(py)
    }

    /// What the bytes of ``weight`` mean.
    #[staticmethod]
    fn of(weight: &PyWeight) -> Self {
        Self(weight.packing())
    }

    /// The weight whose bytes are in ``memory``. It keeps that alive.
    fn over(&self, memory: &Bound<'_, PyAny>) -> PyResult<PyWeight> {
        let array = Array::new(Argument("linear", "weight"), memory)?;
        // SAFETY: the lender keeps the memory, and each use of the weight checks that it is still there.
        unsafe { self.0.over(&array.view(), Lender::new(&array)) }.map(PyWeight::from).or_raise(memory.py())
    }

    #[getter]
    fn format(&self) -> PyFormat {
        PyFormat(self.0.format())
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, weight::shape_of(&self.0))
    }

    #[getter]
    fn buffer_bytes(&self) -> usize {
        self.0.buffer_bytes()
    }

    fn alone(&self) -> Self {
        Self(self.0.alone())
    }

    fn planes(&self) -> Vec<(usize, usize)> {
        self.0.planes().into_iter().map(|range| (range.start, range.end)).collect()
    }

    fn columns(&self) -> (usize, usize) {
        (self.0.columns().start, self.0.columns().end)
    }

    fn suits(&self, device: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.0.suits(weight::device(Argument("to", "device"), device)?).or_raise(device.py())
    }

    fn overwritten_by(&self, other: &Self) -> Option<Self> {
        self.0.overwritten_by(&other.0).map(Self)
    }

    fn for_input(&self, dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(self.0.for_input(array::dtype(Argument("linear", "x"), dtype)?)))
    }

    fn serves_plans_for(&self, earlier: &Self, dtype: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(self.0.serves_plans_for(&earlier.0, array::dtype(Argument("linear", "x"), dtype)?))
    }

    #[staticmethod]
    fn stacked(parts: Vec<Self>) -> Option<Vec<Self>> {
        let parts: Vec<_> = parts.into_iter().map(|part| part.0).collect();
        Some(Packing::stacked(&parts)?.into_iter().map(Self).collect())
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}
