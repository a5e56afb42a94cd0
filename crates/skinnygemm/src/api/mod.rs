//! The public operations: operands → checked problem → plan → launch.

mod convert;
mod dynamic;
mod linear;
mod options;
mod reduce;

pub use convert::Convert;
pub use dynamic::DynamicQuantize;
pub use linear::{Linear, LinearInput};
pub(crate) use options::explain;
pub use reduce::Reduce;
