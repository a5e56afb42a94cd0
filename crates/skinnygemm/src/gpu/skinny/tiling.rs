//! The legal configurations of the skinny kernel, and the sizes that follow from each.

use std::ops::RangeInclusive;

use super::Order;
use crate::driver::Grid;
use crate::dtype::DType;
use crate::gpu::rates;
use crate::gpu::rings::{LINE_BYTES, Ring, TILE_TOKENS};
use crate::jit::Source;
use crate::ops::{MatrixClass, Problem};
use crate::plan::Config;
use crate::target::Gpu;
use crate::weight::{Element, STRIP_ROWS};

const MOST_TOKEN_TILES: usize = 4;
const STRIPS: [u32; 6] = [1, 2, 3, 4, 6, 8];
/// With weights of 8 bits or more, x is by then a small part of the traffic.
const MOST_WIDE_STRIPS: u32 = 4;
const WARPS: [u32; 3] = [4, 8, 16];
const DEPTHS: RangeInclusive<u32> = 2..=4;
const SPLITS: [u32; 4] = [1, 2, 4, 8];
const STEPS: [u32; 2] = [64, 128];

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// Every warp of a cluster takes the same strips.
    pub ring: Ring,
    /// Warps of a block. They split K.
    pub warps: u32,
    /// Slots of a warp's rings.
    pub depth: u32,
    /// Blocks of a cluster. They split K further.
    pub split: u32,
    /// Tiles of eight tokens that a block takes.
    pub token_tiles: u32,
    /// The last resort, where no tiling has registers enough.
    may_spill: bool,
}

impl Tiling {
    /// The useful ones, or those that keep `order`. They have the most tiles of tokens that M asks for and that fit.
    pub(super) fn all(ring: Ring, order: Option<Order>) -> Vec<Self> {
        let mut orders = Vec::from_iter(order);
        for (warps, split) in WARPS.into_iter().flat_map(|warps| SPLITS.map(|split| (warps, split))) {
            let all = STEPS.into_iter().flat_map(|step| [true, false].map(|bytes| Order { step, warps, split, bytes }));
            orders.extend(all.filter(|_| order.is_none()));
        }
        let most_tiles = ring.problem.m.div_ceil(TILE_TOKENS as usize).next_power_of_two().min(MOST_TOKEN_TILES);
        let with_tiles = |(token_tiles, may_spill)| {
            let mut all = Vec::new();
            for (strips, depth) in
                STRIPS.into_iter().flat_map(|strips| ring.depths(DEPTHS).map(move |depth| (strips, depth)))
            {
                let tilings = orders.iter().map(|&Order { step, warps, split, bytes }| Self {
                    ring: Ring { strips, step, bytes, ..ring },
                    warps,
                    depth,
                    split,
                    token_tiles,
                    may_spill,
                });
                all.extend(tilings.filter(|it| it.fits() && it.is_busy() && (order.is_some() || it.has_good_order())));
            }
            all
        };
        let attempts = (0..=most_tiles.ilog2()).rev().map(|bits| (1 << bits, false)).chain([(1, true)]);
        attempts.map(with_tiles).find(|all| !all.is_empty()).unwrap_or_default()
    }

    /// Whether `order` leaves room for a gate, and for the registers of a gather.
    pub(super) fn always_fits(ring: Ring, Order { step, warps, split, bytes }: Order, may_spill: bool) -> bool {
        let x = MatrixClass { row_alignment: 1, ..ring.problem.x };
        let problem = Problem { m: TILE_TOKENS as usize, x, gated: true, ..ring.problem };
        let depth = *ring.depths(DEPTHS).start();
        Self { ring: Ring { problem, strips: 2, step, bytes, ..ring }, warps, depth, split, token_tiles: 1, may_spill }
            .fits()
    }

    pub(super) fn order(&self) -> Order {
        Order { step: self.ring.step, warps: self.warps, split: self.split, bytes: self.ring.bytes }
    }

    fn fits(&self) -> bool {
        let Ring { problem, gpu, strips, .. } = &self.ring;
        self.ring.is_legal()
            && strips.is_multiple_of(problem.parts() as u32)
            && (self.split == 1 || gpu.has_clusters())
            && self.shared_bytes() <= gpu.block_shared_bytes(1)
            && match self.may_spill {
                true => self.warps == WARPS[0] && *strips == problem.parts() as u32,
                false => self.registers() <= Gpu::MOST_THREAD_REGISTERS && self.blocks_by_registers() > 0,
            }
    }

    /// Leaves out rows and slots that stay idle.
    fn is_busy(&self) -> bool {
        let ring = &self.ring;
        ring.strips as usize <= ring.all_strips().max(ring.problem.parts())
            && (self.depth <= *DEPTHS.start() || self.depth <= ring.steps().div_ceil(self.warps * self.split))
            && (ring.strips <= MOST_WIDE_STRIPS || ring.problem.weight.bits() == 4)
    }

    /// Leaves out what another order does better on any card: warps that stay idle, a split of K where the rows alone
    /// give several blocks to each multiprocessor, and steps of the wrong size.
    fn has_good_order(&self) -> bool {
        let (ring, workers) = (&self.ring, self.warps * self.split);
        let step_suits = match ring.problem.weight.bits() {
            _ if ring.has_rows_of_bytes() => {
                ring.bytes || ring.problem.x.dtype != DType::I8 || !ring.has_byte_instruction()
            }
            ..8 => ring.step == 128 || self.token_tiles > 1,
            8 => true,
            _ => ring.step == 64,
        };
        (workers == WARPS[0] || workers <= ring.steps())
            && (self.split == 1 || self.blocks() <= 3.0 * f64::from(ring.gpu.multiprocessors))
            && step_suits
    }

    pub(super) fn config(&self) -> Config {
        let Self { ring: Ring { strips, step, bytes, .. }, warps, depth, split, .. } = *self;
        let sizes = [("strips", strips), ("warps", warps), ("depth", depth), ("split", split), ("step", step)];
        Config(sizes.into_iter().chain(self.ring.has_byte_instruction().then_some(("bytes", bytes.into()))).collect())
    }

    /// The tokens of a full block.
    pub(super) fn tokens(&self) -> u32 {
        (self.ring.problem.m as u32).clamp(1, self.token_tiles * TILE_TOKENS)
    }

    fn rows(&self) -> u32 {
        self.ring.strips * STRIP_ROWS as u32
    }

    /// One token's sums in shared memory, padded so that tokens fall in different banks.
    fn sum_pitch(&self) -> u32 {
        self.rows() * 4 + 16
    }

    pub(super) fn token_slot_bytes(&self) -> u32 {
        self.tokens() * self.ring.token_bytes()
    }

    /// A warp's rings, whose memory its sums take over at the end.
    pub(super) fn warp_bytes(&self) -> u32 {
        let rings = self.depth * (self.ring.slot_bytes() + self.token_slot_bytes());
        rings.max(self.tokens() * self.sum_pitch()).next_multiple_of(LINE_BYTES)
    }

    fn shared_bytes(&self) -> u32 {
        let run_bytes = 16 * self.ring.problem.parts() as u32;
        let mailbox_and_inbox = 16 + (self.tokens() * self.rows() * 4).next_multiple_of(self.split * run_bytes);
        self.warps * self.warp_bytes() + if self.split > 1 { mailbox_and_inbox } else { 0 }
    }

    /// A little more than a thread needs in order not to spill: sums and addresses for each strip, a step of x, and
    /// room for what the format, a gather or Blackwell's compiler adds.
    fn registers(&self) -> u32 {
        let (ring, tiles, x_groups) = (&self.ring, self.token_tiles, self.ring.problem.x_group.is_some());
        let (per_strip, extra, offsets) = match ring.format() {
            None if !ring.has_rows_of_bytes() && !x_groups => (4 * tiles + 6, 16, false),
            // Bytes that are widened have addresses of their own in each slot.
            None => (8 * tiles + 14, 40 + if ring.bytes { 0 } else { 10 * self.depth }, false),
            Some(format) => {
                let plain = format.element() == Element::Int(4) && format.has_only_scales() && ring.spans() == 1;
                let of_spans = (4 + 2 * tiles) * ring.spans().ilog2() + format.super_group_size().map_or(0, |_| 16);
                let extra = if plain { 0 } else { 16 + of_spans } + if ring.has_rows_of_bytes() { 24 } else { 0 };
                let of_high_bits = 4 * format.high_bits() as u32;
                (8 * tiles + of_high_bits + if plain { 6 } else { 14 }, extra, format.addend_type().is_some())
            }
        };
        // The scales of x, and its sums, stay in registers for a whole step.
        let per_span = 2 * tiles * (u32::from(x_groups) + u32::from(offsets || ring.bytes));
        let extra = extra + per_span * ring.spans() + if x_groups { 4 * tiles + 16 } else { 0 };
        let gathers = if ring.x_has_vectors() && ring.weight_has_vectors() { 0 } else { 48 };
        let blackwell = if ring.gpu.capability() >= 100 { 16 } else { 0 };
        // On AMD, x and a strip are spread out over more registers, and each element that is gathered has a mask.
        let spread = (ring.gpu.spread() - 1) * (tiles + 1) * ring.step / if ring.bytes { 16 } else { 8 };
        let masked_strips = ring.strips.saturating_sub(if ring.has_rows_of_bytes() { 1 } else { 2 });
        let masks = if ring.weight_has_vectors() { 0 } else { 80 * masked_strips };
        let amd = if ring.gpu.is_amd() { spread + masks + 8 * tiles } else { 0 };
        (ring.strips * per_strip + tiles * (ring.step / 8 + 8) + 12 + extra + gathers + blackwell + amd)
            .max(64)
            .next_multiple_of(8)
    }

    fn blocks_by_registers(&self) -> u32 {
        self.ring.gpu.registers() / (self.warps * 32) / self.registers().min(Gpu::MOST_THREAD_REGISTERS)
    }

    /// The blocks that one multiprocessor holds at once.
    pub(super) fn resident_blocks(&self) -> u32 {
        self.blocks_that_fit(self.shared_bytes())
    }

    fn blocks_that_fit(&self, shared_bytes: u32) -> u32 {
        (self.ring.gpu.shared_bytes / (shared_bytes + self.ring.gpu.reserved_shared_bytes()))
            .min(self.blocks_by_registers())
    }

    pub(super) fn grid(&self) -> Grid {
        let (load, room) = (self.load() as u32, self.resident_blocks());
        let wanted = if room >= load.saturating_mul(2) { 2 * load } else { load };
        let bytes =
            if wanted < room { self.ring.crowding_out(self.shared_bytes(), wanted) } else { self.shared_bytes() };
        Grid { cluster: self.split, ..Grid::new(self.block_counts(), bytes) }
    }

    pub(super) fn block_counts(&self) -> [usize; 2] {
        let row_tiles = self.ring.all_strips().div_ceil(self.ring.strips as usize);
        [row_tiles * self.split as usize, self.ring.problem.m.div_ceil(self.tokens() as usize)]
    }

    pub(super) fn blocks(&self) -> f64 {
        self.block_counts().into_iter().map(|count| count as f64).product()
    }

    /// The blocks of the busiest multiprocessor.
    pub(super) fn load(&self) -> f64 {
        (self.blocks() / rates::reach(&self.ring.gpu, self.split)).ceil().max(1.0)
    }

    pub(super) fn source(&self) -> Source {
        // The rings of x are left out, so that the kernel does not depend on M.
        let most_blocks = self.blocks_that_fit(self.warps * self.depth * self.ring.slot_bytes());
        let source = Source::new("gemm/skinny.h", "skinny", "SkinnyArgs", self.warps).resident_blocks(most_blocks);
        let source = self.ring.describe(source, [self.depth, 1], self.token_tiles);
        source.number("kSplit", self.split).number("kSumPitch", self.sum_pitch())
    }
}
