//! Launches the kernels that sort the pairs of a call on experts, copy x into that order, and bring the results back.

use super::args::{CombineArgs, Loaded, PermuteArgs, SortArgs};
use crate::driver::Grid;
use crate::dtype::DType;
use crate::error::Result;
use crate::jit::{Region, Source, constants};
use crate::limits::MOST_EXPERTS;
use crate::ops::Operation;
use crate::ops::experts::{CombineCall, CombineProblem, PermuteCall, PermuteProblem, SortCall, SortProblem};
use crate::plan::{Candidate, Kernel, Launcher, Precision, Queue};
use crate::target::Target;

pub(crate) const SORT: &[&dyn Kernel<SortProblem>] = &[&Rows];
pub(crate) const PERMUTE: &[&dyn Kernel<PermuteProblem>] = &[&Rows];
pub(crate) const COMBINE: &[&dyn Kernel<CombineProblem>] = &[&Rows];

const SORT_WARPS: u32 = 32;
/// On AMD, a block of ours must leave each thread 256 registers.
const AMD_SORT_WARPS: u32 = 16;
const PERMUTE_WARPS: u32 = 8;
const COMBINE_WARPS: u32 = 4;

constants! {
    struct SortConstants {
        kWarps: u32,
        /// The pairs whose ids a thread loads at once.
        kTogether: u32,
        /// `[thread]` and `[warp]`: what their experts take, as vectors. Then `[expert]`: its count of pairs.
        Threads: Region,
        Warps: Region,
        Counts: Region,
    }

    struct PermuteConstants {
        kWarps: u32,
        /// As in [`PermuteProblem`].
        kSize: u32,
        kVectors: bool,
        kReorders: bool,
    }

    struct CombineConstants {
        kWarps: u32,
        /// The pairs whose terms a thread loads at once.
        kTogether: u32,
        kTerm: DType,
        kOut: DType,
    }
}

fn sort_constants(warps: u32, experts: usize) -> SortConstants {
    let threads = Region::new(0, [SORT_WARPS * 32], 16);
    let of_warps = Region::new(threads.end, [SORT_WARPS], 16);
    let counts = Region::new(of_warps.end, [experts as u32], 4);
    SortConstants { kWarps: warps, kTogether: 4, Threads: threads, Warps: of_warps, Counts: counts }
}

/// An operation that has one kernel.
trait HasKernel: Operation {
    fn source(&self, target: &Target) -> Source;
}

impl HasKernel for SortProblem {
    fn source(&self, target: &Target) -> Source {
        let warps = if target.gpu().is_some_and(|gpu| gpu.is_amd()) { AMD_SORT_WARPS } else { SORT_WARPS };
        Source::new("experts/sort.h", "sort", "SortArgs", warps).with(sort_constants(warps, MOST_EXPERTS))
    }
}

impl HasKernel for PermuteProblem {
    fn source(&self, _: &Target) -> Source {
        let &Self { size, has_vectors, reorders } = self;
        let constants =
            PermuteConstants { kWarps: PERMUTE_WARPS, kSize: size as u32, kVectors: has_vectors, kReorders: reorders };
        Source::new("experts/permute.h", "permute", "PermuteArgs", PERMUTE_WARPS).with(constants)
    }
}

impl HasKernel for CombineProblem {
    fn source(&self, _: &Target) -> Source {
        let &Self { terms, out } = self;
        let constants = CombineConstants { kWarps: COMBINE_WARPS, kTogether: 8, kTerm: terms, kOut: out };
        Source::new("experts/combine.h", "combine", "CombineArgs", COMBINE_WARPS).with(constants)
    }
}

struct Rows;

impl<P: HasKernel> Kernel<P> for Rows
where
    Loaded: Launcher<P>,
{
    fn name(&self) -> &'static str {
        "rows"
    }

    fn candidates(&self, problem: &P, target: &Target) -> Result<Vec<Candidate<P>>, String> {
        Ok(vec![Candidate::new(&[], 1.0, Precision::default(), problem.source(target))])
    }
}

impl Launcher<SortProblem> for Loaded {
    unsafe fn launch(&self, call: &SortCall, queue: &Queue<'_>) -> Result<()> {
        let grid = Grid::new([1, 1], sort_constants(SORT_WARPS, call.routing.experts).Counts.end);
        // SAFETY: the caller vouches for the call.
        unsafe { Loaded::launch(self, grid, &SortArgs::new(call), queue.stream) }
    }
}

impl Launcher<PermuteProblem> for Loaded {
    unsafe fn launch(&self, call: &PermuteCall, queue: &Queue<'_>) -> Result<()> {
        let grid = Grid::new([call.routing.pairs() / call.pairs_per_row, 1], 0);
        // SAFETY: the caller vouches for the call.
        unsafe { Loaded::launch(self, grid, &PermuteArgs::new(call), queue.stream) }
    }
}

impl Launcher<CombineProblem> for Loaded {
    unsafe fn launch(&self, call: &CombineCall, queue: &Queue<'_>) -> Result<()> {
        let ([rows, columns], block_bytes) = (call.shape, COMBINE_WARPS as usize * 32 * 16);
        let grid = Grid::new([rows, (columns * call.terms.dtype.size()).div_ceil(block_bytes)], 0);
        // SAFETY: the caller vouches for the call.
        unsafe { Loaded::launch(self, grid, &CombineArgs::new(call), queue.stream) }
    }
}
