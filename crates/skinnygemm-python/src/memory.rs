//! Weights in the memory of a NumPy array or a torch tensor, and the `Packing` class that describes such bytes.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use skinnygemm::internal::{self, Packing};
use skinnygemm::{Device, ErrorKind, Weight};

use crate::array::{self, Array};
use crate::errors::{Argument, OrRaise, raise};
use crate::format::PyFormat;
use crate::torch;
use crate::weight::{self, PyWeight};

/// The array whose memory a weight is in.
struct Lender {
    array: Py<PyAny>,
    /// Where a torch tensor had its memory. NumPy does not move that of an array which we refer to.
    tensor_address: Option<usize>,
}

impl Lender {
    fn new(memory: &Array<'_>) -> Self {
        Self { array: memory.object.clone().unbind(), tensor_address: memory.torch.map(|_| memory.view().as_raw()) }
    }

    fn of(weight: &Weight) -> Option<&Self> {
        internal::owner_of(weight)?.downcast_ref()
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
fn idle<'py>(argument: Argument, memory: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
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

/// Writes the bytes of a weight to ``memory`` as they are, whichever device they are packed for.
#[pyfunction]
pub fn copy_into(weight: &PyWeight, memory: &Bound<'_, PyAny>) -> PyResult<()> {
    let (py, named) = (memory.py(), Argument("copy_into", "memory"));
    let (weight, array) = (weight.checked(py)?, idle(named, memory)?);
    let view = array.view_mut(named)?;
    // SAFETY: the memory is idle.
    py.detach(|| unsafe { internal::copy_into(weight, &view) }).map(drop).or_raise(py)
}

/// For a new array on the CPU that a weight is about to fill. Kernels read huge pages faster.
#[pyfunction]
pub fn ask_for_huge_pages(memory: &Bound<'_, PyAny>) -> PyResult<()> {
    Array::new(Argument("ask_for_huge_pages", "memory"), memory).map(|it| internal::ask_for_huge_pages(&it.view()))
}

/// What the bytes of a packed weight mean. ``str`` gives a text that parses back.
#[pyclass(frozen, eq, hash, from_py_object, name = "Packing", module = "skinnygemm._core")]
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PyPacking(pub Packing);

#[pymethods]
impl PyPacking {
    #[new]
    fn new(py: Python<'_>, text: &str) -> PyResult<Self> {
        text.parse().map(Self).or_raise(py)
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
    fn shape(&self) -> (usize, usize) {
        self.0.shape().into()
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
