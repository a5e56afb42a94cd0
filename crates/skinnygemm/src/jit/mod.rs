//! Device code: stubs of named constants over the embedded headers, and the disk cache of their binaries.

mod cache;
mod constants;
mod source;

pub(crate) use cache::Cache;
pub(crate) use constants::{Constant, Enumerator, Region, constants};
pub(crate) use source::HEADERS;
pub use source::Source;
