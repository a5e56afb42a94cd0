//! The weight of a call, whether it is packed or borrowed.

use crate::tensor::{Dims, Tensor, View};
use crate::weight::Weight;

/// The weight of a call: a [`Weight`], or a dense tensor that is read in place.
#[derive(Clone, Debug)]
pub struct WeightRef<'a>(pub(super) Source<'a>);

#[derive(Clone, Debug)]
pub(super) enum Source<'a> {
    Borrowed(View<'a>),
    Owned(&'a Weight),
}

impl<'a> From<&'a Weight> for WeightRef<'a> {
    fn from(weight: &'a Weight) -> Self {
        Self(Source::Owned(weight))
    }
}

impl<'a> From<View<'a>> for WeightRef<'a> {
    fn from(view: View<'a>) -> Self {
        Self(Source::Borrowed(view))
    }
}

impl<'a> From<&'a Tensor> for WeightRef<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view().into()
    }
}

impl<'a> WeightRef<'a> {
    pub(crate) fn owned(&self) -> Option<&'a Weight> {
        if let Source::Owned(weight) = self.0 { Some(weight) } else { None }
    }

    pub(crate) fn borrowed(&self) -> Option<&View<'a>> {
        if let Source::Borrowed(view) = &self.0 { Some(view) } else { None }
    }

    /// With the experts of a stack first.
    pub(crate) fn shape(&self) -> Dims<usize> {
        match &self.0 {
            Source::Borrowed(view) => view.shape.clone(),
            Source::Owned(weight) => weight.experts().into_iter().chain(weight.shape()).collect(),
        }
    }

    /// All that a result must not overlap.
    pub(crate) fn memory(&self) -> View<'a> {
        match &self.0 {
            Source::Borrowed(view) => view.clone(),
            Source::Owned(weight) => weight.memory(),
        }
    }

    /// Of a stack. A `Weight` stays whole, as it starts with its first expert.
    pub(crate) fn first_expert(&self) -> Self {
        self.borrowed().map_or_else(|| self.clone(), |view| view.at(0).into())
    }

    /// The bytes from the rows or the codes of one expert of a stack to those of the next.
    pub(crate) fn expert_stride(&self) -> isize {
        match &self.0 {
            Source::Borrowed(view) if view.shape[0] == 1 || view.is_empty() => 0,
            Source::Borrowed(view) => view.strides[0],
            Source::Owned(weight) => weight.layout().ranges(0..weight.packing().expert_rows())[0].len() as isize,
        }
    }
}
