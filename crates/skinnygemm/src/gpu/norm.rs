//! Launches the kernel that normalizes x.

use super::args::{Loaded, NormArgs};
use super::gemm::resident_x::CHUNK_COLUMNS;
use crate::driver::Grid;
use crate::dtype::DType;
use crate::error::Result;
use crate::jit::{Source, constants};
use crate::ops::Problem;
use crate::ops::norm::{NormCall, NormProblem};
use crate::plan::{Candidate, Kernel, Launcher, Precision, Queue};
use crate::target::Target;

pub(crate) const NORM: &[&dyn Kernel<NormProblem>] = &[&Normalize];

const LEAST_WARPS: u32 = 4;
const MOST_WARPS: u32 = 32;

constants! {
    struct Constants {
        kWarps: u32,
        kX: DType,
        kGain: DType,
        kResidual: bool,
        /// Whether all three are whole, aligned vectors.
        kVectors: bool,
    }
}

/// A block takes a row in one round, if it can.
fn source(problem: &NormProblem) -> Source {
    let warps = (problem.k as u32).div_ceil(CHUNK_COLUMNS).next_power_of_two();
    let warps = if problem.has_vectors { warps.clamp(LEAST_WARPS, MOST_WARPS) } else { LEAST_WARPS };
    let constants = Constants {
        kWarps: warps,
        kX: problem.x,
        kGain: problem.gain,
        kResidual: problem.has_residual,
        kVectors: problem.has_vectors,
    };
    Source::new("convert/normalize.h", "normalize", "NormArgs", warps).with(constants)
}

fn grid(m: usize) -> Grid {
    Grid::new([m, 1], MOST_WARPS * 4)
}

/// The launch for a contiguous x, and a gain of its type.
pub(crate) fn norm_launch(&Problem { m, k, x, .. }: &Problem) -> (Source, Grid) {
    (
        source(&NormProblem { x: x.dtype, gain: x.dtype, k, has_residual: false, has_vectors: x.has_whole_vectors(k) }),
        grid(m),
    )
}

struct Normalize;

impl Kernel<NormProblem> for Normalize {
    fn name(&self) -> &'static str {
        "normalize"
    }

    fn candidates(&self, problem: &NormProblem, _: &Target) -> Result<Vec<Candidate<NormProblem>>, String> {
        Ok(vec![Candidate::new(&[], 1.0, Precision::default(), source(problem))])
    }
}

impl Launcher<NormProblem> for Loaded {
    unsafe fn launch(&self, call: &NormCall, queue: &Queue<'_>) -> Result<()> {
        // SAFETY: the caller vouches for the call.
        unsafe { Loaded::launch(self, grid(call.m), &NormArgs::new(call), queue.stream) }
    }
}
