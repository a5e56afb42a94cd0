//! PyTorch, through its Python attributes, so that one wheel serves every version. It is never imported from here.

use std::ops::Range;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyTuple};
use skinnygemm::{Allocator, DType, Device, Error, ErrorKind, Scratch, Stream, View};
use smallvec::SmallVec;

use crate::errors::{Argument, OrRaise};
use crate::tracers::Tracers;

type Sizes = SmallVec<[usize; 4]>;

/// The commonest first.
const DTYPES: [DType; 18] = {
    use DType::*;
    [BF16, F16, F32, E4M3FN, I8, U8, F64, I16, U16, I32, U32, I64, U64, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, Bool]
};

pub struct Torch {
    module: Py<PyAny>,
    tensor: Py<PyAny>,
    parameter: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    pub tracers: Tracers,
    dtypes: Vec<(Py<PyAny>, DType)>,
    /// What it means by "cuda": a build for ROCm calls AMD's GPUs that.
    gpu: fn(usize) -> Device,
    /// Ten times quicker than the public way, which is the fallback.
    raw_stream: Option<Py<PyAny>>,
    /// What the code from PyTorch's own compiler allocates with. It takes half the time of the public way.
    empty_on_cpu: Option<Py<PyAny>>,
    /// The same, and the function that says which GPU is the current one.
    empty_on_current_gpu: Option<[Py<PyAny>; 2]>,
    increment_version: Option<Py<PyAny>>,
    profiler_enabled: Option<Py<PyAny>>,
    /// Not a user annotation, so a GPU kernel's time is added to it. The public way is the fallback.
    event: Option<Py<PyAny>>,
}

impl Torch {
    /// `None` until the program has imported torch.
    pub fn get(py: Python<'_>) -> Option<&'static Torch> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        let load = || -> PyResult<Torch> {
            let module = py.import("sys")?.getattr("modules")?.get_item("torch")?;
            let find =
                |path: &[&str]| path.iter().try_fold(module.clone(), |at, name| at.getattr(*name)).map(Bound::unbind);
            if let Ok(library) = find(&["_C", "__file__"]).and_then(|path| path.extract::<std::path::PathBuf>(py)) {
                skinnygemm::internal::bindings::adopt_openmp(&library);
            }
            Ok(Torch {
                tensor: find(&["Tensor"])?,
                parameter: find(&["nn", "Parameter"])?,
                is_grad_enabled: find(&["is_grad_enabled"])?,
                tracers: Tracers::find(&module)?,
                dtypes: DTYPES
                    .into_iter()
                    .filter_map(|dtype| Some((find(&[dtype.long_name()]).ok()?, dtype)))
                    .collect(),
                gpu: if find(&["version", "hip"]).is_ok_and(|it| !it.is_none(py)) { Device::Hip } else { Device::Cuda },
                raw_stream: find(&["_C", "_cuda_getCurrentRawStream"]).ok(),
                empty_on_cpu: find(&["_C", "_dynamo", "guards", "_empty_strided_cpu"]).ok(),
                empty_on_current_gpu: find(&["_C", "_dynamo", "guards", "_empty_strided_cuda"])
                    .and_then(|empty| Ok([empty, find(&["_C", "_cuda_getDevice"])?]))
                    .ok(),
                increment_version: find(&["autograd", "graph", "increment_version"]).ok(),
                profiler_enabled: find(&["autograd", "_profiler_enabled"]).ok(),
                event: find(&["_C", "_profiler", "_RecordFunctionFast"])
                    .or_else(|_| find(&["profiler", "record_function"]))
                    .ok(),
                module: module.unbind(),
            })
        };
        TORCH.get_or_try_init(py, load).ok()
    }

    pub fn is_tensor(&self, value: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(self.is_plain(value) || value.is_instance(self.tensor.bind(value.py()))?)
    }

    /// Whether it is a tensor or a parameter, and no subclass of those.
    pub fn is_plain(&self, value: &Bound<'_, PyAny>) -> bool {
        let class = value.get_type_ptr().cast();
        class == self.tensor.as_ptr() || class == self.parameter.as_ptr()
    }

    /// A tensor can outlive its memory: FSDP resizes a storage to nothing, and a subclass may only stand for other
    /// tensors. `span` is the addresses of its elements.
    fn has_memory(tensor: &Bound<'_, PyAny>, span: Range<usize>) -> PyResult<bool> {
        let py = tensor.py();
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let start: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let bytes: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        Ok(start != 0 && start <= span.start && span.end - start <= bytes)
    }

    /// The view is valid while `tensor` lives and is not resized.
    pub fn view(&self, argument: Argument, tensor: &Bound<'_, PyAny>) -> PyResult<View<'static>> {
        let py = tensor.py();
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        let Some(&(_, dtype)) = self.dtypes.iter().find(|(known, _)| dtype.is(known)) else {
            return Err(argument.error(py, ErrorKind::InvalidType, format_args!("is {dtype}, which is not supported")));
        };
        let device = if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            (self.gpu)(tensor.call_method0(intern!(py, "get_device"))?.extract()?)
        } else if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            Device::Cpu
        } else {
            let device = tensor.getattr("device")?;
            return Err(argument.error(
                py,
                ErrorKind::InvalidArgument,
                format_args!("is on {device}; it must be on cpu or cuda"),
            ));
        };
        if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Err(argument.error(
                py,
                ErrorKind::InvalidArgument,
                "is a lazily negated view; call resolve_neg() on it",
            ));
        }
        let numbers =
            |tuple: Bound<'_, PyAny>| tuple.cast::<PyTuple>()?.iter_borrowed().map(|it| it.extract()).collect();
        let layout = || -> PyResult<(usize, Sizes, Sizes)> {
            let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
            let shape: PyResult<_> = numbers(tensor.getattr(intern!(py, "shape"))?);
            Ok((address, shape?, numbers(tensor.call_method0(intern!(py, "stride"))?)?))
        };
        let (address, shape, strides) = layout().map_err(|cause| {
            argument.error(py, ErrorKind::InvalidType, format_args!("is not a plain strided tensor ({cause})"))
        })?;
        let strides: SmallVec<[isize; 4]> =
            strides.iter().map(|&stride| (stride as isize).saturating_mul(dtype.size() as isize)).collect();
        // SAFETY: the view is returned only if it lies in the tensor's storage, and the caller keeps the tensor.
        let view = unsafe { View::from_raw(address, dtype, device, &shape, &strides) }.ok();
        let is_there = |view: &View<'_>| {
            let span = skinnygemm::internal::memory::span(view);
            span.is_empty() || Self::has_memory(tensor, span).unwrap_or(false)
        };
        view.filter(is_there).ok_or_else(|| {
            let class = tensor.get_type().name().map_or_else(|_| "tensor".into(), |name| name.to_string());
            let what = format_args!("has no memory of its own: it is a {class} whose storage lacks its elements");
            argument.error(py, ErrorKind::InvalidArgument, what)
        })
    }

    /// A new row-major tensor on `device`, which is that of `like`.
    pub fn empty<'py>(
        &self,
        like: &Bound<'py, PyAny>,
        device: Device,
        shape: &[usize],
        dtype: DType,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, found) = (like.py(), self.dtypes.iter().find(|(_, it)| *it == dtype));
        let lacking = || PyTypeError::new_err(format!("this version of PyTorch has no {}", dtype.long_name()));
        let (dtype, sizes) = (&found.ok_or_else(lacking)?.0, PyTuple::new(py, shape)?);
        let quick = match (&self.empty_on_cpu, &self.empty_on_current_gpu) {
            _ if !self.is_plain(like) => None,
            (empty, _) if device == Device::Cpu => empty.as_ref(),
            (_, Some([empty, current])) if Some(current.call0(py)?.extract(py)?) == self.ordinal(device) => Some(empty),
            _ => None,
        };
        let Some(empty) = quick else {
            return like.call_method("new_empty", (sizes,), Some(&[("dtype", dtype)].into_py_dict(py)?));
        };
        let stride = |axis: usize| shape[axis + 1..].iter().fold(1_usize, |all, &size| all.saturating_mul(size.max(1)));
        empty.bind(py).call1((sizes, PyTuple::new(py, (0..shape.len()).map(stride))?, dtype))
    }

    pub fn records_gradients(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_grad_enabled.bind(py).call0()?.is_truthy()
    }

    pub fn is_profiling(&self, py: Python<'_>) -> bool {
        self.profiler_enabled
            .as_ref()
            .is_some_and(|ask| ask.bind(py).call0().and_then(|it| it.is_truthy()).unwrap_or(false))
    }

    /// A context manager that puts an event in the profile.
    pub fn profiler_event<'py>(&self, py: Python<'py>, label: &str) -> PyResult<Bound<'py, PyAny>> {
        self.event.as_ref().ok_or_else(|| PyTypeError::new_err("torch has no profiler"))?.bind(py).call1((label,))
    }

    /// Tells autograd that a tensor was written, so that it notices if a saved value is gone.
    pub fn mark_written(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        self.increment_version.iter().try_for_each(|increment| increment.call1(tensor.py(), (tensor,)).map(drop))
    }

    /// The GPU that a plain "cuda" means.
    pub fn current_gpu(&self, py: Python<'_>) -> PyResult<Device> {
        let cuda = self.module.bind(py).getattr("cuda")?;
        if cuda.call_method0("is_initialized")?.is_truthy()? {
            cuda.call_method0("current_device")?.extract().map(self.gpu)
        } else {
            Ok((self.gpu)(0))
        }
    }

    /// The device that torch means by the name of this one.
    pub fn meant_by(&self, device: Device) -> Device {
        if let Device::Cuda(ordinal) = device { (self.gpu)(ordinal) } else { device }
    }

    /// Its number for a GPU that it drives.
    fn ordinal(&self, device: Device) -> Option<usize> {
        let (Device::Cuda(ordinal) | Device::Hip(ordinal)) = device else { return None };
        ((self.gpu)(ordinal) == device).then_some(ordinal)
    }
}

/// As torch calls it, if torch drives it.
pub fn name_of(py: Python<'_>, device: Device) -> String {
    Torch::get(py).and_then(|torch| torch.ordinal(device)).map_or(device, Device::Cuda).to_string()
}

pub fn current_stream(py: Python<'_>, device: Device) -> PyResult<Stream> {
    let Some(torch) = (device != Device::Cpu).then(|| Torch::get(py)).flatten() else {
        return Ok(Stream::default_on(device));
    };
    let Some(ordinal) = torch.ordinal(device) else { return Ok(Stream::default_on(device)) };
    let handle = match &torch.raw_stream {
        Some(raw_stream) => raw_stream.bind(py).call1((ordinal,))?,
        None => {
            torch.module.bind(py).getattr("cuda")?.call_method1("current_stream", (ordinal,))?.getattr("cuda_stream")?
        }
    };
    // SAFETY: torch's streams belong to the primary context, and are never destroyed.
    Ok(unsafe { Stream::from_raw(device, handle.extract()?) })
}

/// Scratch memory from PyTorch's allocator, on the device of this tensor.
pub struct TorchAllocator<'a>(pub &'a Py<PyAny>);

// SAFETY: torch aligns to 512, and reuses a block only in the order of the stream that was current when it was
// allocated, which is the stream of the call.
unsafe impl Allocator for TorchAllocator<'_> {
    fn allocate(&self, bytes: usize, stream: &Stream) -> Result<Scratch, Error> {
        let allocate = |py: Python<'_>| -> PyResult<Scratch> {
            let torch = Torch::get(py)
                .ok_or_else(|| Error::new(ErrorKind::Unavailable, "torch is not imported"))
                .or_raise(py)?;
            let block = torch.empty(self.0.bind(py), stream.device(), &[bytes], DType::U8)?;
            Ok(Scratch::new(block.call_method0(intern!(py, "data_ptr"))?.extract()?, block.unbind()))
        };
        Python::attach(allocate)
            .map_err(|cause| Error::new(ErrorKind::OutOfMemory, format!("no {bytes} bytes of scratch memory: {cause}")))
    }
}
