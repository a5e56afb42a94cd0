//! One launch of the reduction kernel.

use crate::driver::Grid;
use crate::dtype::DType;
use crate::gpu::args::{self, ReduceArgs};
use crate::jit::{Enumerator, Region, Source, constants};
use crate::ops::reduce::{Finish, Fold, ReduceProblem};
use crate::ops::walk::{Axis, OUT, Walk, X};
use crate::target::Target;

/// `kFinish` of a pass that leaves partial results.
const PARTIAL: u32 = 3;
pub(super) const THREADS: usize = 256;
/// The blocks that keep a multiprocessor's loads in flight.
pub(super) const BLOCKS_AT_ONCE: usize = 4;

constants! {
    struct Constants {
        kWarps: u32,
        /// The types that are read, combined and written.
        kIn: Enumerator,
        kTotal: Enumerator,
        kOut: Enumerator,
        /// How values are combined, and what is made of the total. `kernels/reduce/fold.h` names the numbers.
        kFold: u32,
        kFinish: u32,
        /// Whether a sum that is not finite is made again from shrunk values.
        kMayOverflow: bool,
        /// Whether the elements of an item belong to different outputs.
        kAcross: bool,
        /// Whether only one axis is reduced.
        kOneAxis: bool,
        /// The elements of an item.
        kWidth: u32,
        /// The items that a thread has in flight, in the first attempt and in the second.
        kUnroll: u32,
        kRetryUnroll: u32,
        /// `[output][thread]`: the totals of the block's tree.
        Cells: Region,
        /// Says that a sum of the block has overflowed.
        Flag: Region,
    }
}

/// How the threads are laid over the work.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// The elements of an item.
    pub width: usize,
    /// The threads of a block that share an item of outputs.
    pub slices: usize,
    /// The blocks that share it.
    pub segments: usize,
}

/// The name and size of the type that values are combined in.
pub(super) fn total_type(problem: &ReduceProblem) -> (&'static str, usize) {
    match problem.x.is_float() {
        true if problem.is_double() => ("f64", 8),
        true => ("f32", 4),
        false => ("i128", 16),
    }
}

/// Whether the sum for a mean can leave the range of its type, though no value does.
fn may_overflow(problem: &ReduceProblem) -> bool {
    let has_f32s_range = matches!(problem.x, DType::F32 | DType::BF16 | DType::E8M0);
    problem.finish == Finish::Mean && (problem.x == DType::F64 || (has_f32s_range && !problem.is_double()))
}

/// A power of two that the totals of segments are divided by, so that neither they nor their sum overflow.
fn partial_divisor(problem: &ReduceProblem) -> f64 {
    if may_overflow(problem) { 2.0 * problem.reduced.len().next_power_of_two() as f64 } else { 1.0 }
}

/// What a pass reads.
#[derive(Clone, Copy, PartialEq)]
enum Input {
    X,
    Totals,
}

/// The name and size of the type that a segment's total is stored in.
fn partial_type(problem: &ReduceProblem) -> (&'static str, usize) {
    if may_overflow(problem) { ("f64", 8) } else { total_type(problem) }
}

#[derive(Clone)]
pub(super) struct Pass {
    pub source: Source,
    pub grid: Grid,
    /// Without its addresses.
    pub args: ReduceArgs,
    /// The items that a thread has in flight.
    pub batch: usize,
}

/// A walk in which `operand` is a dense array of `size`-byte elements.
fn dense(walk: &Walk, operand: usize, size: usize) -> Walk {
    let (mut walk, mut stride) = (walk.clone(), size as isize);
    for axis in &mut walk.0 {
        axis.strides[operand] = stride;
        stride *= axis.size as isize;
    }
    walk
}

impl Pass {
    /// Reads x. With more than one segment it writes `[segment][output]` totals.
    pub(super) fn first(problem: &ReduceProblem, target: &Target, shape: Shape) -> Self {
        let kept = if shape.segments > 1 { &dense(&problem.kept, OUT, partial_type(problem).1) } else { &problem.kept };
        Self::new(problem, target, Input::X, [kept, &problem.reduced], problem.runs_along_kept(), shape)
    }

    /// Combines and finishes the totals of `segments`.
    pub(super) fn second(problem: &ReduceProblem, target: &Target, segments: usize) -> Self {
        let (size, outputs) = (partial_type(problem).1, problem.kept.len());
        let reduced = Walk([Axis { size: segments, strides: [(outputs * size) as isize, 0, 0, 0] }][..].into());
        let slices = (THREADS / outputs.next_power_of_two().min(32)).min(segments.next_power_of_two());
        let shape = Shape { width: 1, slices, segments: 1 };
        Self::new(problem, target, Input::Totals, [&dense(&problem.kept, X, size), &reduced], true, shape)
    }

    fn new(
        problem: &ReduceProblem,
        target: &Target,
        input: Input,
        [kept, reduced]: [&Walk; 2],
        across: bool,
        shape: Shape,
    ) -> Self {
        let (Shape { width, slices, segments }, (partial, partial_size)) = (shape, partial_type(problem));
        let count = problem.reduced.len();
        let (read, (total, total_size), mean_factor) = match input {
            Input::X if segments > 1 => (problem.x.name(), total_type(problem), 1.0 / partial_divisor(problem)),
            Input::X => (problem.x.name(), total_type(problem), count as f64),
            Input::Totals => (partial, (partial, partial_size), count as f64 / partial_divisor(problem)),
        };
        let outputs = if across { width } else { 1 };
        let (finish, largest_code) = match problem.finish {
            Finish::Nothing => (0, 0),
            Finish::Mean => (1, 0),
            Finish::Scale(largest) => (2, largest),
        };
        let is_lean = reduced.0.len() == 1 && total_size == 4 && outputs <= 8;
        let batch = if is_lean && outputs == 1 && width <= 8 { 8 } else { 4 };
        // A sum that overflowed is made again, which takes more registers. With whole batches that spills, except on
        // Hopper. There half batches make the assembler order the first attempt's loads worse, which costs up to 4%.
        let is_hopper = target.gpu().is_some_and(|gpu| gpu.capability() == 90);
        let retry_batch = if is_hopper { batch } else { batch / 2 };
        let fold = [Fold::Sum, Fold::Max, Fold::Min, Fold::AbsMax].iter().position(|&fold| fold == problem.fold);
        let cells = Region::new(0, [outputs as u32, THREADS as u32], total_size as u32);
        let (flag, warps) = (Region::new(cells.end, [1], 4), THREADS as u32 / 32);
        let constants = Constants {
            kWarps: warps,
            kIn: Enumerator("Type", read),
            kTotal: Enumerator("Type", total),
            kOut: Enumerator("Type", if segments > 1 { partial } else { problem.out.name() }),
            kFold: fold.expect("every fold is listed") as u32,
            kFinish: if segments > 1 { PARTIAL } else { finish },
            kMayOverflow: input == Input::X && may_overflow(problem),
            kAcross: across,
            kOneAxis: reduced.0.len() == 1,
            kWidth: width as u32,
            kUnroll: batch as u32,
            kRetryUnroll: retry_batch as u32,
            Cells: cells,
            Flag: flag,
        };
        let source = Source::new("reduce/reduce.h", "reduce", "ReduceArgs", warps).with(constants);
        let source = source.blocks_per_sm(if is_lean { BLOCKS_AT_ONCE as u32 } else { 1 });
        let ((kept_args, kept_items), (reduced_args, reduced_items)) =
            (args::Walk::new(kept, outputs), args::Walk::new(reduced, width / outputs));
        let args = ReduceArgs {
            x: 0,
            out: 0,
            kept_items,
            reduced_items,
            segment_items: reduced_items.div_ceil(segments),
            segment_stride: kept.len() * partial_size,
            count,
            mean_factor,
            largest_code: largest_code as f32,
            slices: slices as u32,
            kept: kept_args,
            reduced: reduced_args,
        };
        let grid = Grid::new([kept_items.div_ceil(THREADS / slices), segments], flag.end);
        Self { source, grid, args, batch }
    }
}
