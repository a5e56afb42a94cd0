//! Launches the kernels that sort the pairs of a call on experts, copy x into that order, and bring the results back.

use super::args::{CombineArgs, Loaded, PermuteArgs, SortArgs};
use crate::driver::Grid;
use crate::dtype::DType;
use crate::error::Result;
use crate::jit::{Region, Source, constants};
use crate::limits::MOST_EXPERTS;
use crate::ops::experts::{CombineCall, CombineProblem, PermuteCall, PermuteProblem, SortCall, SortProblem};
use crate::ops::{Operation, Problem, Routed};
use crate::plan::{Candidate, Kernel, Launcher, Precision, Queue};
use crate::target::Target;

pub(crate) const SORT: &[&dyn Kernel<SortProblem>] = &[&Rows];
pub(crate) const PERMUTE: &[&dyn Kernel<PermuteProblem>] = &[&Rows];
pub(crate) const COMBINE: &[&dyn Kernel<CombineProblem>] = &[&Rows];

const SORT_WARPS: u32 = 16;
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

fn sort_constants(experts: usize) -> SortConstants {
    let threads = Region::new(0, [SORT_WARPS * 32], 16);
    let of_warps = Region::new(threads.end, [SORT_WARPS], 16);
    let counts = Region::new(of_warps.end, [experts as u32], 4);
    SortConstants { kWarps: SORT_WARPS, kTogether: 8, Threads: threads, Warps: of_warps, Counts: counts }
}

/// An operation that has one kernel.
trait HasKernel: Operation {
    fn source(&self) -> Source;
}

impl HasKernel for SortProblem {
    fn source(&self) -> Source {
        Source::new("experts/sort.h", "sort", "SortArgs", SORT_WARPS).with(sort_constants(MOST_EXPERTS))
    }
}

impl HasKernel for PermuteProblem {
    fn source(&self) -> Source {
        let &Self { size, has_vectors, reorders } = self;
        let constants =
            PermuteConstants { kWarps: PERMUTE_WARPS, kSize: size as u32, kVectors: has_vectors, kReorders: reorders };
        Source::new("experts/permute.h", "permute", "PermuteArgs", PERMUTE_WARPS).with(constants)
    }
}

impl HasKernel for CombineProblem {
    fn source(&self) -> Source {
        let &Self { terms, out } = self;
        let constants = CombineConstants { kWarps: COMBINE_WARPS, kTogether: 8, kTerm: terms, kOut: out };
        Source::new("experts/combine.h", "combine", "CombineArgs", COMBINE_WARPS).with(constants)
    }
}

fn sort_grid(pairs: usize, experts: usize) -> Grid {
    Grid::new([pairs.div_ceil(SORT_WARPS as usize * 32), 1], sort_constants(experts).Counts.end)
}

fn combine_grid([rows, columns]: [usize; 2], terms: DType) -> Grid {
    Grid::new([rows, (columns * terms.size()).div_ceil(COMBINE_WARPS as usize * 32 * 16)], 0)
}

/// The launches around the kernel of a sorted problem whose x is contiguous.
pub(crate) fn launches_around(problem: &Problem) -> [(Source, Grid); 3] {
    let (Routed { routes, result, .. }, size) =
        (problem.routed.expect("the problem is routed"), problem.x.dtype.size());
    let reorders = problem.weight.format().is_some_and(|format| format.is_act_order());
    let permute = PermuteProblem { size, has_vectors: !reorders && (problem.k * size).is_multiple_of(16), reorders };
    let [x_rows, rows] =
        [routes.x_per_pair, !routes.summed].map(|per_pair| if per_pair { problem.pairs() } else { problem.m });
    let combine = CombineProblem { terms: problem.out.dtype, out: result };
    [
        (SortProblem.source(), sort_grid(problem.pairs(), routes.experts as usize)),
        (permute.source(), Grid::new([x_rows, 1], 0)),
        (combine.source(), combine_grid([rows, problem.outputs()], combine.terms)),
    ]
}

struct Rows;

impl<P: HasKernel> Kernel<P> for Rows
where
    Loaded: Launcher<P>,
{
    fn name(&self) -> &'static str {
        "rows"
    }

    fn candidates(&self, problem: &P, _: &Target) -> Result<Vec<Candidate<P>>, String> {
        Ok(vec![Candidate::new(&[], 1.0, Precision::default(), problem.source())])
    }
}

impl Launcher<SortProblem> for Loaded {
    unsafe fn launch(&self, call: &SortCall, queue: &Queue<'_>) -> Result<()> {
        let grid = sort_grid(call.routing.pairs(), call.routing.experts);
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
        let grid = combine_grid(call.shape, call.terms.dtype);
        // SAFETY: the caller vouches for the call.
        unsafe { Loaded::launch(self, grid, &CombineArgs::new(call), queue.stream) }
    }
}
