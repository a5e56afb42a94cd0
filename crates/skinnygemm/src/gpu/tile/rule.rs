//! Estimates the time of a tiling, in microseconds.
//!
//! The main loop has six limits, and the slowest dominates. The constants are fitted to sweeps of every configuration
//! on an H100, for the mean of chained and separated calls; docs/performance.md lists the shapes.

use super::scaling::{Scaling, has_half_scales};
use super::tiling::Tiling;
use crate::gpu::rates;
use crate::weight::STRIP_ROWS;

const BASE_US: f64 = 2.62;
/// Where a block leaves no room for one of the next kernel.
const ALONE_US: f64 = 0.323;
/// Bytes that one multiprocessor takes in, per microsecond.
const FETCH_BYTES: f64 = 95_600.0;
/// For each token of one matrix instruction.
const PRODUCT_US: f64 = 0.000287;
/// `mma.sync` takes this many times as long as `wgmma`.
const WARP_PRODUCTS: f64 = 1.7;

// The instructions of four warps.
const STEP_US: f64 = 0.057;
const SLICE_US: f64 = 0.00176;
const DECODE_US: f64 = 0.00339;
const ROUND_US: f64 = 0.00746;
const SPAN_US: f64 = 0.0532;
/// Counted from the instructions, not fitted.
const SCALE_US: f64 = 0.008;
const SPAN_TOKEN_US: f64 = 0.000859;
/// What a step waits for, beside its instructions.
const LATENCY_US: f64 = 0.125;
/// From asking for a stage of x to its arrival, and the share of a step's products that it is asked for late.
const REFILL_US: f64 = 0.358;
const REFILL_PRODUCTS: f64 = 0.242;
/// Rounding through f32, as a multiple of rounding in 16 bits.
const WIDE_ROUNDING: f64 = 4.0;

/// Between one wave of jobs and the next.
const WAVE_US: f64 = 2.39;
/// For each doubling of a cluster.
const CLUSTER_US: f64 = 0.181;
/// For each sum, in a lone block and in a cluster.
const SUM_US: f64 = 0.0000606;
const CLUSTER_SUM_US: f64 = 0.00016;

/// The instructions of one step of four warps.
fn step_us(tiling: &Tiling, slices: f64) -> f64 {
    let ring = &tiling.ring;
    let decoding = if ring.bytes && ring.format().is_some() { 2.0 } else { ring.decoding() };
    let (rounding, span_tokens) = match tiling.scaling {
        Scaling::Last => (0.0, 0),
        Scaling::InSpans => (0.0, tiling.tokens),
        Scaling::Rounded => (if has_half_scales(ring) { 1.0 } else { WIDE_ROUNDING }, 0),
    };
    // Only the sums of a span have to be waited for.
    let (waits, scales) = if span_tokens > 0 { (ring.spans(), 0) } else { (1, ring.spans() - 1) };
    STEP_US
        + f64::from(ring.strips * scales) * SCALE_US
        + slices * (SLICE_US + DECODE_US * decoding + ROUND_US * rounding)
        + f64::from(ring.strips * waits) * (SPAN_US + SPAN_TOKEN_US * f64::from(span_tokens))
}

pub(super) fn cost(tiling: &Tiling) -> f64 {
    let (ring, gpu) = (&tiling.ring, &tiling.ring.gpu);
    let [tokens, split, groups] = [tiling.tokens, tiling.split, tiling.warps / 4].map(f64::from);
    let rows = f64::from(tiling.block_strips() * STRIP_ROWS as u32);
    let slices = f64::from(ring.strips * ring.step / if ring.bytes { 32 } else { 16 });
    let steps = f64::from(ring.steps().div_ceil(tiling.split));

    // What the busiest multiprocessor does.
    let load = (tiling.jobs().count() as f64 * split / rates::reach(gpu, tiling.split)).ceil();
    let waves = (load / f64::from(tiling.share)).ceil();
    let products = slices * tokens * PRODUCT_US * if tiling.in_groups { 1.0 } else { WARP_PRODUCTS };
    let step_bytes =
        rows * f64::from(ring.step) * ring.problem.weight.bits() as f64 / 8.0 + tokens * f64::from(ring.token_bytes());
    let refill = REFILL_US + REFILL_PRODUCTS * products * groups * load.min(tiling.share.into());
    let ahead = if tiling.in_groups { tiling.depth - 2 } else { tiling.depth.max(2) - 1 };
    let limits = [
        waves * steps * refill / f64::from(ahead),
        load * groups * steps * products,
        load * groups * steps * step_us(tiling, slices),
        waves * steps * (step_us(tiling, slices) + LATENCY_US),
        load * steps * step_bytes / FETCH_BYTES,
        rates::memory_us(gpu, rates::weight_bytes(&ring.problem)),
    ];
    BASE_US
        + if tiling.share == 1 { ALONE_US } else { 0.0 }
        + limits.iter().map(|us| us.powi(4)).sum::<f64>().powf(0.25)
        + WAVE_US * (waves - 1.0)
        + load * rows * tokens * if tiling.split > 1 { CLUSTER_SUM_US } else { SUM_US }
        + CLUSTER_US * split.log2()
}
