//! Launches the kernel that puts x in the order of an act-order weight.

use super::args::{GatherArgs, Loaded};
use crate::driver::Grid;
use crate::error::Result;
use crate::jit::{Source, constants};
use crate::ops::gather::{GatherCall, GatherProblem};
use crate::plan::{Candidate, Kernel, Launcher, Precision, Queue};
use crate::target::Target;

pub(crate) const GATHER: &[&dyn Kernel<GatherProblem>] = &[&Gather];

const WARPS: usize = 4;
/// A thread has the loads of this many rows in flight.
const ROWS: usize = 8;

constants! {
    struct Constants {
        kWarps: u32,
        kRows: u32,
        /// The bytes of an element.
        kSize: u32,
    }
}

pub(crate) fn gather_grid(m: usize, k: usize) -> Grid {
    Grid::new([k.div_ceil(WARPS * 32), m.div_ceil(ROWS).min(Grid::MOST_BLOCKS_Y)], 0)
}

struct Gather;

impl Kernel<GatherProblem> for Gather {
    fn name(&self) -> &'static str {
        "gather"
    }

    fn candidates(&self, problem: &GatherProblem, _: &Target) -> Result<Vec<Candidate<GatherProblem>>, String> {
        let source = Source::new("convert/gather.h", "gather", "GatherArgs", WARPS as u32);
        let constants = Constants { kWarps: WARPS as u32, kRows: ROWS as u32, kSize: problem.0 as u32 };
        Ok(vec![Candidate::new(&[], 1.0, Precision::default(), source.with(constants))])
    }
}

impl Launcher<GatherProblem> for Loaded {
    unsafe fn launch(&self, call: &GatherCall, queue: &Queue<'_>) -> Result<()> {
        // SAFETY: the caller vouches for the call.
        unsafe { Loaded::launch(self, gather_grid(call.m, call.k), &GatherArgs::new(call), queue.stream) }
    }
}
