//! The linear operation.

mod activation;
mod call;
mod check;
mod matrix;
mod operation;
mod pieces;
mod problem;
mod prologue;
mod scales;
mod signature;
mod staged;

pub use activation::Activation;
pub(crate) use activation::Curve;
pub(crate) use call::{Call, CallWeight};
pub(crate) use check::Operands;
pub use check::WeightRef;
pub(crate) use matrix::{Matrix, MatrixClass};
pub(crate) use problem::{Problem, WeightClass};
pub(crate) use prologue::{Prologue, Step};
pub(crate) use scales::Factor;
pub use signature::{Signature, Traits};
pub(crate) use staged::staged_view;
