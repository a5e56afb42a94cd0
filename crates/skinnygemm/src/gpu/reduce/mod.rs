//! Reductions: one launch, or two where the outputs are too few to fill the card.

mod pass;

use pass::{BLOCKS_AT_ONCE, Pass, Shape, THREADS, total_type};

use super::args::{Loaded, ReduceArgs};
use crate::error::Result;
use crate::jit::Source;
use crate::ops::reduce::ReduceProblem;
use crate::ops::walk::X;
use crate::plan::{Candidate, Kernel, Launcher, Method, Precision, Queue};
use crate::target::Target;
use crate::tensor::Device;

pub(crate) const REDUCE: &[&dyn Kernel<ReduceProblem>] = &[&Reduce];

const VECTOR_BYTES: usize = 16;
/// The items that make a segment worth a thread.
const LEAST_ITEMS: usize = 8;
/// A multiprocessor's share of the bandwidth of memory, on the cards that have the most. Latency counts most there.
const MEMORY_BYTES: f64 = 32_000.0;
const LAUNCH_US: f64 = 2.0;
const LATENCY_US: f64 = 0.8;
/// For each level of a block's tree.
const LEVEL_US: f64 = 0.04;
/// A second launch overlaps the end of the first.
const SECOND_PASS_US: f64 = 0.7;

struct Reduce;

/// The elements of a vector, if x can be read in whole, aligned ones.
fn vector_len(problem: &ReduceProblem) -> Option<usize> {
    let ReduceProblem { kept, reduced, .. } = problem;
    let (size, (line, other)) =
        (problem.x.size(), if problem.runs_along_kept() { (kept, reduced) } else { (reduced, kept) });
    let bits = line.stride_bits(X, 1) | other.stride_bits(X, 0) | (line.inner().size * size);
    (problem.aligned && line.inner().strides[X] == size as isize && bits.is_multiple_of(VECTOR_BYTES))
        .then_some(VECTOR_BYTES / size)
}

/// The microseconds of one block, if memory is otherwise idle.
fn block_us(pass: &Pass) -> f64 {
    let batches = pass.args.segment_items.div_ceil(pass.args.slices as usize * pass.batch);
    batches as f64 * LATENCY_US + f64::from(pass.args.slices.ilog2()) * LEVEL_US
}

/// In microseconds: the slower of memory and of the threads' chains of loads.
fn cost(problem: &ReduceProblem, Passes(first, second): &Passes, shape: Shape, multiprocessors: usize) -> f64 {
    let item_bytes = shape.width * problem.x.size();
    let neighbours = if problem.runs_along_kept() { THREADS / shape.slices } else { shape.slices };
    // Short runs of bytes waste some of each line, and each load costs the same whatever its size.
    let efficiency = (1.0 + 16.0 / (neighbours * item_bytes) as f64) * (4.0 / item_bytes as f64).max(1.0);
    let bytes = problem.kept.len() as f64 * problem.reduced.len() as f64 * problem.x.size() as f64;
    let blocks = first.grid.blocks[0] as usize * shape.segments;
    let totals = second.as_ref().map_or(0, |_| 2 * first.args.segment_stride * shape.segments) as f64;
    let limits = [
        (bytes * efficiency + totals) / (MEMORY_BYTES * multiprocessors as f64),
        block_us(first) * blocks.div_ceil(multiprocessors * BLOCKS_AT_ONCE) as f64,
    ];
    LAUNCH_US
        + limits.iter().map(|us| us.powi(3)).sum::<f64>().cbrt()
        + second.as_ref().map_or(0.0, |second| SECOND_PASS_US + block_us(second))
}

impl Kernel<ReduceProblem> for Reduce {
    fn name(&self) -> &'static str {
        "reduce"
    }

    fn candidates(&self, problem: &ReduceProblem, target: &Target) -> Result<Vec<Candidate<ReduceProblem>>, String> {
        let (multiprocessors, mut candidates) = (target.multiprocessors() as usize, Vec::new());
        let precision = Precision { wide_sums: total_type(problem).1 > 4, ..Precision::default() };
        for width in vector_len(problem).into_iter().chain([1]) {
            let items = problem.reduced.len().div_ceil(if problem.runs_along_kept() { 1 } else { width });
            for slices in
                (0..=THREADS.ilog2()).map(|bits| 1 << bits).filter(|&slices| slices <= items.next_power_of_two())
            {
                let whole = Shape { width, slices, segments: 1 };
                let blocks = Pass::first(problem, target, whole).grid.blocks[0].max(1) as usize;
                let filling = (multiprocessors * BLOCKS_AT_ONCE / blocks).min(items / (slices * LEAST_ITEMS));
                for shape in [whole].into_iter().chain((filling > 1).then_some(Shape { segments: filling, ..whole })) {
                    let second = (shape.segments > 1).then(|| Pass::second(problem, target, shape.segments));
                    let passes = Passes(Pass::first(problem, target, shape), second);
                    let cost = cost(problem, &passes, shape, multiprocessors);
                    let config = [("width", width), ("slices", slices), ("segments", shape.segments)];
                    candidates.push(Candidate::new(
                        &config.map(|(name, it)| (name, it as u32)),
                        cost,
                        precision,
                        passes,
                    ));
                }
            }
        }
        Ok(candidates)
    }
}

struct Passes(Pass, Option<Pass>);

impl Method<ReduceProblem> for Passes {
    fn sources(&self) -> Vec<Source> {
        [&self.0].into_iter().chain(&self.1).map(|pass| pass.source.clone()).collect()
    }

    fn load(&self, device: Device) -> Result<Box<dyn Launcher<ReduceProblem>>> {
        let load = |pass: &Pass| Loaded::new(&pass.source, device).map(|kernel| (kernel, pass.clone()));
        Ok(Box::new(Ready(load(&self.0)?, self.1.as_ref().map(load).transpose()?)))
    }
}

struct Ready((Loaded, Pass), Option<(Loaded, Pass)>);

impl Launcher<ReduceProblem> for Ready {
    unsafe fn launch(&self, &[x, out]: &[usize; 2], queue: &Queue<'_>) -> Result<()> {
        // SAFETY: the caller vouches for the addresses, and the scratch memory has room for every segment.
        let run = |(kernel, pass): &(Loaded, Pass), x, out| unsafe {
            kernel.launch(pass.grid, &ReduceArgs { x, out, ..pass.args }, queue.stream)
        };
        let (first, Some(second)) = (&self.0, &self.1) else { return run(&self.0, x, out) };
        let totals = queue.scratch(first.1.args.segment_stride * first.1.grid.blocks[1] as usize)?;
        run(first, x, totals.address())?;
        run(second, totals.address(), out)
    }
}
