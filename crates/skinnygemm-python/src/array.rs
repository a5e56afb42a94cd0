//! NumPy arrays and torch tensors as views, without a copy.

use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE};
use numpy::prelude::*;
use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyString, PyTuple};
use skinnygemm::{DType, Device, ErrorKind, View, ViewMut};

use crate::errors::Argument;
use crate::torch::Torch;
use crate::weight::PyWeight;

/// An argument and its elements. Holding the object keeps the view valid.
pub struct Array<'py> {
    pub object: Bound<'py, PyAny>,
    view: View<'static>,
    /// `None` for NumPy.
    pub torch: Option<&'static Torch>,
}

fn bfloat16(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static TYPE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    TYPE.import(py, "ml_dtypes", "bfloat16")
}

fn numpy_dtype(descr: &Bound<'_, PyArrayDescr>) -> PyResult<Option<DType>> {
    use DType::*;
    Ok(match (descr.kind(), descr.itemsize()) {
        _ if descr.is_native_byteorder() == Some(false) => None,
        (b'f', size) => [F16, F32, F64].into_iter().find(|dtype| dtype.size() == size),
        (b'i', size) => [I8, I16, I32, I64].into_iter().find(|dtype| dtype.size() == size),
        (b'u', size) => [U8, U16, U32, U64].into_iter().find(|dtype| dtype.size() == size),
        _ => descr.typeobj().is(bfloat16(descr.py())?).then_some(BF16),
    })
}

fn numpy_view(argument: Argument, array: &Bound<'_, PyUntypedArray>) -> PyResult<View<'static>> {
    let (py, descr) = (array.py(), array.dtype());
    let Some(dtype) = numpy_dtype(&descr)? else {
        let hint = if descr.is_native_byteorder() == Some(false) { "; convert it to native byte order" } else { "" };
        return Err(argument.error(
            py,
            ErrorKind::InvalidType,
            format_args!("is {descr}, which is not supported{hint}"),
        ));
    };
    if !array.is_exact_instance_of::<PyUntypedArray>() && array.hasattr(intern!(py, "_mask"))? {
        return Err(argument.error(
            py,
            ErrorKind::InvalidType,
            "is a masked array, whose mask would be ignored; call filled() on it",
        ));
    }
    // SAFETY: NumPy vouches for the memory of an array, and the caller keeps the array.
    unsafe {
        View::from_raw(
            (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data as usize,
            dtype,
            Device::Cpu,
            array.shape(),
            array.strides(),
        )
    }
    .map_err(|cause| argument.error(py, cause.kind(), format_args!("is not valid: {cause}")))
}

impl<'py> Array<'py> {
    pub fn new(argument: Argument, object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::try_new(argument, object)?.ok_or_else(|| match object.is_instance_of::<PyWeight>() {
            true if argument.1 == "x" => {
                argument.error(object.py(), ErrorKind::InvalidType, "is a Weight; the order is linear(x, weight)")
            }
            _ => argument.wrong_type(object, "a NumPy array or a torch tensor"),
        })
    }

    /// Also takes what `numpy.asarray` does, such as a list or a number.
    pub fn converted(argument: Argument, object: &Bound<'py, PyAny>) -> PyResult<Self> {
        if let Some(array) = Self::try_new(argument, object)? {
            return Ok(array);
        }
        let array = object.py().import("numpy")?.call_method1("asarray", (object,));
        Self::new(argument, &array.map_err(|_| argument.wrong_type(object, "an array"))?)
    }

    fn try_new(argument: Argument, object: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        if let Ok(array) = object.cast::<PyUntypedArray>() {
            return Ok(Some(Self { object: object.clone(), view: numpy_view(argument, array)?, torch: None }));
        }
        match Torch::get(object.py()) {
            Some(torch) if torch.is_tensor(object)? => {
                Ok(Some(Self { object: object.clone(), view: torch.view(argument, object)?, torch: Some(torch) }))
            }
            _ => Ok(None),
        }
    }

    pub fn view(&self) -> View<'_> {
        self.view.clone()
    }

    pub fn view_mut(&self, argument: Argument) -> PyResult<ViewMut<'_>> {
        // SAFETY: reads one field of a live array.
        let read_only = self.object.cast::<PyUntypedArray>().is_ok_and(
            |array| unsafe { (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).flags } & NPY_ARRAY_WRITEABLE == 0,
        );
        if read_only {
            return Err(argument.error(self.object.py(), ErrorKind::InvalidArgument, "is read-only"));
        }
        // SAFETY: the memory is writable. As everywhere in Python, other threads are the caller's concern.
        Ok(unsafe { ViewMut::from_view(self.view()) })
    }

    pub fn requires_grad(&self) -> PyResult<bool> {
        Ok(self.torch.is_some() && self.object.getattr(intern!(self.object.py(), "requires_grad"))?.is_truthy()?)
    }

    /// A new row-major array of the same kind, on the same device.
    pub fn empty_like(&self, argument: Argument, shape: &[usize], dtype: DType) -> PyResult<Self> {
        static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = self.object.py();
        let made = match self.torch {
            Some(torch) => torch.empty(&self.object, self.view.dtype(), shape, dtype),
            None => {
                let dtype = if dtype == DType::BF16 {
                    bfloat16(py)?.clone()
                } else {
                    PyString::new(py, dtype.long_name()).into_any()
                };
                EMPTY.import(py, "numpy", "empty")?.call1((PyTuple::new(py, shape)?, dtype))
            }
        };
        let failed = |cause| {
            argument.error(py, ErrorKind::OutOfMemory, format_args!("of shape {shape:?} cannot be allocated: {cause}"))
        };
        Self::new(argument, &made.map_err(failed)?)
    }
}

/// Takes a NumPy, ml_dtypes or torch dtype, or a name.
pub fn dtype(argument: Argument, value: &Bound<'_, PyAny>) -> PyResult<DType> {
    let py = value.py();
    if value.is_instance_of::<PyString>() || value.get_type().module()? == "torch" {
        return argument.parse(py, &value.str()?.to_cow()?);
    }
    let descr = PyArrayDescr::new(py, value).map_err(|_| argument.wrong_type(value, "a dtype or the name of one"))?;
    numpy_dtype(&descr)?
        .ok_or_else(|| argument.error(py, ErrorKind::InvalidType, format_args!("is {descr}, which is not supported")))
}
