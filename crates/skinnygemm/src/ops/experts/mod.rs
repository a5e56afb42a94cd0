//! Calls on stacks of experts. Each is one or two projections, which are linear problems with a routing.

mod check;
mod layout;
mod sorting;

pub(crate) use check::{ExpertOperands, Projection};
pub(crate) use layout::{Calls, Layout};
pub(crate) use sorting::{CombineCall, CombineProblem, PermuteCall, PermuteProblem, SortCall, SortProblem};
