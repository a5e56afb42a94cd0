//! The public operations: operands → checked problem → plan → launch.

mod convert;
mod dynamic;
mod experts;
mod linear;
mod options;
mod projections;
mod reduce;

pub use convert::Convert;
pub use dynamic::DynamicQuantize;
pub use experts::{Experts, ExpertsInput, ExpertsStacks, GroupedLinear, GroupedLinearInput};
pub use linear::{Linear, LinearInput};
pub(crate) use options::{Options, Served, during, explain};
pub(crate) use projections::runs_unsorted;
pub use reduce::Reduce;
