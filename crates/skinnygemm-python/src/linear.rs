//! `linear`, and its plan.
#![allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]

use pyo3::prelude::*;
use skinnygemm::{DType, ErrorKind, Linear, Weight, WeightRef};

use crate::array::{self, Array};
use crate::errors::{Argument, OrRaise};
use crate::plan::PyPlan;
use crate::torch::{self, TorchAllocator};
use crate::weight::PyWeight;

type Optional<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

const fn argument(name: &'static str) -> Argument {
    Argument("linear", name)
}

enum WeightArgument<'a, 'py> {
    Owned(&'a Weight),
    Borrowed(Array<'py>),
}

struct Arguments<'a, 'py> {
    x: Array<'py>,
    weight: WeightArgument<'a, 'py>,
    bias: Option<Array<'py>>,
    out: Option<Array<'py>>,
    out_dtype: Option<DType>,
    strict: bool,
    kernel: Option<String>,
}

impl<'a, 'py> Arguments<'a, 'py> {
    fn new(
        x: &Bound<'py, PyAny>,
        weight: &'a Bound<'py, PyAny>,
        [bias, out_dtype, out, kernel]: [Optional<'_, 'py>; 4],
        strict: bool,
    ) -> PyResult<Self> {
        Ok(Self {
            x: Array::new(argument("x"), x)?,
            weight: match weight.cast::<PyWeight>() {
                Ok(weight) => WeightArgument::Owned(&weight.get().0),
                Err(_) => WeightArgument::Borrowed(Array::new(argument("weight"), weight)?),
            },
            bias: bias.map(|bias| Array::new(argument("bias"), bias)).transpose()?,
            out: out.map(|out| Array::new(argument("out"), out)).transpose()?,
            out_dtype: out_dtype.map(|dtype| array::dtype(argument("out_dtype"), dtype)).transpose()?,
            strict,
            kernel: kernel.map(|kernel| argument("kernel").text(kernel)).transpose()?,
        })
    }

    fn call(&self) -> Linear<'_> {
        let weight: WeightRef<'_> = match &self.weight {
            WeightArgument::Owned(weight) => (*weight).into(),
            WeightArgument::Borrowed(array) => array.view().into(),
        };
        let mut call = Linear::input(self.x.view()).weight(weight).strict(self.strict);
        if let Some(bias) = &self.bias {
            call = call.bias(bias.view());
        }
        if let Some(dtype) = self.out_dtype {
            call = call.out_dtype(dtype);
        }
        if let Some(kernel) = &self.kernel {
            call = call.kernel(kernel);
        }
        call
    }

    /// The tensors that autograd would follow from a torch result.
    fn wanting_gradients(&self) -> PyResult<Vec<&Bound<'py, PyAny>>> {
        let mut found = Vec::new();
        let Some(torch) = self.out.as_ref().unwrap_or(&self.x).torch else { return Ok(found) };
        if torch.records_gradients(self.x.object.py())? {
            let weight = if let WeightArgument::Borrowed(array) = &self.weight { Some(array) } else { None };
            for array in [Some(&self.x), weight, self.bias.as_ref(), self.out.as_ref()].into_iter().flatten() {
                found.extend(array.requires_grad()?.then_some(&array.object));
            }
        }
        Ok(found)
    }
}

/// Compute ``x @ weight.T + bias``, summed in f32 and rounded once.
///
/// ``x`` is ``[..., K]`` in f32, f16 or bf16. ``weight`` is a ``Weight``, or an ``[N, K]`` array that is read in place.
/// ``bias`` is ``[N]`` or broadcasts to ``[..., N]``. Any of them may have any strides.
///
/// The result is ``out``, or else a new array of the kind of ``x``. Its type is ``out_dtype``, else that of ``out``, else
/// that of ``x``. On a GPU the work is queued on PyTorch's current stream.
///
/// ``strict`` forbids operand copies and the generic kernel. ``kernel`` overrides the rule with one of a plan's
/// ``candidates``, or with just a kernel's name.
#[pyfunction]
#[pyo3(signature = (x, weight, bias=None, *, out_dtype=None, out=None, strict=false, kernel=None))]
pub fn linear<'py>(
    x: &Bound<'py, PyAny>,
    weight: &Bound<'py, PyAny>,
    bias: Optional<'_, 'py>,
    out_dtype: Optional<'_, 'py>,
    out: Optional<'_, 'py>,
    strict: bool,
    kernel: Optional<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, arguments) = (x.py(), Arguments::new(x, weight, [bias, out_dtype, out, kernel], strict)?);
    let (call, wanting_gradients) = (arguments.call(), arguments.wanting_gradients()?);
    let made;
    let result = match &arguments.out {
        Some(_) if !wanting_gradients.is_empty() => {
            let what = "cannot be used while an operand requires a gradient; call under torch.no_grad()";
            return Err(argument("out").error(py, ErrorKind::InvalidArgument, what));
        }
        Some(out) => out,
        None => {
            let (shape, dtype) = call.output().or_raise(py)?;
            made = arguments.x.empty_like(argument("the result"), &shape, dtype)?;
            &made
        }
    };

    let (stream, allocator) = (torch::current_stream(py, arguments.x.view().device())?, TorchAllocator(x.as_unbound()));
    let (call, to) = (call.stream(&stream).allocator(&allocator), result.view_mut(argument("out"))?);
    py.detach(|| call.run_into(to)).or_raise(py)?;

    if let Some(torch) = result.torch.filter(|_| out.is_some()) {
        torch.mark_written(&result.object)?;
    }
    match wanting_gradients.is_empty() {
        true => Ok(result.object.clone()),
        false => {
            py.import("skinnygemm._autograd")?.call_method1("refuse_gradient", (&result.object, wanting_gradients))
        }
    }
}

/// The plan of ``linear`` with the same arguments.
#[pyfunction]
#[pyo3(signature = (x, weight, bias=None, *, out_dtype=None, out=None, strict=false, kernel=None, target=None))]
pub fn explain_linear<'py>(
    x: &Bound<'py, PyAny>,
    weight: &Bound<'py, PyAny>,
    bias: Optional<'_, 'py>,
    out_dtype: Optional<'_, 'py>,
    out: Optional<'_, 'py>,
    strict: bool,
    kernel: Optional<'_, 'py>,
    target: Optional<'_, 'py>,
) -> PyResult<PyPlan> {
    let (py, arguments) = (x.py(), Arguments::new(x, weight, [bias, out_dtype, out, kernel], strict)?);
    let named = Argument("explain", "target");
    let target = target.map(|target| named.parse(py, &named.text(target)?)).transpose()?;
    let (call, out) = (arguments.call(), arguments.out.as_ref().map(Array::view));
    py.detach(|| out.map_or_else(|| call.explain(target), |out| call.explain_into(&out, target)))
        .map(PyPlan)
        .or_raise(py)
}
