//! Operands in, a checked problem out.

mod call;
mod check;
mod matrix;
mod problem;

pub(crate) use call::{Call, CallWeight};
pub use check::WeightRef;
pub(crate) use check::{Operands, Output};
pub(crate) use matrix::Matrix;
pub(crate) use problem::{MatrixClass, Problem, WeightClass};
