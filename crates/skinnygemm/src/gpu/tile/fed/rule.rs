//! Estimates the time of a fed tiling, in microseconds.
//!
//! The main loop has five limits, and the slowest dominates. The constants are fitted to sweeps on an H100 and an H200,
//! for the mean of chained and separated calls; docs/performance.md lists the shapes.

use super::tiling::Tiling;
use crate::gpu::rates;
use crate::gpu::tile::scaling::Scaling;
use crate::weight::STRIP_ROWS;

const BASE_US: f64 = 2.63;
/// Where a block leaves no room for one of the next kernel.
const ALONE_US: f64 = 0.169;
/// For each token of one matrix instruction.
const PRODUCT_US: f64 = 0.000161;

// The other instructions of a group: for a step, for a slice, and for each token of a span's sums.
const STEP_US: f64 = 0.0233;
const SLICE_US: f64 = 0.00591;
const INTEGER_US: f64 = 0.00186;
const FP8_US: f64 = 0.00667;
const FP4_US: f64 = 0.0093;
const ROUND_US: f64 = 0.00198;
const SPAN_TOKEN_US: f64 = 0.00025;

// The share of the shorter of two times that the longer does not hide: of the products and the other instructions, in a
// multiprocessor and in one group, and then of those two.
const EXPOSED: f64 = 0.905;
const EXPOSED_IN_GROUP: f64 = 0.306;
const EXPOSED_WAIT: f64 = 0.487;
/// What a step waits for, and what a unit does that is not read ahead.
const LATENCY_US: f64 = 0.0519;
const UNIT_US: f64 = 0.0197;
/// The share of the idle multiprocessors' time that the others gain, as they share power and L2.
const IDLE_GAIN: f64 = 0.148;

/// A multiprocessor's share of the bandwidth of L2, and the share of that of memory that the kernel reaches.
const L2_BYTES: f64 = 124_000.0;
const MEMORY_SHARE: f64 = 0.939;
/// From giving a stage back to having it full again.
const REFILL_US: f64 = 0.988;
/// For each line of zeros that stands for a token past M.
const ZEROS_US: f64 = 0.00326;

/// Between one wave of jobs and the next.
const WAVE_US: f64 = 0.466;
const CLUSTER_US: f64 = 0.836;
// For each sum: through the copy engine, through the finisher, and in a cluster. Then what an activation adds.
const BOX_SUM_US: f64 = 0.000058;
const SUM_US: f64 = 0.000105;
const CLUSTER_SUM_US: f64 = 0.000165;
const FUSED_SUM_US: f64 = 0.000194;
/// With a weight of 16 bits BLAS is as fast, within the error of these rules. This leaves a close call to it.
const DENSE_MARGIN: f64 = 1.05;

fn overlapped(a: f64, b: f64, exposed: f64) -> f64 {
    a.max(b) + exposed * a.min(b)
}

/// What one step of one group takes of its multiprocessor, and what it takes from its start to its end.
fn step_us(tiling: &Tiling) -> (f64, f64) {
    let (ring, tokens) = (&tiling.ring, f64::from(tiling.tokens));
    let slices = f64::from(ring.strips * ring.step / if ring.bytes { 32 } else { 16 });
    let decoding = match (ring.problem.weight.bits(), ring.format().is_none_or(|it| it.float_code().is_some())) {
        (16, _) => 0.0,
        (8, _) if ring.bytes => 0.0,
        (8, true) => FP8_US,
        (_, true) => FP4_US,
        _ => INTEGER_US,
    };
    let rounding = if tiling.scaling == Scaling::Rounded { ROUND_US } else { 0.0 };
    let units = if tiling.scaling == Scaling::InSpans { f64::from(ring.strips * ring.spans()) } else { 0.0 };
    let products = slices * tokens * PRODUCT_US;
    let others = STEP_US + slices * (SLICE_US + decoding + rounding) + units * tokens * SPAN_TOKEN_US;
    let alone = match tiling.lead() {
        0 if units > 0.0 => products + others + units * UNIT_US,
        1 => products + others,
        _ => overlapped(products, others, EXPOSED_IN_GROUP),
    };
    (overlapped(products, others, EXPOSED), LATENCY_US + alone)
}

pub(super) fn cost(tiling: &Tiling) -> f64 {
    let (ring, gpu, problem) = (&tiling.ring, &tiling.ring.gpu, &tiling.ring.problem);
    let [tokens, split, groups, token_bytes] =
        [tiling.tokens, tiling.split, tiling.groups, ring.token_bytes()].map(f64::from);
    let rows = f64::from(tiling.block_strips() * STRIP_ROWS as u32);
    let (steps, (busy_us, alone_us)) = (f64::from(ring.steps().div_ceil(tiling.split)), step_us(tiling));

    // The blocks of an average multiprocessor, and of the busiest.
    let blocks = tiling.jobs().count() as f64 * split;
    let (mean, load) = (blocks / f64::from(gpu.multiprocessors), (blocks / rates::reach(gpu, tiling.split)).ceil());
    let waves = (load / f64::from(tiling.share)).ceil();
    let step_bytes = rows * f64::from(ring.step) * problem.weight.bits() as f64 / 8.0 + tokens * token_bytes;
    let missing_tokens = (problem.m.next_multiple_of(tiling.tokens as usize) - problem.m) as f64;
    let limits = [
        steps * overlapped((load - IDLE_GAIN * (load - mean)) * groups * busy_us, waves * alone_us, EXPOSED_WAIT),
        steps * mean * step_bytes / L2_BYTES,
        steps * waves * REFILL_US / f64::from(tiling.stages),
        steps * missing_tokens * token_bytes / 128.0 * ZEROS_US,
        rates::memory_us(gpu, rates::weight_bytes(problem)) / MEMORY_SHARE,
    ];
    let (cluster_us, sum_us) = match tiling.out_boxes() {
        Some(_) => (0.0, BOX_SUM_US),
        None if tiling.split > 1 => (CLUSTER_US, CLUSTER_SUM_US),
        None => (0.0, SUM_US),
    };
    let us = BASE_US
        + if tiling.share == 1 { ALONE_US } else { 0.0 }
        + limits.iter().map(|us| us.powi(4)).sum::<f64>().powf(0.25)
        + WAVE_US * (waves - 1.0)
        + load * rows * tokens * (sum_us + if problem.fused { FUSED_SUM_US / split } else { 0.0 })
        + cluster_us;
    us * if problem.weight.bits() == 16 { DENSE_MARGIN } else { 1.0 }
}
