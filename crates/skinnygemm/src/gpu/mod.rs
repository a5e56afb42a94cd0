//! The GPU kernel families: what each supports, what it costs, and its launcher.

mod args;
mod convert;
pub(crate) mod cost;
mod decoder;
mod experts;
mod fields;
mod floor;
mod gather;
mod gemm;
mod linear;
mod norm;
mod order;
mod reduce;

pub(crate) use args::fields_of;
pub(crate) use convert::CONVERT;
pub(crate) use decoder::{ROTARY, TOP_K};
pub(crate) use experts::{COMBINE, PERMUTE, SORT, launches_around};
pub use fields::Field;
pub(crate) use floor::read_only;
pub(crate) use gather::{GATHER, gather_grid};
pub(crate) use gemm::skinny_sum::{MOST_UNSORTED_TOKENS, takes_unsorted};
pub(crate) use linear::LINEAR;
pub(crate) use norm::{NORM, norm_launch};
pub(crate) use reduce::REDUCE;
