//! Rough rates for the cost rules, per multiprocessor and microsecond, from an H100. They only have to rank candidates.
//! AMD's targets use the same.

use crate::ops::Problem;
use crate::target::Gpu;

/// From the end of one kernel to the end of an empty one behind it.
pub(super) const LAUNCH_US: f64 = 2.0;
/// A multiprocessor's share of the bandwidth of device memory.
pub(super) const MEMORY_BYTES: f64 = 22_300.0;
/// Multiply-adds of 16-bit operands, as BLAS reaches them on tensor cores.
pub(super) const TENSOR_PRODUCTS: f64 = 3_000_000.0;
/// Those of FP8 operands.
pub(super) const FP8_PRODUCTS: f64 = 5_200_000.0;
/// Multiply-adds of f32 operands.
pub(super) const FLOAT_PRODUCTS: f64 = 180_000.0;

/// The multiprocessors that clusters of this size can cover. A cluster must lie in one of the card's sections, and
/// those of an H100 leave these many of its 132.
pub(super) fn reach(gpu: &Gpu, cluster: u32) -> f64 {
    let covered = [132, 132, 117, 120, 110, 102, 105, 120][cluster as usize - 1];
    f64::from(gpu.multiprocessors * covered) / 132.0
}

/// The time to move `bytes` through device memory.
pub(super) fn memory_us(gpu: &Gpu, bytes: f64) -> f64 {
    bytes / (MEMORY_BYTES * f64::from(gpu.multiprocessors))
}

/// The time for this many multiply-adds at `rate`.
pub(super) fn products_us(gpu: &Gpu, products: f64, rate: f64) -> f64 {
    products / (rate * f64::from(gpu.multiprocessors))
}

pub(super) fn weight_bytes(problem: &Problem) -> f64 {
    problem.n as f64 * problem.k as f64 * problem.weight.bits() as f64 / 8.0
}
