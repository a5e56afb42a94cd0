//! The legal configurations of the tile kernel, and the sizes that follow from each.

use super::jobs::Jobs;
use super::scaling::{Scaling, scalings};
use super::sizes::{self, CHUNK_TOKENS, SPLITS, lines_of_x, token_counts};
use crate::driver::{Boxes, Grid};
use crate::gpu::args::TileArgs;
use crate::gpu::rings::{Ring, TILE_TOKENS};
use crate::gpu::skinny::Order;
use crate::jit::Source;
use crate::plan::Config;
use crate::target::Gpu;
use crate::weight::{Element, STRIP_ROWS};

const WARPS: [u32; 4] = [4, 8, 12, 16];
const STRIPS: [u32; 2] = [1, 2];
const SHARES: [u32; 2] = [1, 2];
const MOST_DEPTH: u32 = 8;

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub ring: Ring,
    pub scaling: Scaling,
    /// Whether it runs on `wgmma` and a tensor map.
    pub in_groups: bool,
    /// Warps of a block. Each has strips of its own.
    pub warps: u32,
    pub tokens: u32,
    /// Blocks of a cluster. They split K.
    pub split: u32,
    /// The blocks that a multiprocessor has room for.
    pub share: u32,
    /// Slots of a warp's ring of weights.
    pub depth: u32,
    /// The warps of the skinny kernel whose order a block keeps, or 1.
    pub workers: u32,
}

impl Tiling {
    pub(super) fn all(ring: Ring, order: Option<Order>) -> Result<Vec<Self>, String> {
        let (problem, x) = (&ring.problem, ring.problem.x.dtype);
        let has_wide_zeros = ring.format().is_some_and(|it| it.is_asymmetric() && it.element() == Element::Int(8));
        if ring.bytes && (!ring.has_byte_instruction() || has_wide_zeros) {
            return Err(format!("x is {x}, and no matrix instruction takes that with this weight as it is"));
        }
        if order.is_some_and(|order| ring.multiplies_fp8() || order.bytes != ring.bytes) {
            return Err(format!("with x in {x} it cannot keep the order of a batch-invariant call"));
        }
        let in_groups = ring.gpu.has_wgmma() && lines_of_x(&ring, 1).is_some();
        let (scalings, mut all) = (scalings(&ring, order)?, Vec::new());
        for tokens in token_counts(problem.m, if in_groups { 8 } else { 16 }) {
            for (&scaling, strips) in scalings.iter().flat_map(|scaling| STRIPS.map(|strips| (scaling, strips))) {
                let step = order.map_or(sizes::step(&ring, scaling, tokens, in_groups), |order| order.step);
                let (ring, workers) = (Ring { strips, step, ..ring }, order.map_or(1, |order| order.warps));
                for (warps, share) in WARPS.into_iter().flat_map(|warps| SHARES.map(|share| (warps, share))) {
                    let tiling =
                        |split| Self { ring, scaling, in_groups, warps, tokens, split, share, depth: 0, workers };
                    let splits = SPLITS.into_iter().filter(|&split| order.is_none_or(|order| order.split == split));
                    all.extend(
                        splits.map(tiling).filter(|it| it.jobs().are_useful(order.is_some())).filter_map(Self::deepest),
                    );
                }
            }
        }
        Ok(all)
    }

    /// With the most slots that fit, if any do. Slots are no use past the block's steps, but those are left out, so
    /// that layers share kernels.
    fn deepest(self) -> Option<Self> {
        let budget = self.ring.gpu.block_shared_bytes(self.share);
        let registers =
            (self.ring.gpu.registers() / (self.warps * 32 * self.share) / 8 * 8).min(Gpu::MOST_THREAD_REGISTERS);
        let depths = self
            .ring
            .depths(if self.in_groups { 3 } else { 2 }..=MOST_DEPTH)
            .rev()
            .filter(|_| self.registers() <= registers);
        depths.map(|depth| Self { depth, ..self }).find(|tiling| tiling.shared_bytes() <= budget)
    }

    pub(super) fn config(&self) -> Config {
        let Self { warps, tokens, split, share, .. } = *self;
        let sizes = [("tokens", tokens), ("warps", warps), ("strips", self.ring.strips), ("split", split)];
        let more = [("share", share), ("rounds", (self.scaling == Scaling::Rounded).into())];
        Config(sizes.into_iter().chain(more).collect())
    }

    pub(super) fn block_strips(&self) -> u32 {
        self.warps * self.ring.strips
    }

    pub(super) fn jobs(&self) -> Jobs<'_> {
        Jobs {
            ring: &self.ring,
            strips: self.block_strips(),
            tokens: self.tokens,
            split: self.split,
            share: self.share,
        }
    }

    fn stages(&self) -> u32 {
        self.depth + 1
    }

    fn chunk_tokens(&self) -> u32 {
        if self.split > 1 { self.tokens } else { self.tokens.min(CHUNK_TOKENS) }
    }

    /// Where shared memory has the weights, the scales of x, the sums and the gates, and where it ends.
    fn places(&self) -> [u32; 5] {
        let weights = self.stages() * self.tokens * self.ring.token_bytes();
        let scales = weights + self.warps * self.depth * self.ring.slot_bytes();
        let rings_end = scales + sizes::token_scale_bytes(&self.ring, self.warps, self.tokens);
        let sums = if self.jobs().are_one_each() { 0 } else { rings_end };
        let gates =
            rings_end.max(sums + sizes::chunk_bytes(self.chunk_tokens(), self.block_strips() * STRIP_ROWS as u32));
        [weights, scales, sums, gates, gates + self.stages() * 16]
    }

    fn shared_bytes(&self) -> u32 {
        self.places()[4]
    }

    /// A little more than a thread needs in order not to spill: each level of sums, the operands of a step, and what
    /// addresses and decodes them.
    fn registers(&self) -> u32 {
        let (ring, format) = (&self.ring, self.ring.format());
        let levels = 1 + u32::from(self.scaling == Scaling::InSpans) + u32::from(self.workers > 1);
        let slices = ring.step / if ring.bytes { 32 } else { 16 };
        let codes =
            format.map_or(0, |_| ring.step * ring.problem.weight.bits() as u32 / 64 * (1 + u32::from(ring.bytes)));
        let per_strip = levels * self.tokens / 2 + 4 * slices + codes / 2 + 6;
        let rich = format.is_some_and(|it| it.addend_type().is_some() || it.super_group_size().is_some());
        let extras = [
            (rich || ring.spans() > 2 || ring.decoding() > 1.0, 16),
            (ring.spans() > 1 && format.is_some_and(|it| it.is_asymmetric()), 8),
            (ring.problem.x_group.is_some(), 24),
            (rich && !self.in_groups, 24),
            (ring.bytes && format.is_some(), 16),
            (ring.problem.fused || ring.problem.scaled, 8),
            (!self.in_groups, if ring.gpu.capability() >= 100 { 48 } else { 32 }),
            (ring.gpu.is_amd(), 8 * ring.gpu.spread() * ring.strips + self.tokens / 4),
            (!self.in_groups && !ring.x_has_vectors(), self.tokens.div_ceil(self.warps * 4) * 16),
            (!(ring.weight_has_vectors() && (self.in_groups || ring.x_has_vectors())), 48),
        ];
        let finishing = if self.split > 1 { 96 + self.tokens / 4 * ring.strips } else { 64 };
        finishing.max(ring.strips * per_strip + 36)
            + extras.into_iter().filter_map(|(has, count)| has.then_some(count)).sum::<u32>()
    }

    pub(super) fn grid(&self) -> Grid {
        self.jobs().grid(self.shared_bytes())
    }

    /// Without the addresses.
    pub(super) fn args(&self) -> TileArgs {
        let [weights_at, scales_at, sums_at, gates_at, _] = self.places();
        TileArgs { weights_at, scales_at, sums_at, gates_at, ..self.jobs().args() }
    }

    pub(super) fn boxes(&self) -> Option<Boxes> {
        lines_of_x(&self.ring, self.tokens).filter(|_| self.in_groups)
    }

    pub(super) fn source(&self) -> Source {
        let source = Source::new("gemm/multistage.h", "tile", "TileArgs", self.warps).resident_blocks(self.share);
        let source = self.ring.describe(source.helpers(0), [self.depth, 2], self.tokens / TILE_TOKENS);
        (self.scaling.describe(&self.ring, source))
            .flag("kInGroups", self.in_groups)
            .number("kStages", self.stages())
            .number("kChains", self.workers)
            .number("kMostSplit", sizes::most_split(self.split))
            .number("kChunkFragments", self.chunk_tokens() / TILE_TOKENS)
    }
}
