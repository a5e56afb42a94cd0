//! The configurations of the SIMT kernel, which multiplies in f32.

use super::config::{AmdSimtConstants, SimtConstants};
use super::launcher::{Launch, Tiling};
use super::mainloop::Mainloop;
use super::requirements::{has_tiny_global_scale, require_contiguous_weight, weight_has_vectors};
use super::scheduler::{Raster, Schedule};
use super::shared_layout::{Memory, PATCH_COLUMNS, SharedLayout};
use crate::jit::{Region, Source};
use crate::ops::Problem;
use crate::target::Gpu;
use crate::weight::STRIP_ROWS;

const WARPS: u32 = 8;
const TOKENS: [u32; 4] = [1, 4, 16, 32];
const SPLITS: [u32; 4] = [1, 2, 4, 8];
/// The split of a batch-invariant call. It has room for any of the counts of tokens.
const FIXED_SPLIT: u32 = 4;
/// The tokens whose sums pass through shared memory at a time.
const CHUNK_TOKENS: u32 = 8;
/// The floats behind each token of x, which put the tokens of a wave in different banks.
const X_PADDING: u32 = 8;
/// A multiprocessor gets up to this many blocks, which is enough to even out their times.
const MOST_BLOCKS_PER_SM: u32 = 32;

pub(crate) struct Simt {
    pub problem: Problem,
    pub gpu: Gpu,
    pub tokens: u32,
    /// The warps that share a strip, and split K.
    pub split: u32,
}

impl Simt {
    /// For a stack, and on the GPUs where we use no BLAS, it serves at any M what no matrix instruction takes.
    pub(crate) fn is_the_tile_kernel(problem: &Problem, gpu: Gpu) -> bool {
        (gpu.is_amd() || problem.routed.is_some())
            && Mainloop::new(problem, gpu).is_err()
            && !has_tiny_global_scale(problem)
    }

    /// The configuration that fits any GPU and any problem.
    pub(crate) fn generic(problem: &Problem, gpu: Gpu) -> Self {
        Self { problem: *problem, gpu, tokens: if problem.busy_tokens() == 1 { 1 } else { 4 }, split: WARPS }
    }

    pub(crate) fn all(problem: &Problem, gpu: Gpu) -> Result<Vec<Self>, String> {
        require_contiguous_weight(problem)?;
        let wanted = problem.busy_tokens().min(Self::most_tokens(problem, gpu));
        let whole = TOKENS.into_iter().find(|&tokens| tokens as usize >= wanted).unwrap_or(u32::MAX);
        let counts = TOKENS.into_iter().filter(|&tokens| tokens == whole || (16..whole).contains(&tokens));
        let is_wanted = |it: &Self| match problem.invariant {
            true => it.split == FIXED_SPLIT,
            false => it.split == 1 || it.step() as usize / 2 < problem.k,
        };
        let all = counts.flat_map(|tokens| SPLITS.map(|split| Self { problem: *problem, gpu, tokens, split }));
        Ok(all.filter(|it| is_wanted(it) && it.memory().bytes <= gpu.block_shared_bytes(1)).collect())
    }

    /// On AMD the next step waits in registers, beside the sums. Single elements take one each, and so do the scales of
    /// groups that end within a lane's run of four columns.
    fn most_tokens(problem: &Problem, gpu: Gpu) -> usize {
        let of_weight = problem.weight.format().and_then(|format| format.group_size());
        let has_vectors = problem.x.has_whole_vectors(problem.k) && weight_has_vectors(problem);
        match gpu.is_amd() {
            true if [of_weight, problem.x_group].into_iter().flatten().any(|size| size % 4 != 0) => 4,
            true if !has_vectors || problem.x_group.is_some() => 16,
            _ => usize::MAX,
        }
    }

    pub(crate) fn step(&self) -> u32 {
        self.split * PATCH_COLUMNS as u32
    }

    pub(crate) fn schedule(&self) -> Schedule {
        let strips = WARPS / self.split * self.problem.parts() as u32;
        let most_blocks = Some(MOST_BLOCKS_PER_SM * self.gpu.multiprocessors);
        Schedule { most_blocks, ..Schedule::new(&self.problem, strips, self.tokens, Raster::Rows) }
    }

    /// Behind the totals it has first a step of x, and then the lanes' shares of the sums.
    fn memory(&self) -> Memory {
        let rows = WARPS / self.split * STRIP_ROWS as u32;
        let totals = Region::new(0, [self.problem.parts() as u32, self.tokens, rows], 4);
        let x = Region::new(totals.end, [1, self.tokens, self.step() + X_PADDING], 4);
        let partials = Region::new(totals.end, [4 * self.split, self.tokens.min(CHUNK_TOKENS), rows], 4);
        let layout = SharedLayout { Totals: totals, X: x, Partials: partials, ..Default::default() };
        Memory { layout, bytes: x.end.max(partials.end), ..Memory::default() }
    }
}

impl Tiling for Simt {
    fn launch(&self) -> Launch {
        let (chunk, shrinks) = (self.tokens.min(CHUNK_TOKENS), has_tiny_global_scale(&self.problem));
        let own = SimtConstants { kWarps: WARPS, kStripWarps: self.split, kChunkTokens: chunk, kShrinks: shrinks };
        let mut source = Source::new("gemm/simt.h", "simt", "GemmArgs", WARPS).with(own);
        if self.gpu.is_amd() {
            source = source.with(AmdSimtConstants { kXVectors: self.problem.x.has_whole_vectors(self.problem.k) });
        }
        Launch::new(source, &self.problem, self.schedule(), self.memory())
    }
}
