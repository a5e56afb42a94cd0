//! The linear operation.

mod activation;
mod call;
mod check;
mod matrix;
mod operation;
mod problem;
mod prologue;
mod routed;
mod scales;
mod signature;
mod staged;
mod weight_ref;

pub(crate) use activation::Curve;
pub use activation::{Activation, Swiglu};
pub(crate) use call::{Call, CallWeight, FusedCall};
pub(crate) use check::Operands;
pub(super) use check::{INPUTS, check_addend, is_same_view};
pub(crate) use matrix::{Matrix, MatrixClass};
pub(crate) use problem::{Problem, WeightClass};
pub(crate) use prologue::{Prologue, Step};
pub use routed::Routes;
pub(crate) use routed::{Form, GPU_ROW_UNIT, NO_ROW, Routed, RoutedCall, Routing, Sorted, SortedTile};
pub(crate) use scales::Factor;
pub use signature::{Signature, Traits};
pub(super) use staged::sorted_row_unit;
pub(crate) use staged::staged_view;
pub use weight_ref::WeightRef;
