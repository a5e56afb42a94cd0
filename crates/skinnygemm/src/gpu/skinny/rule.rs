//! Estimates the time of a tiling.

use super::tiling::Tiling;
use crate::gpu::rates;
use crate::target::Nvidia;

pub(super) fn cost(tiling: &Tiling, gpu: &Nvidia) -> f64 {
    let grid = tiling.grid();
    rates::LAUNCH_US
        + rates::memory_us(gpu, rates::weight_bytes(&tiling.problem)) * f64::from(grid.blocks[1])
        + 0.001 * f64::from(tiling.warps)
}
