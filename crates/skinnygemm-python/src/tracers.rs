//! PyTorch's tracers record its operators, and our functions are none. A call that one of them would miss is refused.

use pyo3::intern;
use pyo3::prelude::*;

/// Where PyTorch says whether anything is watching. Asking is quick, and the answer is nearly always no.
pub struct Tracers {
    is_jit_tracing: Py<PyAny>,
    dispatch_modes: Py<PyAny>,
    forward_ad: Py<PyAny>,
}

impl Tracers {
    pub fn find(torch: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            is_jit_tracing: torch.getattr("_C")?.getattr("_is_tracing")?.unbind(),
            dispatch_modes: torch.py().import("torch.utils._python_dispatch")?.into_any().unbind(),
            forward_ad: torch.getattr("autograd")?.getattr("forward_ad")?.unbind(),
        })
    }

    fn may_watch(&self, py: Python<'_>) -> PyResult<bool> {
        // Older versions of PyTorch keep no such flag.
        let has_mode = self.dispatch_modes.bind(py).getattr_opt(intern!(py, "_is_in_torch_dispatch_mode"))?;
        Ok(self.is_jit_tracing.bind(py).call0()?.is_truthy()?
            || has_mode.map_or(Ok(false), |it| it.is_truthy())?
            || self.forward_ad.bind(py).getattr(intern!(py, "_current_level"))?.extract::<isize>()? >= 0)
    }

    /// Fails if a call of `operation` on these tensors would be left out of a trace or of a derivative.
    pub fn refuse(&self, py: Python<'_>, operation: &str, tensors: &[&Bound<'_, PyAny>]) -> PyResult<()> {
        if self.may_watch(py)? {
            py.import("skinnygemm._autograd")?.call_method1("refuse_tracers", (operation, tensors))?;
        }
        Ok(())
    }
}
