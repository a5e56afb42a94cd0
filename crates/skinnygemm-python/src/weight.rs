//! The `Format` and `Weight` classes.

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2};
use pyo3::prelude::*;
use pyo3::types::PyString;
use skinnygemm::{Device, Format, Scaling, Weight};

use crate::array::Array;
use crate::errors::{Argument, OrRaise};
use crate::torch::Torch;

/// How a weight is stored. ``str`` gives the canonical form, which parses back.
#[pyclass(frozen, eq, hash, name = "Format", module = "skinnygemm")]
#[derive(PartialEq, Eq, Hash)]
pub struct PyFormat(Format);

fn format(operation: &'static str, value: &Bound<'_, PyAny>) -> PyResult<Format> {
    if let Ok(format) = value.cast::<PyFormat>() {
        return Ok(format.get().0);
    }
    let text = Argument(operation, "format").text(value)?;
    text.parse().map_err(|cause: skinnygemm::Error| {
        crate::errors::raise(value.py(), cause.kind(), format!("{operation}: {cause}"))
    })
}

#[pymethods]
impl PyFormat {
    #[new]
    fn new(text: &Bound<'_, PyAny>) -> PyResult<Self> {
        format("Format", text).map(Self)
    }

    /// What one weight is stored as, such as "int4".
    #[getter]
    fn element(&self) -> String {
        self.0.element().to_string()
    }

    /// The bits of one element.
    #[getter]
    fn bits(&self) -> usize {
        self.0.element().bits()
    }

    /// "tensor", "channel" or a group such as "g128". None for a dense format.
    #[getter]
    fn scaling(&self) -> Option<String> {
        self.0.scaling().map(|scaling| scaling.to_string())
    }

    /// The columns of a group, where the format has groups.
    #[getter]
    fn group_size(&self) -> Option<usize> {
        if let Some(Scaling::Group(size)) = self.0.scaling() { Some(size) } else { None }
    }

    /// Whether each scale has a zero point beside it.
    #[getter]
    fn asymmetric(&self) -> bool {
        self.0.is_asymmetric()
    }

    /// The type of the scales. None for a dense format, or where it is left to the data.
    #[getter]
    fn scale_dtype(&self) -> Option<&'static str> {
        self.0.scale_type().map(|dtype| dtype.name())
    }

    fn __getnewargs__(&self) -> (String,) {
        (self.0.to_string(),)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("Format('{}')", self.0)
    }
}

/// An ``[N, K]`` weight, packed once for every batch size. It never changes.
///
/// Make one with ``quantize`` or ``Weight.from_codes``.
#[pyclass(frozen, name = "Weight", module = "skinnygemm")]
pub struct PyWeight(pub Weight);

/// Round a float ``[N, K]`` array to ``format``, such as "int4-g128", on the array's device.
///
/// Each group's scale is the smallest that covers its range, so no value moves by more than half a step. Unless the
/// format names their type, scales have the array's type if that has 16 bits, and f32 otherwise.
#[pyfunction]
pub fn quantize(array: &Bound<'_, PyAny>, format: &Bound<'_, PyAny>) -> PyResult<PyWeight> {
    let (py, format, array) =
        (array.py(), self::format("quantize", format)?, Array::new(Argument("quantize", "array"), array)?);
    let view = array.view();
    py.detach(|| Weight::quantize(view, format)).map(PyWeight).or_raise(py)
}

#[pymethods]
impl PyWeight {
    /// Pack integer ``[N, K]`` codes, on their device: ``value = (code - zero) * scale``.
    ///
    /// ``scales`` are ``[N, groups]``, or ``[N]`` where a row has one, or a single value for a per-tensor format. They
    /// keep their type, and are never rounded. ``zeros`` have the same shape. Without them the codes are signed; with
    /// them, codes and zeros are all unsigned or all signed.
    #[staticmethod]
    #[pyo3(signature = (codes, format, scales, *, zeros=None))]
    fn from_codes(
        codes: &Bound<'_, PyAny>,
        format: &Bound<'_, PyAny>,
        scales: &Bound<'_, PyAny>,
        zeros: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let (py, format) = (codes.py(), self::format("from_codes", format)?);
        let (codes, scales) = (
            Array::converted(Argument("from_codes", "codes"), codes)?,
            Array::converted(Argument("from_codes", "scales"), scales)?,
        );
        let zeros = zeros.map(|zeros| Array::converted(Argument("from_codes", "zeros"), zeros)).transpose()?;
        let mut builder = Weight::from_codes(codes.view(), format, scales.view());
        if let Some(zeros) = &zeros {
            builder = builder.zeros(zeros.view());
        }
        py.detach(|| builder.build()).map(Self).or_raise(py)
    }

    /// ``(N, K)``.
    #[getter]
    fn shape(&self) -> (usize, usize) {
        self.0.shape().into()
    }

    /// The full format, with the type of the scales.
    #[getter]
    fn format(&self) -> PyFormat {
        PyFormat(self.0.format())
    }

    /// "cpu" or "cuda:N".
    #[getter]
    fn device(&self) -> String {
        self.0.device().to_string()
    }

    /// The memory that it holds, padding included.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.nbytes()
    }

    /// The same weight on ``device``, a name or a ``torch.device``. On its own device it is not copied.
    fn to(&self, device: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, argument) = (device.py(), Argument("to", "device"));
        if !device.is_instance_of::<PyString>() && device.get_type().name()? != "device" {
            return Err(argument.wrong_type(device, "a name such as \"cuda:0\", or a torch.device"));
        }
        let name = device.str()?.to_string();
        let device = match Torch::get(py).filter(|_| name == "cuda") {
            Some(torch) => Device::Cuda(torch.current_gpu(py)?),
            None => argument.parse(py, &name)?,
        };
        py.detach(|| self.0.to_device(device)).map(Self).or_raise(py)
    }

    /// The values as a NumPy f32 array of shape ``[N, K]``.
    fn dequantize<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray2<f32>>> {
        PyArray1::from_vec(py, py.detach(|| self.0.dequantize()).or_raise(py)?).reshape(self.0.shape())
    }

    fn __repr__(&self) -> String {
        let [n, k] = self.0.shape();
        format!("Weight(shape=({n}, {k}), format='{}', device='{}')", self.0.format(), self.0.device())
    }
}
