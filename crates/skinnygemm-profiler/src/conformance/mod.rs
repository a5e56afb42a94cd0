//! One suite for every kernel and device: operands lie in fields of NaN, outputs are poisoned and guarded, and
//! results are checked against the reference.

mod arrangement;
mod case;
pub mod catalog;
mod operands;
mod run;

pub use arrangement::Arrangement;
pub use case::{Bias, Case, Fill, Fixed};
pub use run::{Coverage, kernels, run};
