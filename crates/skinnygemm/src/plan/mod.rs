//! From a problem to a kernel: candidates, ranking, explanations, the cache, and the launches of a prologue.

mod cache;
mod explanation;
mod kernel;
mod overrides;
mod prologue;
mod select;

pub(crate) use cache::{Plans, Ready};
pub use explanation::{Plan, Precision, Rejection};
pub use kernel::CostModel;
pub(crate) use kernel::{Candidate, Config, Kernel, Launcher, Method, Queue, Staged, WEIGHT_COPY};
pub(crate) use prologue::{Dispatch, PrologueLaunches, most_staged_rows};
pub(crate) use select::{Request, Selection, select};
