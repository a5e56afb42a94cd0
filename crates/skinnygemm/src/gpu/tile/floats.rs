//! The member of the family that multiplies in f32. It serves what no matrix instruction takes, where there is no BLAS.

use crate::driver::Grid;
use crate::gpu::plain::Plain;
use crate::gpu::rings::Ring;
use crate::gpu::{PATCH_COLUMNS, borrowed, rates, weight_has_vectors, with_epilogue, with_format, with_x_group};
use crate::jit::Source;
use crate::ops::Problem;
use crate::plan::{Candidate, Precision};
use crate::target::Gpu;
use crate::weight::STRIP_ROWS;

const WARPS: u32 = 8;
const THREADS: u32 = WARPS * 32;
const TOKENS: [u32; 4] = [1, 4, 16, 32];
const SPLITS: [u32; 4] = [1, 2, 4, 8];
/// That of a batch-invariant call. It has room for any of the counts of tokens.
const FIXED_SPLIT: u32 = 4;
/// The tokens whose sums pass through shared memory at a time.
const CHUNK_TOKENS: u32 = 8;
/// HIP launches fewer than 2³² threads along an axis, so more jobs than this go in several lines of blocks.
const MOST_BLOCKS_X: usize = 1 << 12;

// A thread's instructions. These and the wait are estimates, fitted to no card.
/// For a token of a step: the products, and four reads of shared memory.
const TOKEN_INSTRUCTIONS: f64 = 36.0;
const PATCH_INSTRUCTIONS: f64 = 150.0;
/// For each value of x that it widens.
const WIDEN_INSTRUCTIONS: f64 = 10.0;
/// What a step waits for memory. Two blocks share a multiprocessor meanwhile.
const LATENCY_US: f64 = 0.8;

struct Tiling<'a> {
    problem: &'a Problem,
    tokens: u32,
    /// The warps that share a strip, and split K.
    split: u32,
}

/// Whether a problem is this kernel's and not that of the matrix instructions.
pub(in crate::gpu) fn multiplies_floats(problem: &Problem, gpu: Gpu) -> bool {
    gpu.is_amd() && Ring::new(problem, gpu).is_err() && !crate::gpu::has_tiny_global_scale(problem)
}

pub(super) fn candidates(problem: &Problem, gpu: Gpu) -> Result<Vec<Candidate>, String> {
    crate::gpu::require_contiguous_weight(problem)?;
    let whole = TOKENS.into_iter().find(|&tokens| tokens as usize >= problem.m).unwrap_or(u32::MAX);
    let counts = TOKENS.into_iter().filter(|&tokens| tokens == whole || (16..whole).contains(&tokens));
    let is_wanted = |&split: &u32| match problem.invariant {
        true => split == FIXED_SPLIT,
        false => split == 1 || split as usize * PATCH_COLUMNS / 2 < problem.k,
    };
    let tilings = counts
        .flat_map(|tokens| SPLITS.into_iter().filter(is_wanted).map(move |split| Tiling { problem, tokens, split }));
    let candidate = |it: Tiling| {
        let method = Plain { source: it.source(), grid: Grid::new(it.block_counts(), it.shared_bytes()) };
        Candidate::new(
            &[("tokens", it.tokens), ("split", it.split), ("f32", 1)],
            it.cost(&gpu),
            Precision::default(),
            method,
        )
    };
    Ok(tilings
        .filter(|it| it.shared_bytes() <= gpu.block_shared_bytes(1) && it.block_counts()[1] <= Grid::MOST_BLOCKS_Y)
        .map(candidate)
        .collect())
}

impl Tiling<'_> {
    fn rows(&self) -> u32 {
        WARPS / self.split * STRIP_ROWS as u32
    }

    fn step(&self) -> u32 {
        self.split * PATCH_COLUMNS as u32
    }

    fn chunk_tokens(&self) -> u32 {
        self.tokens.min(CHUNK_TOKENS)
    }

    fn jobs(&self) -> usize {
        self.problem.outputs().div_ceil(self.rows() as usize) * self.problem.m.div_ceil(self.tokens as usize)
    }

    fn block_counts(&self) -> [usize; 2] {
        let lines = self.jobs().div_ceil(MOST_BLOCKS_X).max(1);
        [self.jobs().div_ceil(lines), lines]
    }

    /// The totals, and then a step of x or the lanes' shares of a chunk.
    fn shared_bytes(&self) -> u32 {
        let totals = self.problem.parts() as u32 * self.tokens * self.rows();
        4 * (totals + (self.tokens * (self.step() + 8)).max(4 * self.split * self.chunk_tokens() * self.rows()))
    }

    fn cost(&self, gpu: &Gpu) -> f64 {
        let steps = (self.problem.k.div_ceil(self.step() as usize) * self.problem.parts()) as f64;
        let load = self.jobs().div_ceil(gpu.multiprocessors as usize) as f64;
        let widened = f64::from((self.tokens * self.step()).div_ceil(THREADS));
        let instructions =
            f64::from(self.tokens) * TOKEN_INSTRUCTIONS + PATCH_INSTRUCTIONS + widened * WIDEN_INSTRUCTIONS;
        let work_us = load * steps * f64::from(THREADS) * instructions / rates::FLOAT_PRODUCTS;
        let waits_us = (load / 2.0).ceil() * steps * LATENCY_US;
        rates::LAUNCH_US + work_us.hypot(waits_us).hypot(rates::memory_us(gpu, rates::weight_bytes(self.problem)))
    }

    fn source(&self) -> Source {
        let (problem, source) = (self.problem, Source::new("gemm/simt.h", "float_tile", "LinearArgs", WARPS));
        with_format(with_x_group(with_epilogue(source, problem), problem.x_group), &problem.weight)
            .dtype("kX", problem.x.dtype)
            .flag("kOwned", borrowed(problem).is_none())
            .flag("kWeightVectors", weight_has_vectors(problem))
            .number("kTokens", self.tokens)
            .number("kSplit", self.split)
            .number("kChunkTokens", self.chunk_tokens())
    }
}
