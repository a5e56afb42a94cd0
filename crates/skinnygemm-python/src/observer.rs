//! Shows what a call does in Python's ways: as warnings, and as events of PyTorch's profiler.

use std::ffi::CString;
use std::sync::Mutex;

use pyo3::prelude::*;
use skinnygemm::internal::bindings::Observer;

use crate::torch::Torch;

/// For one call.
pub struct PyObserver {
    /// PyTorch, if its profiler is on.
    profiler: Option<&'static Torch>,
    /// They wait for the end of the call, as a filter may turn them into exceptions.
    warnings: Mutex<Vec<String>>,
}

impl PyObserver {
    pub fn new(py: Python<'_>, torch: Option<&'static Torch>) -> Self {
        Self { profiler: torch.filter(|torch| torch.is_profiling(py)), warnings: Mutex::default() }
    }

    pub fn finish(self, py: Python<'_>) -> PyResult<()> {
        self.warnings.into_inner().unwrap_or_default().into_iter().try_for_each(|text| {
            let category = py.import("skinnygemm._errors")?.getattr("PerformanceWarning")?;
            PyErr::warn(py, &category, &CString::new(text)?, 1)
        })
    }
}

impl Observer for PyObserver {
    fn warn(&self, text: &str) {
        self.warnings.lock().into_iter().for_each(|mut warnings| warnings.push(text.into()));
    }

    fn is_profiling(&self) -> bool {
        self.profiler.is_some()
    }

    fn span(&self, label: &str, launch: &mut dyn FnMut()) {
        // A profiler that fails must not fail the call.
        let enter = |py: Python<'_>| {
            let event = self.profiler?.profiler_event(py, label).ok()?;
            event.call_method0("__enter__").ok().map(|_| event.unbind())
        };
        let event = Python::attach(enter);
        launch();
        Python::attach(|py| {
            event.map(|event| drop(event.call_method1(py, "__exit__", (py.None(), py.None(), py.None()))))
        });
    }
}
