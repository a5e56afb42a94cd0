//! Activations: names, and the `Swiglu` class.

use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use skinnygemm::{Activation, Swiglu};

use crate::errors::Argument;

/// An activation for ``linear`` and ``experts``: ``g * sigmoid(alpha * g) * (u + beta)``.
///
/// ``g`` is the gate, capped at ``limit``, and ``u`` is its partner, clamped to ±``limit``. With ``interleaved`` each row of
/// the gate is followed by its partner; otherwise the gate is the first half. gpt-oss has ``Swiglu(1.702, 1, 7, True)``.
#[pyclass(frozen, eq, hash, name = "Swiglu", module = "skinnygemm")]
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PySwiglu(Swiglu);

#[pymethods]
impl PySwiglu {
    #[new]
    #[pyo3(signature = (alpha=1.0, beta=0.0, limit=None, interleaved=false))]
    fn new(py: Python<'_>, alpha: f32, beta: f32, limit: Option<f32>, interleaved: bool) -> PyResult<Self> {
        let swiglu = Self(Swiglu { alpha, beta, limit, interleaved });
        // Reading its text back checks the numbers.
        Argument("Swiglu", "the activation").parse::<Activation>(py, &swiglu.__str__()).map(|_| swiglu)
    }

    #[getter]
    fn alpha(&self) -> f32 {
        self.0.alpha
    }

    #[getter]
    fn beta(&self) -> f32 {
        self.0.beta
    }

    #[getter]
    fn limit(&self) -> Option<f32> {
        self.0.limit
    }

    #[getter]
    fn interleaved(&self) -> bool {
        self.0.interleaved
    }

    fn __getnewargs__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        (self.0.alpha, self.0.beta, self.0.limit, self.0.interleaved).into_pyobject(py)
    }

    /// A text that any ``activation`` argument takes in its place.
    fn __str__(&self) -> String {
        Activation::from(self.0).to_string()
    }

    fn __repr__(&self) -> String {
        let Swiglu { alpha, beta, limit, interleaved } = self.0;
        let limit = limit.map_or("None".into(), |limit| limit.to_string());
        format!(
            "Swiglu(alpha={alpha}, beta={beta}, limit={limit}, interleaved={})",
            if interleaved { "True" } else { "False" }
        )
    }
}

/// Takes a name or a [`PySwiglu`].
pub fn activation_of(argument: Argument, value: &Bound<'_, PyAny>) -> PyResult<Activation> {
    match value.cast::<PySwiglu>() {
        Ok(swiglu) => Ok(swiglu.get().0.into()),
        Err(_) if value.is_instance_of::<PyString>() => argument.parse(value.py(), &argument.text(value)?),
        Err(_) => Err(argument.wrong_type(value, "a name such as \"swiglu\", or a Swiglu")),
    }
}

/// Whether an activation halves N.
#[pyfunction]
pub fn is_gated(activation: &Bound<'_, PyAny>) -> PyResult<bool> {
    activation_of(Argument("linear", "activation"), activation).map(Activation::is_gated)
}
