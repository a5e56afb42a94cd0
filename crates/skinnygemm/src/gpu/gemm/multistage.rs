//! The legal configurations of the multistage kernel, and the sizes that follow from each.

use super::launcher::{Launch, Tiling};
use super::mainloop::Scaling;
use super::requirements::weight_has_vectors;
use super::shared_layout::{self, LINE_BYTES, Memory, SharedLayout, Slot};
use super::tile::Tile;
use crate::jit::Region;
use crate::target::Gpu;

/// `ldmatrix` loads two fragments of tokens.
const LEAST_TOKENS: u32 = 16;
const MOST_STAGES: u32 = 8;

pub(crate) struct Multistage(pub Tile);

/// A shape with the most stages that fit, if any do. Stages past a block's steps are of no use, but let layers share
/// kernels.
pub(crate) fn fitted(shape: &Tile) -> Option<Multistage> {
    let (tile, gpu) =
        (shape.with_step(false).filter(|it| it.tokens >= LEAST_TOKENS && it.teams == 1)?, shape.mainloop.gpu);
    let most = (gpu.registers() / (tile.warps * 32 * tile.blocks_per_sm) / 8 * 8).min(Gpu::MOST_THREAD_REGISTERS);
    let mut all = (2..=MOST_STAGES).rev().map(|stages| Tile { stages, ..tile });
    let fits = |it: &Tile| memory(it).bytes <= gpu.block_shared_bytes(tile.blocks_per_sm);
    (registers(&tile) <= most).then(|| all.find(fits))?.map(Multistage)
}

/// The ring of x has one stage more than those of the weight. A block with one work tile puts its sums in their place.
fn memory(tile: &Tile) -> Memory {
    let slot = Slot::of_warp(&tile.mainloop);
    let x = Region::new(0, [tile.stages + 1, tile.tokens, tile.mainloop.x_lines()], LINE_BYTES);
    let slots = Region::new(x.end, [tile.warps, tile.stages], slot.bytes()).swapping(0, 1);
    let scales = shared_layout::x_scales(slots.end, &tile.mainloop, tile.warps, tile.tokens);
    let (staging, staged) = tile.staging();
    let staging_at = if tile.schedule().has_one_tile_each() { 0 } else { scales.end };
    let layout = SharedLayout { X: x, Slots: slots, slot, XScales: scales, ..staging };
    Memory { layout, bytes: scales.end.max(staging_at + staged), staging_at, ..Memory::default() }
}

/// A little more than a thread needs in order not to spill: each set of accumulators, the operands of a step, and what
/// addresses and dequantizes them.
fn registers(tile: &Tile) -> u32 {
    let (it, format) = (&tile.mainloop, tile.mainloop.format());
    let sets = 1 + u32::from(it.scaling == Scaling::Spans) + u32::from(it.problem.invariant);
    let codes = format.map_or(0, |_| it.step * it.problem.weight.bits().max(4) as u32 / 64 * (1 + u32::from(it.bytes)));
    let per_strip = sets * tile.tokens / 2 + 4 * it.slices() + codes / 2 + 6;
    let extras = [
        (it.has_rich_groups() || it.spans() > 2 || !(it.dequantizer().is_simple() || it.bytes), 16),
        (it.spans() > 1 && format.is_some_and(|it| it.is_asymmetric()), 8),
        (it.problem.x_group.is_some(), 24),
        (it.has_rich_groups(), 24),
        (it.bytes && format.is_some(), 16),
        (it.problem.fused || it.problem.scaled, 8),
        (it.gpu.capability() >= 100, 16),
        // These imitate the FP8 form of `mma.sync`.
        (it.multiplies_fp8() && (100..120).contains(&it.gpu.capability()), 32),
        (!it.x_has_vectors(), tile.tokens.div_ceil(tile.warps * 4) * 16),
        (!(weight_has_vectors(&it.problem) && it.x_has_vectors()), 48),
    ];
    let epilogue = if tile.split > 1 { 80 } else { 64 };
    epilogue.max(it.strips * per_strip + 36) + 32 + extras.into_iter().map(|(has, n)| u32::from(has) * n).sum::<u32>()
}

impl Tiling for Multistage {
    fn launch(&self) -> Launch {
        self.0.launch_of(["gemm/multistage.h", "multistage", "GemmArgs"], 0, memory(&self.0))
    }
}
