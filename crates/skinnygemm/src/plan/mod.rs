//! From a problem to a kernel: candidates, ranking, explanations and the cache.

mod cache;
mod explanation;
mod kernel;
mod overrides;
mod select;

pub(crate) use cache::{Plans, Ready};
pub use explanation::{Plan, Precision, Rejection};
pub(crate) use kernel::{Candidate, Config, Kernel, Launcher, Method, Queue, WEIGHT_COPY};
pub(crate) use select::{Request, Selection, select};
