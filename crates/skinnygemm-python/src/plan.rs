//! The `Plan` class.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use skinnygemm::Plan;

/// How a call runs, and why. Print it for a summary.
#[pyclass(frozen, name = "Plan", module = "skinnygemm")]
pub struct PyPlan(pub Plan);

#[pymethods]
impl PyPlan {
    /// The kind of processor that it was made for.
    #[getter]
    fn target(&self) -> String {
        self.0.target.to_string()
    }

    /// The name of the kernel.
    #[getter]
    fn kernel(&self) -> &str {
        self.0.kernel
    }

    /// The kernel's parameters.
    #[getter]
    fn config<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.0.config.iter().copied().into_py_dict(py)
    }

    /// Who chose: "rule", "table" for a row of a tuning table, or "caller" where the call named a kernel.
    #[getter]
    fn source(&self) -> &str {
        self.0.source
    }

    /// The arithmetic between the operands and the one rounding of the output.
    #[getter]
    fn precision(&self) -> String {
        self.0.precision.to_string()
    }

    /// Whether a number format that the hardware lacks is converted in software.
    #[getter]
    fn emulated(&self) -> bool {
        self.0.emulated
    }

    /// Each operand that is written to other memory on the way.
    #[getter]
    fn copies(&self) -> Vec<String> {
        self.0.copies.clone()
    }

    /// Why each other kernel declined or lost, by name.
    #[getter]
    fn rejected<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.0.rejected.iter().map(|it| (it.kernel, &it.reason)).into_py_dict(py)
    }

    /// Every permitted way to run the call, best first, as values for ``kernel``.
    #[getter]
    fn candidates(&self) -> Vec<String> {
        self.0.candidates.clone()
    }

    /// What became of the tuning table: the row that was used, or why none was. Empty without a table.
    #[getter]
    fn tuning(&self) -> Vec<String> {
        self.0.tuning.clone()
    }

    /// For ``experts``, the plan of the second projection. All else is then about the first. Otherwise None.
    #[getter]
    fn down(&self) -> Option<Self> {
        self.0.down.as_deref().cloned().map(Self)
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}
