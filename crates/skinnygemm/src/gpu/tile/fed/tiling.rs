//! The legal configurations of the fed kernel, and the sizes that follow from each.

use crate::driver::{Boxes, Grid};
use crate::dtype::DType;
use crate::gpu::args::TileArgs;
use crate::gpu::rings::{LINE_BYTES, Ring, TILE_TOKENS};
use crate::gpu::tile::jobs::Jobs;
use crate::gpu::tile::scaling::{Scaling, scalings};
use crate::gpu::tile::sizes::{self, CHUNK_TOKENS, SPLITS, lines_of, lines_of_x, token_counts};
use crate::jit::Source;
use crate::ops::WeightClass;
use crate::plan::Config;
use crate::target::Gpu;
use crate::weight::STRIP_ROWS;

/// Groups of four warps, and the strips of each warp.
const SHAPES: [[u32; 2]; 6] = [[1, 1], [1, 2], [2, 1], [2, 2], [3, 1], [4, 1]];
const SHARES: [u32; 2] = [1, 2];
const LEAST_TOKENS: u32 = 32;
const LEAST_STAGES: u32 = 3;
const MOST_STAGES: u32 = 12;
/// With fewer, it is better to store the result in halves and have another.
const ENOUGH_STAGES: u32 = 5;
/// Those that are asked for before x.
const EARLY_STAGES: u32 = 2;
/// The registers that the loop of overlapped spans needs fewer of, beside its second set.
const OVERLAP_SAVING: u32 = 8;
/// A tensor map has signed coordinates, of up to two for each column.
const MOST_COLUMNS: usize = 1 << 29;
/// Where a box of lines starts.
const BOX_ALIGNMENT: u32 = 1024;

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub ring: Ring,
    pub scaling: Scaling,
    /// Groups of four warps that multiply.
    pub groups: u32,
    pub tokens: u32,
    /// Blocks of a cluster that split K.
    pub split: u32,
    /// The blocks that a multiprocessor has room for.
    pub share: u32,
    pub stages: u32,
    /// The tokens whose results pass through shared memory at a time.
    chunk_tokens: u32,
}

impl Tiling {
    pub(super) fn all(ring: Ring) -> Vec<Self> {
        let (problem, mut all) = (&ring.problem, Vec::new());
        let has_sizes = problem.m > LEAST_TOKENS as usize / 2 && problem.k <= MOST_COLUMNS;
        let suits = ring.gpu.has_wgmma() && !problem.invariant && has_sizes;
        // Rounding is the quickest, where it is allowed.
        let Some(scaling) = scalings(&ring, None).ok().and_then(|all| all.last().copied()).filter(|_| suits) else {
            return all;
        };
        // With bytes, 160 tokens are slower than both of their neighbours.
        for tokens in token_counts(problem.m, LEAST_TOKENS).filter(|&tokens| !ring.bytes || tokens != 160) {
            let step = sizes::step(&ring, scaling, tokens, true);
            for (split, [groups, strips]) in SPLITS.into_iter().flat_map(|it| SHAPES.map(|shape| (it, shape))) {
                let (ring, stages, chunk_tokens) = (Ring { strips, step, ..ring }, 0, tokens);
                let tiling = |share| Self { ring, scaling, groups, tokens, split, share, stages, chunk_tokens };
                let tilings = SHARES.map(tiling).into_iter().filter(|it| it.has_boxes() && it.jobs().are_useful(false));
                all.extend(tilings.filter(|it| it.registers() <= it.roles().1).filter_map(Self::deepest));
            }
        }
        all
    }

    /// Whether the copy engine can bring all of a step.
    fn has_boxes(&self) -> bool {
        let step = self.ring.step as usize;
        let of_weight = self.ring.format().map_or(self.dense_boxes().is_some(), |format| {
            format.high_bits() == 0
                && format.addend_type().is_none()
                && format.super_group_size().is_none()
                && format.group_size().is_none_or(|size| size.is_multiple_of(step) || step.is_multiple_of(size))
        });
        let is_a_line = self.ring.format().is_some() || self.strip_bytes()[0] == STRIP_ROWS as u32 * LINE_BYTES;
        of_weight && is_a_line && self.x_boxes().is_some()
    }

    /// With the most stages that fit, if any do.
    fn deepest(self) -> Option<Self> {
        let budget = self.ring.gpu.block_shared_bytes(self.share);
        let with_chunks = |chunk_tokens| {
            let mut all = (LEAST_STAGES..=MOST_STAGES).rev().map(|stages| Self { stages, chunk_tokens, ..self });
            all.find(|tiling| tiling.places()[3] <= budget)
        };
        if self.split > 1 {
            return with_chunks(self.tokens);
        } else if self.out_boxes().is_none() {
            return with_chunks(CHUNK_TOKENS);
        }
        let (whole, stages) = (with_chunks(self.tokens), |it: Option<Self>| it.map_or(0, |it| it.stages));
        let halves = self.tokens.is_multiple_of(32).then(|| with_chunks(self.tokens / 2)).flatten();
        if stages(whole) < stages(halves).min(ENOUGH_STAGES) { halves } else { whole }
    }

    /// The warps that help, the registers of a thread that works, and those of a helper if it has fewer.
    fn roles(&self) -> (u32, u32, u32) {
        match (self.groups, self.share) {
            (2, 1) => (4, 240, 24),
            (3, 1) => (4, 160, 32),
            (4, 1) => (4, 112, 24),
            (groups, share) => {
                // Each quarter of a multiprocessor has registers of its own.
                let registers = self.ring.gpu.registers() / 4 / 32 / ((4 * groups + 1) * share).div_ceil(4) / 8 * 8;
                (1, registers.min(Gpu::MOST_THREAD_REGISTERS), 0)
            }
        }
    }

    /// How far the next span gets before one is scaled, as `kernels/pipeline/consumers.h` counts that.
    pub(super) fn lead(&self) -> u32 {
        let (ring, spare) = (&self.ring, self.roles().1.saturating_sub(self.registers()));
        let operands = 4 * ring.span() / if ring.bytes { 32 } else { 16 };
        let may_overlap = ring.strips * ring.spans() == 1 && ring.problem.x_group.is_none();
        match self.scaling {
            Scaling::InSpans if may_overlap && spare + OVERLAP_SAVING >= operands + self.tokens / 2 => 2,
            Scaling::InSpans => (spare >= operands).into(),
            _ => 0,
        }
    }

    /// A little more than a thread needs in order not to spill.
    fn registers(&self) -> u32 {
        let (ring, format) = (&self.ring, self.ring.format());
        let (sums, slices) = (self.tokens / 2, ring.step / if ring.bytes { 32 } else { 16 });
        let codes = format.map_or(0, |_| ring.step * ring.problem.weight.bits() as u32 / 64);
        let working = match self.scaling {
            Scaling::InSpans => (ring.strips + 1) * sums + 4 * slices + if ring.bytes { 0 } else { codes / 2 },
            _ => ring.strips * (sums + 4 * slices + codes / 2),
        };
        let finishing = match self.out_boxes() {
            Some(_) => 0,
            None if self.split > 1 => 72 + ring.strips * (sums / 2 + 24),
            None => 40 + ring.strips * sums,
        };
        let extras = [
            (ring.spans() > 2, 8),
            (format.is_some_and(|it| it.is_asymmetric()), 8),
            (ring.problem.x_group.is_some(), 16),
            (ring.problem.fused, if ring.problem.scaled { 24 } else { 8 }),
        ];
        working.max(finishing) + 24 + extras.into_iter().filter_map(|(has, count)| has.then_some(count)).sum::<u32>()
    }

    pub(super) fn config(&self) -> Config {
        let Self { groups, tokens, split, share, ring: Ring { strips, .. }, .. } = *self;
        let sizes = [("fed", 1), ("tokens", tokens), ("groups", groups), ("strips", strips), ("split", split)];
        Config(sizes.into_iter().chain([("share", share)]).collect())
    }

    pub(super) fn block_strips(&self) -> u32 {
        self.groups * 4 * self.ring.strips
    }

    pub(super) fn part_strips(&self) -> u32 {
        self.block_strips() / self.ring.problem.parts() as u32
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

    /// What a strip has in a step: its weights, its scales and its zero points. A row that is one group keeps those out.
    pub(super) fn strip_bytes(&self) -> [u32; 3] {
        let (ring, format) = (&self.ring, self.ring.format());
        let groups = format.and_then(|it| it.group_size()).map_or(0, |size| (ring.step as usize).div_ceil(size));
        let scale = format.and_then(|it| it.scale_type()).map_or(0, DType::size);
        let zero = usize::from(format.is_some_and(|it| it.is_asymmetric()));
        [ring.step as usize * ring.problem.weight.bits() / 8, groups * scale, groups * zero]
            .map(|bytes| (bytes * STRIP_ROWS) as u32)
    }

    fn slot_bytes(&self) -> u32 {
        let boxes = self.strip_bytes().map(|bytes| (bytes * self.part_strips()).next_multiple_of(LINE_BYTES));
        boxes.iter().sum::<u32>() * self.ring.problem.parts() as u32
    }

    /// Where shared memory has the scales of x, the gates and the results, and where it ends. It starts with the rings.
    fn places(&self) -> [u32; 4] {
        let scales = self.stages * (self.tokens * self.ring.token_bytes() + self.slot_bytes());
        let sum_bytes = match self.out_boxes() {
            Some(_) => self.groups * (self.ring.strips * self.chunk_tokens * LINE_BYTES + self.tokens * 4),
            None => sizes::chunk_bytes(self.chunk_tokens, self.block_strips() * STRIP_ROWS as u32),
        };
        let gates = sum_bytes.max(scales + sizes::token_scale_bytes(&self.ring, 4 * self.groups, self.tokens));
        let end = gates + self.stages * 16;
        let sums = if self.jobs().are_one_each() { 0 } else { end.next_multiple_of(BOX_ALIGNMENT) };
        [scales, gates, sums, end.max(sums + sum_bytes)]
    }

    pub(super) fn x_boxes(&self) -> Option<Boxes> {
        lines_of_x(&self.ring, self.tokens)
    }

    pub(super) fn dense_boxes(&self) -> Option<Boxes> {
        let problem = &self.ring.problem;
        let WeightClass::Dense { matrix, .. } = &problem.weight else { return None };
        lines_of(matrix, [problem.n, problem.k], self.part_strips() * STRIP_ROWS as u32)
    }

    /// Those of the result, if the copy engine is to store it.
    pub(super) fn out_boxes(&self) -> Option<Boxes> {
        let problem = &self.ring.problem;
        let is_plain = self.split == 1
            && !problem.fused
            && problem.bias.is_none_or(|bias| bias.row_stride == Some(0))
            && problem.out.dtype.size() == 2
            && problem.n.is_multiple_of(8);
        lines_of(&problem.out, [problem.m, problem.n], self.chunk_tokens).filter(|_| is_plain)
    }

    pub(super) fn grid(&self) -> Grid {
        self.jobs().grid(self.places()[3])
    }

    /// Without the addresses.
    pub(super) fn args(&self) -> TileArgs {
        let [scales_at, _, sums_at, _] = self.places();
        TileArgs { scales_at, sums_at, ..self.jobs().args() }
    }

    pub(super) fn source(&self) -> Source {
        let ((helpers, of_worker, of_helper), [codes, scales, zeros]) = (self.roles(), self.strip_bytes());
        let source = Source::new("gemm/warp_specialized.h", "fed", "FedArgs", 4 * self.groups).helpers(helpers);
        let source = self.ring.describe_steps(source, EARLY_STAGES, self.tokens / TILE_TOKENS);
        (self.scaling.describe(&self.ring, source).resident_blocks(self.share))
            .number("kConsumerRegisters", of_worker)
            .number("kProducerRegisters", of_helper)
            .number("kStripBytes", codes)
            .number("kScaleBytes", scales)
            .number("kZeroBytes", zeros)
            .number("kWeightSlotBytes", self.slot_bytes())
            .number("kStages", self.stages)
            .number("kGatesAt", self.places()[1])
            .number("kLead", self.lead())
            .number("kChains", 1)
            .number("kMostSplit", sizes::most_split(self.split))
            .number("kChunkFragments", self.chunk_tokens / TILE_TOKENS)
            .flag("kTmaStores", self.out_boxes().is_some())
    }
}
