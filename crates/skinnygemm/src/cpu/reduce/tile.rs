//! Reduces some of the values of some consecutive outputs.

use std::ops::Range;

use super::accumulator::Accumulator;
use super::for_each_fold;
use super::streams::{MOST, STREAMS, UNIT, fold_streams};
use crate::cpu::elements::{CHUNK, Run};
use crate::cpu::simd::Simd;
use crate::cpu::work::Routine;
use crate::dtype::DType;
use crate::ops::reduce::{Fold, ReduceProblem};
use crate::ops::walk::{Walk, X};

pub(super) const MOST_COLUMNS: usize = 4096;
/// Independent results along a line.
const CHAINS: usize = 32;
/// The values that a result takes before it moves up a level of the tree, as a power of two.
const FAN_BITS: u32 = 4;

pub(super) struct Tile<'a, A> {
    pub problem: &'a ReduceProblem,
    pub x: usize,
    /// Whether lines run across the outputs, not along the values of one.
    pub across: bool,
    pub streams: usize,
    pub first_output: usize,
    pub values: Range<usize>,
    /// They start as the identity.
    pub results: &'a mut [A],
}

/// The run of x from element `index` of a walk on, and its length, which is at most `most`.
#[inline(always)]
fn line(base: usize, walk: &Walk, index: usize, most: usize) -> (Run, usize) {
    let (offsets, left) = walk.offsets(index);
    (Run { address: base.wrapping_add_signed(offsets[X]), stride: walk.inner().strides[X] }, left.min(most))
}

/// The elements of a run: in place if they need no conversion, and otherwise in `buffer`, which is as long.
///
/// # Safety
/// The run must have them, and outlive the result.
#[inline(always)]
unsafe fn values<S: Simd, A: Accumulator>(simd: S, dtype: DType, run: Run, buffer: &mut [A], prefetches: bool) -> &[A] {
    let first = run.address as *const A;
    // SAFETY: the caller vouches for the run.
    unsafe {
        if A::OWN_TYPE == Some(dtype) && run.stride == size_of::<A>() as isize && first.is_aligned() {
            return std::slice::from_raw_parts(first, buffer.len());
        }
        if prefetches {
            run.prefetch_after(simd, buffer.len());
        }
        A::read(simd, dtype, run, buffer);
    }
    buffer
}

/// Element `i` of each stream, folded.
#[inline(always)]
fn together<A: Accumulator, const COUNT: usize>(fold: Fold, streams: &[&[A]; COUNT], i: usize) -> A {
    // An element cannot stand for a result until it has lost its sign.
    let first = |stream: &[A]| if fold == Fold::AbsMax { A::default().fold(fold, stream[i]) } else { stream[i] };
    match streams[..] {
        [a, b, c, d] => first(a).fold(fold, b[i]).fold(fold, first(c).fold(fold, d[i])),
        _ => streams[0][i],
    }
}

#[inline(always)]
fn fold_into<A: Accumulator, const COUNT: usize>(fold: Fold, results: &mut [A], streams: [&[A]; COUNT]) {
    let results = &mut results[..streams[0].len()];
    let streams = streams.map(|stream| &stream[..results.len()]);
    for_each_fold!(fold, |fold| for (i, result) in results.iter_mut().enumerate() {
        *result = result.fold(fold, together(fold, &streams, i));
    })
}

/// The next `len` elements of each run. A chunk has room for all.
///
/// # Safety
/// As for [`values`].
#[inline(always)]
unsafe fn read<S: Simd, A: Accumulator, const COUNT: usize>(
    simd: S,
    dtype: DType,
    (runs, len): ([Run; COUNT], usize),
    buffer: &mut [A; CHUNK],
) -> [&[A]; COUNT] {
    let mut streams = [&[][..]; COUNT];
    for ((stream, run), buffer) in streams.iter_mut().zip(runs).zip(buffer.chunks_mut(CHUNK / COUNT)) {
        // SAFETY: the caller vouches for the runs.
        *stream = unsafe { values(simd, dtype, run, &mut buffer[..len], COUNT == 1) };
    }
    streams
}

/// Rows of `width` results. Each level takes a few results of the one below, so no sum is a long chain.
struct Tree<A> {
    fold: Fold,
    identity: A,
    width: usize,
    levels: Vec<A>,
    count: usize,
}

impl<A: Accumulator> Tree<A> {
    fn new(problem: &ReduceProblem, width: usize, most_steps: usize) -> Self {
        let (identity, levels) = (A::identity(problem.fold, problem.x), most_steps.max(1).ilog2() / FAN_BITS + 1);
        Self { fold: problem.fold, identity, width, levels: vec![identity; levels as usize * width], count: 0 }
    }

    #[inline(always)]
    fn carry(&mut self, levels: usize) {
        for level in 0..levels {
            let (lower, upper) = self.levels[level * self.width..].split_at_mut(self.width);
            fold_into(self.fold, upper, [lower]);
            lower.fill(self.identity);
        }
    }

    /// Says that the lowest level has taken another step.
    #[inline(always)]
    fn step(&mut self) {
        self.count += 1;
        self.carry((self.count.trailing_zeros() / FAN_BITS) as usize);
    }

    /// Writes the results, and starts again.
    #[inline(always)]
    fn take(&mut self, to: &mut [A]) {
        let top = self.levels.len() - self.width;
        self.carry(top / self.width);
        to.copy_from_slice(&self.levels[top..]);
        self.levels[top..].fill(self.identity);
        self.count = 0;
    }
}

/// Folds a chunk into `CHAINS` results that stay in registers.
#[inline(always)]
fn fold_chunk<S: Simd, A: Accumulator>(simd: S, fold: Fold, identity: A, values: &[A]) -> [A; CHAINS] {
    let (mut chains, (whole, rest)) = ([identity; CHAINS], values.as_chunks::<CHAINS>());
    for values in whole {
        Run { address: values.as_ptr() as usize, stride: size_of::<A>() as isize }.prefetch_after(simd, CHAINS);
        chains.iter_mut().zip(values).for_each(|(chain, &value)| *chain = chain.fold(fold, value));
    }
    if !rest.is_empty() {
        let mut last = [identity; CHAINS];
        last[..rest.len()].copy_from_slice(rest);
        chains.iter_mut().zip(last).for_each(|(chain, value)| *chain = chain.fold(fold, value));
    }
    chains
}

impl<A: Accumulator> Tile<'_, A> {
    /// Adds `COUNT` values of each output, from `first` on, to the lowest level.
    #[inline(always)]
    unsafe fn step_across<S: Simd, const COUNT: usize>(
        &self,
        simd: S,
        first: usize,
        tree: &mut Tree<A>,
        buffer: &mut [A; CHUNK],
    ) {
        let (problem, width, mut done) = (self.problem, self.results.len(), 0);
        let bases: [_; COUNT] = std::array::from_fn(|i| line(self.x, &problem.reduced, first + i, 0).0.address);
        while done < width {
            let (run, len) = line(0, &problem.kept, self.first_output + done, (width - done).min(CHUNK / COUNT));
            let runs = bases.map(|base| Run { address: base.wrapping_add(run.address), ..run });
            // SAFETY: the caller vouches for x.
            fold_into(problem.fold, &mut tree.levels[done..], unsafe { read(simd, problem.x, (runs, len), buffer) });
            done += len;
        }
        tree.step();
    }

    #[inline(always)]
    unsafe fn run_across<S: Simd>(self, simd: S, buffer: &mut [A; CHUNK]) {
        let mut tree = Tree::new(self.problem, self.results.len(), self.values.len());
        let Range { start, end } = self.values;
        let rest = if self.streams == 1 { start } else { end - (end - start) % STREAMS };
        // SAFETY: the caller vouches for x.
        unsafe {
            for first in (start..rest).step_by(STREAMS) {
                self.step_across::<S, STREAMS>(simd, first, &mut tree, buffer);
            }
            for first in rest..end {
                self.step_across::<S, 1>(simd, first, &mut tree, buffer);
            }
        }
        tree.take(self.results);
    }

    /// Whether [`fold_streams`] can read the lines.
    fn has_streams(&self) -> bool {
        let x = self.problem.x;
        let is_plain = DType::COMPUTE.contains(&x) && self.problem.reduced.inner().strides[X] == x.size() as isize;
        is_plain && self.streams > 1 && A::OWN_TYPE == Some(DType::F32)
    }

    /// Adds whole units of each run to the tree, whose results are then those of each run in turn.
    #[inline(always)]
    unsafe fn add_streams<S: Simd>(&self, simd: S, runs: [Run; STREAMS], len: usize, tree: &mut Tree<A>) {
        let (kind, identity) = ((self.problem.fold, self.problem.x), tree.identity.to_f32());
        for first in (0..len).step_by(MOST) {
            let addresses = runs.map(|run| run.skip(first).address);
            // SAFETY: the caller vouches for the runs.
            let chains = unsafe { fold_streams(simd, kind, identity, addresses, (len - first).min(MOST)) };
            fold_into(kind.0, &mut tree.levels, [&chains.map(|it| A::from_f64(it.into()))]);
            tree.step();
        }
    }

    /// Adds the values of one output to the tree.
    #[inline(always)]
    unsafe fn add_output<S: Simd>(&self, simd: S, output: usize, tree: &mut Tree<A>, buffer: &mut [A; CHUNK]) {
        let (problem, fold) = (self.problem, self.problem.fold);
        let (base, mut value) = (line(self.x, &problem.kept, output, 0).0.address, self.values.start);
        while value < self.values.end {
            let (run, len) = line(base, &problem.reduced, value, self.values.end - value);
            let each = if self.has_streams() { len / (STREAMS * UNIT) * UNIT } else { 0 };
            // SAFETY: the caller vouches for x.
            unsafe { self.add_streams(simd, std::array::from_fn(|i| run.skip(i * each)), each, tree) };
            for first in (each * STREAMS..len).step_by(CHUNK) {
                // SAFETY: as above.
                let [values] = unsafe { read(simd, problem.x, ([run.skip(first)], (len - first).min(CHUNK)), buffer) };
                let chains = for_each_fold!(fold, |fold| fold_chunk(simd, fold, tree.identity, values));
                fold_into(fold, &mut tree.levels, [&chains]);
                tree.step();
            }
            value += len;
        }
    }

    #[inline(always)]
    unsafe fn run_along<S: Simd>(self, simd: S, buffer: &mut [A; CHUNK]) {
        let (problem, len, mut done) = (self.problem, self.values.len(), 0);
        let most_steps = len / MOST + 3 * (len / problem.reduced.inner().size.max(1) + 2);
        let mut tree = Tree::new(problem, CHAINS, most_steps);
        // Several outputs make longer streams than the parts of one.
        let is_whole = self.has_streams() && problem.reduced.0.len() == 1 && len.is_multiple_of(UNIT);
        while done < self.results.len() {
            let count = if is_whole && self.results.len() - done >= STREAMS { STREAMS } else { 1 };
            let base = |i| line(self.x, &problem.kept, self.first_output + done + i, 0).0.address;
            // SAFETY: the caller vouches for x.
            unsafe {
                if count == STREAMS {
                    let runs = std::array::from_fn(|i| line(base(i), &problem.reduced, self.values.start, 0).0);
                    self.add_streams(simd, runs, len, &mut tree);
                } else {
                    self.add_output(simd, self.first_output + done, &mut tree, buffer);
                }
            }
            let mut chains = [tree.identity; CHAINS];
            tree.take(&mut chains);
            for (result, mut chains) in self.results[done..].iter_mut().zip(chains.chunks_mut(CHAINS / count)) {
                while chains.len() > 1 {
                    let (first, second) = chains.split_at_mut(chains.len() / 2);
                    fold_into(problem.fold, first, [second]);
                    chains = first;
                }
                *result = chains[0];
            }
            done += count;
        }
    }
}

impl<A: Accumulator> Routine for Tile<'_, A> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let buffer = &mut [A::default(); CHUNK];
        // SAFETY: the caller vouches for x.
        unsafe { if self.across { self.run_across(simd, buffer) } else { self.run_along(simd, buffer) } }
    }
}
