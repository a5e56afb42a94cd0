//! Checks, times and tunes skinnygemm's kernels. It serves the command line and the tests, and is no stable interface.

pub mod bench;
pub mod choice;
mod coding;
pub mod conformance;
pub mod costs;
pub mod data;
pub mod memory;
pub mod numbers;
pub mod parallel;
pub mod reference;
pub mod report;
pub mod timing;
pub mod tune;
pub mod verify;
