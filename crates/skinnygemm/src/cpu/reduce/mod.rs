//! Reductions. The work is cut by shape alone, so the order of a sum does not depend on the threads.

mod accumulator;
mod streams;
mod tile;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use accumulator::Accumulator;
use streams::STREAMS;
use tile::{MOST_COLUMNS, Tile};

use super::work::Routine;
use super::{Builtin, Kernels, reads_one_stream_best, require_level, slowdown};
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::reduce::{Finish, Fold, ReduceProblem};
use crate::ops::walk::{OUT, X};
use crate::plan::{Candidate, Kernel, Launcher, Precision, Queue};
use crate::target::{Level, Target};
use crate::tensor::filled_vec;
use crate::threads::Pool;

pub(crate) const REDUCE: Kernels<ReduceProblem> = Kernels {
    x86: &[&Reduce(Level::Avx2), &Reduce(Level::Portable)],
    arm: &[&Reduce(Level::Neon), &Reduce(Level::Portable)],
};

/// The elements that a task should have, and the tasks that are enough for any machine.
const TASK: usize = 128 << 10;
const ENOUGH_TASKS: usize = 256;
/// A line shorter than this is read across the outputs instead.
const SHORT_LINE: usize = 16;
/// The values of an output that make a partial result of its own worth having.
const LEAST_SEGMENT: usize = 256;

/// Gives `$body` a copy of its own for each fold.
macro_rules! for_each_fold {
    ($value:expr, |$fold:ident| $body:expr) => {
        $crate::cpu::reduce::for_each_fold!($value, $fold, $body, Sum Max Min AbsMax)
    };
    ($value:expr, $fold:ident, $body:expr, $($kind:ident)*) => {
        match $value {
            $(Fold::$kind => {
                let $fold = Fold::$kind;
                $body
            })*
        }
    };
}
use for_each_fold;

struct Reduce(Level);

impl Kernel<ReduceProblem> for Reduce {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn candidates(&self, problem: &ReduceProblem, target: &Target) -> Result<Vec<Candidate<ReduceProblem>>, String> {
        require_level(self.0, target)?;
        let precision = Precision { wide_sums: problem.is_double() || !problem.x.is_float(), ..Precision::default() };
        let best = if reads_one_stream_best(target) { 1 } else { STREAMS };
        let candidate = |streams: usize| {
            let cost = slowdown(self.0) * if streams == best { 1.0 } else { 1.2 };
            let ready = Builtin(Ready { level: self.0, streams, problem: problem.clone() });
            Candidate::new(&[("streams", streams as u32)], cost, precision, ready)
        };
        Ok([1, STREAMS].map(candidate).into())
    }
}

#[derive(Clone)]
struct Ready {
    level: Level,
    streams: usize,
    problem: ReduceProblem,
}

/// No wider type has room for their sum, so it is made of smaller values, with Kahan's compensation.
///
/// # Safety
/// `x` must be the address of the first f64 of an output.
unsafe fn mean_of_huge_doubles(problem: &ReduceProblem, x: usize) -> f64 {
    let (count, mut total, mut excess) = (problem.reduced.len(), 0.0, 0.0);
    let shrink = 0.5 / count.next_power_of_two() as f64;
    for index in 0..count {
        // SAFETY: the caller vouches for x.
        let value =
            unsafe { (x.wrapping_add_signed(problem.reduced.offsets(index).0[X]) as *const f64).read_unaligned() };
        let term = value * shrink - excess;
        let sum: f64 = total + term;
        (total, excess) = (sum, if sum.is_finite() { sum - total - term } else { 0.0 });
    }
    if total.is_nan() { f64::NAN } else { total / (count as f64 * shrink) }
}

impl Ready {
    /// Returns false if the sum for a mean is not finite in f32.
    ///
    /// # Safety
    /// The addresses must be valid.
    unsafe fn run<A: Accumulator>(&self, [x, out]: [usize; 2]) -> Result<bool> {
        let (problem, pool) = (&self.problem, Pool::get()?);
        let (outputs, count) = (problem.kept.len(), problem.reduced.len());
        let across = problem.kept.inner().size >= SHORT_LINE.min(problem.reduced.inner().size)
            && (problem.runs_along_kept() || problem.reduced.inner().size < SHORT_LINE);
        let width = if across { MOST_COLUMNS } else { TASK.div_ceil(count.max(1)).min(MOST_COLUMNS) }.min(outputs);
        let tiles = outputs.div_ceil(width);
        let segments = (count / TASK.div_ceil(width).max(LEAST_SEGMENT)).clamp(1, ENOUGH_TASKS.div_ceil(tiles));
        let (identity, each) = (A::identity(problem.fold, problem.x), count.div_ceil(segments));

        let part = |i: usize, each: usize, total: usize| total.min(i * each)..total.min((i + 1) * each);
        let reduce = |tile: usize, segment: usize, results: &mut [A]| {
            let (first_output, values) = (tile * width, part(segment, each, count));
            // SAFETY: the caller vouches for x.
            unsafe {
                Tile { problem, x, across, streams: self.streams, first_output, values, results }.run_at(self.level)
            };
        };
        let are_finite = AtomicBool::new(true);
        let finish = |outputs: Range<usize>, results: &[A]| {
            if problem.finish == Finish::Mean && !results.iter().all(|total| total.to_f32().is_finite()) {
                are_finite.store(false, Ordering::Relaxed);
            }
            for (output, result) in outputs.zip(results) {
                let offsets = problem.kept.offsets(output).0;
                let (x, out) = (x.wrapping_add_signed(offsets[X]), out.wrapping_add_signed(offsets[OUT]));
                // SAFETY: the caller vouches for x and the output, and tasks write different elements.
                unsafe {
                    if problem.finish == Finish::Mean && problem.x == DType::F64 && !result.to_f64().is_finite() {
                        accumulator::store(mean_of_huge_doubles(problem, x), problem, out);
                    } else {
                        result.finish(problem, out);
                    }
                }
            }
        };
        if segments == 1 {
            pool.run(tiles, &|tile| {
                let mut results = vec![identity; part(tile, width, outputs).len()];
                reduce(tile, 0, &mut results);
                finish(part(tile, width, outputs), &results);
            });
            return Ok(are_finite.into_inner());
        }

        let mut partials = filled_vec(identity, tiles * segments * width)?;
        pool.try_each(partials.chunks_mut(width), |i, results| {
            reduce(i / segments, i % segments, &mut results[..part(i / segments, width, outputs).len()]);
            Ok(())
        })?;
        pool.try_each(partials.chunks_mut(segments * width), |tile, mut rest| {
            // Each round folds the second half of the segments into the first.
            while rest.len() > width {
                let (first, second) = rest.split_at_mut((rest.len() / width).div_ceil(2) * width);
                first.iter_mut().zip(second).for_each(|(first, second)| *first = first.fold(problem.fold, *second));
                rest = first;
            }
            finish(part(tile, width, outputs), rest);
            Ok(())
        })?;
        Ok(are_finite.into_inner())
    }
}

impl Launcher<ReduceProblem> for Ready {
    unsafe fn launch(&self, addresses: &[usize; 2], _: &Queue<'_>) -> Result<()> {
        let ReduceProblem { fold, finish, x, out, .. } = self.problem;
        let (compares, wraps) = (matches!(fold, Fold::Max | Fold::Min), finish == Finish::Nothing && !out.is_float());
        // The narrowest integer that gives the exact result, as narrow ones vectorize best.
        let fits_i64 = match fold {
            Fold::Sum => wraps || (x.size() == 4 && self.problem.reduced.len() < 1 << 31),
            _ => x.size() == 4 || (compares && x == DType::I64),
        };
        // SAFETY: the caller vouches for the addresses.
        unsafe {
            match x {
                _ if x.is_float() && self.problem.is_double() => self.run::<f64>(*addresses),
                // A mean can be in range where its sum is not.
                _ if x.is_float() => Ok(self.run::<f32>(*addresses)? || self.run::<f64>(*addresses)?),
                DType::I32 if compares => self.run::<i32>(*addresses),
                _ if fits_i64 => self.run::<i64>(*addresses),
                _ => self.run::<i128>(*addresses),
            }
            .map(drop)
        }
    }
}
