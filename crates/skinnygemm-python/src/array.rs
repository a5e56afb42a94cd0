//! NumPy arrays and torch tensors as views, without a copy.

use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE};
use numpy::prelude::*;
use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PySlice, PyString, PyTuple};
use skinnygemm::internal::memory::ask_for_huge_pages;
use skinnygemm::{Convert, DType, Device, ErrorKind, View, ViewMut};
use smallvec::{SmallVec, smallvec};

use crate::errors::{Argument, OrRaise};
use crate::torch::Torch;

/// An argument and its elements. Holding the object keeps the view valid.
#[derive(Clone)]
pub struct Array<'py> {
    pub object: Bound<'py, PyAny>,
    view: View<'static>,
    /// `None` for NumPy.
    pub torch: Option<&'static Torch>,
}

/// The types that NumPy has only through ml_dtypes.
fn extra_types(py: Python<'_>) -> PyResult<&[(Py<PyAny>, DType)]> {
    static TYPES: PyOnceLock<Vec<(Py<PyAny>, DType)>> = PyOnceLock::new();
    let load = || {
        let module = py.import("ml_dtypes")?;
        PyResult::Ok(
            DType::all().filter_map(|dtype| Some((module.getattr(dtype.long_name()).ok()?.unbind(), dtype))).collect(),
        )
    };
    TYPES.get_or_try_init(py, load).map(Vec::as_slice)
}

/// What NumPy takes for `dtype`.
pub fn numpy_type(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    let extra = extra_types(py)?.iter().find(|it| it.1 == dtype).map(|it| it.0.bind(py).clone());
    Ok(extra.unwrap_or_else(|| PyString::new(py, dtype.long_name()).into_any()))
}

/// The type whose bytes stand for one that PyTorch lacks.
fn stand_in(dtype: DType) -> DType {
    match dtype {
        DType::I4 => DType::I8,
        DType::U4 | DType::E2M1 => DType::U8,
        dtype => dtype,
    }
}

fn numpy_dtype(descr: &Bound<'_, PyArrayDescr>) -> PyResult<Option<DType>> {
    use DType::*;
    Ok(match (descr.kind(), descr.itemsize()) {
        _ if descr.is_native_byteorder() == Some(false) => None,
        (b'b', _) => Some(Bool),
        (b'f', size @ 2..) => [F16, F32, F64].into_iter().find(|dtype| dtype.size() == size),
        (b'i', size) => [I8, I16, I32, I64].into_iter().find(|dtype| dtype.size() == size),
        (b'u', size) => [U8, U16, U32, U64].into_iter().find(|dtype| dtype.size() == size),
        _ => extra_types(descr.py())?.iter().find(|(known, _)| descr.typeobj().is(known)).map(|it| it.1),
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
        Self::try_new(argument, object)?.ok_or_else(|| argument.wrong_type(object, "a NumPy array or a torch tensor"))
    }

    /// Also takes what `numpy.asarray` does, such as a list or a number.
    pub fn converted(argument: Argument, object: &Bound<'py, PyAny>) -> PyResult<Self> {
        if let Some(array) = Self::try_new(argument, object)? {
            return Ok(array);
        }
        let array = object.py().import("numpy")?.call_method1("asarray", (object,));
        Self::new(argument, &array.map_err(|_| argument.wrong_type(object, "an array"))?)
    }

    pub fn try_new(argument: Argument, object: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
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

    pub fn device(&self) -> Device {
        self.view.device()
    }

    /// Takes the bytes for elements of another type.
    pub fn reinterpreted(self, argument: Argument, dtype: DType) -> PyResult<Self> {
        let own = self.view.dtype();
        let bits = if dtype.size() == 1 { DType::U8 } else { dtype };
        if ![dtype, stand_in(dtype), bits].contains(&own) {
            let what =
                format_args!("is {dtype}, but x is {own}; it names the type of bit patterns that are given as uint8");
            return Err(argument.error(self.object.py(), ErrorKind::InvalidType, what));
        }
        Ok(Self { view: self.view.reinterpret(dtype).or_raise(self.object.py())?, ..self })
    }

    /// Takes a tensor for one of `dtype`, if PyTorch lacks that type and the tensor has its stand-in.
    pub fn standing_for(self, dtype: DType) -> Self {
        let stands_in = self.torch.is_some() && self.view.dtype() != dtype && self.view.dtype() == stand_in(dtype);
        if stands_in { Self { view: self.view.reinterpret(dtype).expect("both have one byte"), ..self } } else { self }
    }

    /// A number as an array of the same kind, on the same device. `dtype` must hold it exactly.
    pub fn scalar_like(&self, argument: Argument, number: &Bound<'py, PyAny>, dtype: DType) -> PyResult<Self> {
        let (py, value) = (number.py(), [number.extract().unwrap_or(f64::NAN)]);
        let convert = || -> skinnygemm::Result<_> {
            let code = Convert::cast(View::new(&value, &[])?, dtype).run()?;
            Ok((code.to_bytes()?, Convert::cast(&code, DType::F64).run()?.to_vec::<f64>()?))
        };
        let (bytes, back) = convert().or_raise(py)?;
        if back != value {
            return Err(argument.error(
                py,
                ErrorKind::InvalidArgument,
                format_args!("is {number}, which {dtype} cannot hold"),
            ));
        }
        // Byte by byte, as not every type can be filled. On a GPU that queues kernels, and copies nothing from the
        // host.
        let array = self.empty_like(argument, &[bytes.len()], DType::U8)?;
        for (i, byte) in bytes.into_iter().enumerate() {
            let element = array.object.get_item(PySlice::new(py, i as isize, i as isize + 1, 1))?;
            element.call_method1(if array.torch.is_some() { "fill_" } else { "fill" }, (byte,))?;
        }
        // SAFETY: the new array has the bytes of one element, and is kept.
        let view = unsafe { View::from_raw(array.view.as_raw(), dtype, array.device(), &[], &[]) }.or_raise(py)?;
        Ok(Self { view, ..array })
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

    /// The object, if it is a torch tensor.
    pub fn tensor(&self) -> Option<&Bound<'py, PyAny>> {
        self.torch.map(|_| &self.object)
    }

    /// A new row-major array of the same kind, on the same device.
    pub fn empty_like(&self, argument: Argument, shape: &[usize], dtype: DType) -> PyResult<Self> {
        static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = self.object.py();
        let made = match self.torch {
            Some(torch) => torch.empty(&self.object, self.device(), shape, stand_in(dtype)),
            None => EMPTY.import(py, "numpy", "empty")?.call1((PyTuple::new(py, shape)?, numpy_type(py, dtype)?)),
        };
        let failed = |cause| {
            argument.error(py, ErrorKind::OutOfMemory, format_args!("of shape {shape:?} cannot be allocated: {cause}"))
        };
        let made = match (made.map_err(failed)?, self.torch) {
            // All but its address is known, which saves asking PyTorch for the rest.
            (object, Some(torch)) if torch.is_plain(&object) => {
                let address = object.call_method0(intern!(py, "data_ptr"))?.extract()?;
                let mut strides: SmallVec<[isize; 4]> = smallvec![dtype.size() as isize; shape.len()];
                (1..shape.len())
                    .rev()
                    .for_each(|axis| strides[axis - 1] = strides[axis].saturating_mul(shape[axis] as isize));
                // SAFETY: PyTorch has just allocated these elements, and the array keeps them.
                let view = unsafe { View::from_raw(address, dtype, self.device(), shape, &strides) }.or_raise(py)?;
                Self { object, view, torch: self.torch }
            }
            (object, _) => Self::new(argument, &object)?.standing_for(dtype),
        };
        ask_for_huge_pages(&made.view);
        Ok(made)
    }
}

/// Takes a NumPy, ml_dtypes or torch dtype, or a name.
pub fn dtype(argument: Argument, value: &Bound<'_, PyAny>) -> PyResult<DType> {
    let py = value.py();
    if value.is_instance_of::<PyString>() || value.get_type().module()? == "torch" {
        return argument.parse(py, &value.str()?.to_cow()?);
    }
    // For None, NumPy gives neither a dtype nor an error.
    let descr = if value.is_none() { None } else { PyArrayDescr::new(py, value).ok() };
    let descr = descr.ok_or_else(|| argument.wrong_type(value, "a dtype or the name of one"))?;
    numpy_dtype(&descr)?
        .ok_or_else(|| argument.error(py, ErrorKind::InvalidType, format_args!("is {descr}, which is not supported")))
}
