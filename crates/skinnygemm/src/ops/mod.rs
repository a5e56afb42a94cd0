//! Operands in, a checked problem out.

mod common;
pub(crate) mod convert;
pub(crate) mod dynamic;
pub(crate) mod experts;
pub(crate) mod gather;
mod linear;
pub(crate) mod norm;
mod pieces;
pub(crate) mod reduce;
pub(crate) mod rotary;
pub(crate) mod top_k;
pub(crate) mod walk;

use std::hash::Hash;

pub(crate) use common::Output;
pub use common::Scale;
pub use linear::{Activation, Routes, Signature, Swiglu, Traits, WeightRef};
pub(crate) use linear::{
    Call, CallWeight, Curve, Factor, Form, FusedCall, GPU_ROW_UNIT, Matrix, MatrixClass, NO_ROW, Operands, Problem,
    Prologue, Routed, RoutedCall, Routing, Sorted, SortedTile, Step, WeightClass, staged_view,
};
pub(crate) use pieces::Batch;

use crate::dtype::DType;

/// All that a plan for one kind of operation may depend on. It holds no address, so it is also a key of the plan cache.
pub(crate) trait Operation: Clone + Eq + Hash + 'static {
    /// Checked operands, with their addresses: what a launcher is given.
    type Call<'a>;

    /// Whether there is nothing to write.
    fn is_empty(&self) -> bool;

    /// Whether any value is read from, written to or rounded to this type.
    fn uses(&self, dtype: DType) -> bool;

    /// The operation, its types, and what it holds of the shape.
    fn title(&self) -> String;

    /// What only a call holds of the shape, to follow the title.
    fn extent(_call: &Self::Call<'_>) -> String {
        String::new()
    }

    /// What must happen to x before the kernel's own work.
    fn prologue(&self) -> Prologue {
        Prologue::NONE
    }

    /// Its key in a tuning table, if it can have one.
    fn signature(&self) -> Option<Signature> {
        None
    }
}
