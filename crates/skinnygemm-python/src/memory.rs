//! Weights in the memory of a NumPy array or a torch tensor.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use skinnygemm::internal;
use skinnygemm::{Device, ErrorKind, Weight};

use crate::array::Array;
use crate::errors::{Argument, OrRaise, raise};
use crate::torch;

/// The array whose memory a weight is in.
pub struct Lender {
    array: Py<PyAny>,
    /// Where a torch tensor had its memory. NumPy does not move that of an array which we refer to.
    tensor_address: Option<usize>,
}

impl Lender {
    pub fn new(memory: &Array<'_>) -> Self {
        Self { array: memory.object.clone().unbind(), tensor_address: memory.torch.map(|_| memory.view().as_raw()) }
    }

    fn of(weight: &Weight) -> Option<&Self> {
        internal::memory::owner_of(weight)?.downcast_ref()
    }
}

/// Fails if the weight is in a tensor whose storage has since been resized or replaced.
pub fn check_lender(py: Python<'_>, weight: &Weight) -> PyResult<()> {
    let Some(Lender { array, tensor_address: Some(address) }) = Lender::of(weight) else { return Ok(()) };
    if array.bind(py).call_method0(intern!(py, "data_ptr"))?.extract::<usize>()? == *address {
        return Ok(());
    }
    let message = "the tensor that this Weight was packed into has lost that memory; pack the weight again";
    Err(raise(py, ErrorKind::InvalidArgument, message.into()))
}

/// Tells PyTorch's allocator that a call on another stream than the default one is about to read the weight.
pub fn note_use(weight: &Weight, x: &Array<'_>) -> PyResult<()> {
    static NOTE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(lender) = Lender::of(weight).filter(|_| weight.device() != Device::Cpu) else { return Ok(()) };
    let py = x.object.py();
    match torch::current_stream(py, weight.device())?.as_raw() {
        0 => Ok(()),
        stream => {
            NOTE.import(py, "skinnygemm._streams", "note_use")?.call1((&lender.array, stream, &x.object)).map(drop)
        }
    }
}

/// Takes `memory` for a write by the driver, which knows nothing of what PyTorch has queued.
pub fn idle<'py>(argument: Argument, memory: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
    let array = Array::new(argument, memory)?;
    if array.device() != Device::Cpu {
        memory.py().import("skinnygemm._streams")?.call_method1("wait_for", (memory,))?;
    }
    Ok(array)
}

pub fn pack_into(weight: &Weight, memory: &Bound<'_, PyAny>) -> PyResult<Weight> {
    let (py, named) = (memory.py(), Argument("pack_into", "memory"));
    let array = idle(named, memory)?;
    let (view, lender) = (array.view_mut(named)?, Lender::new(&array));
    // SAFETY: the memory is idle, the lender keeps it, and each use of the weight checks that it is still there.
    py.detach(|| unsafe { weight.pack_into(view, lender) }).or_raise(py)
}

/// For a new array on the CPU that a weight is about to fill. Kernels read huge pages faster.
#[pyfunction]
pub fn ask_for_huge_pages(memory: &Bound<'_, PyAny>) -> PyResult<()> {
    Array::new(Argument("ask_for_huge_pages", "memory"), memory)
        .map(|it| internal::memory::ask_for_huge_pages(&it.view()))
}
