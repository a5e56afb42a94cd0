//! The weight of a linear call, in each form that it can have.

use pyo3::intern;
use pyo3::prelude::*;
use skinnygemm::internal::memory::{adjoined, followed_by};
use skinnygemm::{View, Weight, WeightRef};

use crate::array::Array;
use crate::errors::Argument;
use crate::memory;
use crate::torch::Torch;
use crate::weight::PyWeight;

enum Values<'py> {
    Packed(Weight),
    Borrowed(Array<'py>),
}

pub struct Operand<'py> {
    values: Values<'py>,
    /// The torch tensor that was given, which autograd may follow.
    tensor: Option<Bound<'py, PyAny>>,
}

/// The `Weight` or the plain tensor that a `PackedTensor` stands for. `None` for anything else.
fn unwrapped<'py>(given: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = given.py();
    if Torch::get(py).is_none_or(|torch| torch.is_plain(given)) {
        return Ok(None);
    }
    let Some(whole) = given.getattr_opt(intern!(py, "_whole_contents"))? else { return Ok(None) };
    // Nearly always it is ready, and no Python code has to run.
    let ready = if whole.is_none() { whole } else { whole.getattr(intern!(py, "ready"))? };
    if ready.is_none() { given.call_method0(intern!(py, "_operand")).map(Some) } else { Ok(Some(ready)) }
}

impl<'py> Operand<'py> {
    /// Takes a `Weight`, a `PackedTensor` or an array.
    pub fn new(argument: Argument, given: &Bound<'py, PyAny>) -> PyResult<Self> {
        let inner = if given.is_exact_instance_of::<PyWeight>() { None } else { unwrapped(given)? };
        let object = inner.as_ref().unwrap_or(given);
        let values = match object.cast_exact::<PyWeight>() {
            Ok(weight) => Values::Packed(weight.get().checked(given.py())?.clone()),
            Err(_) => Values::Borrowed(Array::new(argument, object)?),
        };
        let is_tensor = inner.is_some() || matches!(&values, Values::Borrowed(array) if array.torch.is_some());
        Ok(Self { values, tensor: is_tensor.then(|| given.clone()) })
    }

    pub fn tensor(&self) -> Option<&Bound<'py, PyAny>> {
        self.tensor.as_ref()
    }

    pub fn array(&self) -> Option<&Array<'py>> {
        if let Values::Borrowed(array) = &self.values { Some(array) } else { None }
    }

    /// The weight for a call on `x` that is about to be queued on PyTorch's current stream.
    pub fn for_a_call(&self, x: &Array<'py>) -> PyResult<WeightRef<'_>> {
        match &self.values {
            Values::Packed(weight) => memory::note_use(weight, x).map(|()| weight.into()),
            Values::Borrowed(array) => Ok(array.view().into()),
        }
    }
}

/// The operands as one `Weight`, if all are packed and lie one below the other.
pub fn adjoined_weights<'a>(operands: &'a [Operand<'_>]) -> Option<Weight> {
    let packed = |it: &'a Operand<'_>| if let Values::Packed(weight) = &it.values { Some(weight) } else { None };
    adjoined(&operands.iter().map(packed).collect::<Option<Vec<_>>>()?)
}

/// The arrays as one, if each goes on where the one before ends along the first axis.
pub fn adjoined_arrays<'a, 'py: 'a>(mut arrays: impl Iterator<Item = Option<&'a Array<'py>>>) -> Option<View<'a>> {
    let first = arrays.next()??.view();
    arrays.try_fold(first, |joined, next| followed_by(&joined, &next?.view()))
}
