//! Estimates the time of a tiling, in microseconds.
//!
//! Streaming has five limits, and the slowest dominates. The constants are fitted to sweeps of the configurations
//! on an H100, for the mean of chained and separated calls; docs/performance.md lists the shapes.

use super::tiling::Tiling;
use crate::gpu::rates;

const BASE_US: f64 = 1.38;
/// Bytes of weights that one multiprocessor takes in, per microsecond.
const PORT_BYTES: f64 = 77_000.0;
/// A multiprocessor's share of the bandwidth of L2, and of the part of L2 that keeps a weight for a second pass.
const L2_BYTES: f64 = 136_000.0;
const L2_CAPACITY: f64 = 190_000.0;
/// From a copy's start to its end.
const LATENCY_US: f64 = 0.357;
/// Warps that it takes to keep a multiprocessor half busy.
const HALF_BUSY_WARPS: f64 = 8.08;
/// Multiprocessors differ in speed, which one wave of blocks cannot even out.
const UNEVEN: f64 = 0.0179;

// A multiprocessor's time for one warp's instructions.
const STEP_US: f64 = 0.00205;
const DECODE_US: f64 = 0.00106;
const PRODUCT_US: f64 = 0.00028;
const TOKEN_LINES_US: f64 = 0.00107;
const WIDEN_US: f64 = 0.000925;
const SCALE_US: f64 = 0.0007;
const SUM_US: f64 = 0.00121;
/// Hopper and its successor only imitate FP8 `mma.sync`, through conversions that take this many times int4's decoding.
const IMITATION: f64 = 0.786;

/// Between one wave of blocks and the next.
const WAVE_US: f64 = 0.3;
/// For each doubling of a cluster.
const CLUSTER_US: f64 = 0.119;
/// The share of the rings' first filling, and of the arithmetic on their last, that overlaps nothing.
const EXPOSED_FILL: f64 = 0.103;
const EXPOSED_DRAIN: f64 = 0.315;

/// The time grows by these powers where a multiprocessor has fewer bytes in flight, and where blocks have few warps.
const ENOUGH_IN_FLIGHT: f64 = 65536.0;
const STARVING: f64 = 0.07;
const SMALL_BLOCKS: f64 = 0.025;
/// Decoding beside four tiles of tokens takes longer than the limits say, and the fit had no call of more tokens.
const FULL_TILES: f64 = 1.15;
const SEVERAL_PASSES: f64 = 1.15;
/// Of the bandwidth that the other families reach.
const MEMORY_SHARE: f64 = 1.03;

/// The instructions of one step of one warp.
fn step_us(tiling: &Tiling) -> f64 {
    let ring = &tiling.ring;
    let [strips, step, tiles] = [ring.strips, ring.step, tiling.token_tiles].map(f64::from);
    let imitates = ring.multiplies_fp8() && (90..120).contains(&ring.gpu.capability());
    let decode = DECODE_US * (ring.decoding() + if imitates { IMITATION * tiles } else { 0.0 });
    let widen = if ring.problem.x.dtype.size() == 1 && !ring.bytes {
        WIDEN_US * ring.widening(ring.problem.x.dtype)
    } else {
        0.0
    };
    let more_spans = f64::from(ring.spans() - 1);
    STEP_US
        + strips * step / 16.0 * (decode + PRODUCT_US * tiles)
        + strips * more_spans * SCALE_US * (1.0 + tiles)
        + (TOKEN_LINES_US + widen) * tiles * step / 64.0
}

pub(super) fn cost(tiling: &Tiling) -> f64 {
    let (ring, gpu) = (&tiling.ring, &tiling.ring.gpu);
    let [warps, depth, split] = [tiling.warps, tiling.depth, tiling.split].map(f64::from);
    let [weight_slot, token_slot] = [ring.slot_bytes(), tiling.token_slot_bytes()].map(f64::from);
    let (multiprocessors, blocks) = (f64::from(gpu.multiprocessors), tiling.blocks());
    let (weight_bytes, step_us) = (rates::weight_bytes(&ring.problem), step_us(tiling));

    // What the busiest multiprocessor does.
    let load = tiling.load();
    let at_once = load.min(tiling.resident_blocks().into());
    let waves = (load / at_once).ceil();
    let block_steps = (f64::from(ring.steps()) / split).ceil();
    let warp_steps = (block_steps / warps).ceil();

    let passes = if weight_bytes > L2_CAPACITY * multiprocessors { tiling.block_counts()[1] } else { 1 };
    let limits = [
        rates::memory_us(gpu, weight_bytes) / MEMORY_SHARE * passes as f64 * (1.0 + UNEVEN / waves),
        blocks * block_steps * (weight_slot + token_slot) / (L2_BYTES * multiprocessors),
        load * block_steps * weight_slot / PORT_BYTES,
        step_us * warp_steps * (load * warps + HALF_BUSY_WARPS * waves),
        waves * (warp_steps / depth).ceil() * LATENCY_US,
    ];
    let first_bytes = (blocks.min(at_once * multiprocessors) * warps * weight_slot).min(weight_bytes);
    let in_flight = at_once * warps * depth.min(warp_steps) * weight_slot;
    let us = BASE_US
        + limits.iter().map(|us| us.powi(3)).sum::<f64>().cbrt()
        + EXPOSED_FILL * rates::memory_us(gpu, first_bytes)
        + EXPOSED_DRAIN * step_us * at_once * warps * depth.min(warp_steps)
        + SUM_US * load * warps * f64::from(tiling.tokens() * ring.strips)
        + WAVE_US * (waves - 1.0) / f64::from(tiling.resident_blocks())
        + CLUSTER_US * split.log2();
    let is_full = tiling.token_tiles > 2 && ring.decoding() > 0.0;
    let crowding =
        if is_full { FULL_TILES } else { 1.0 } * if tiling.block_counts()[1] > 1 { SEVERAL_PASSES } else { 1.0 };
    us * crowding * (ENOUGH_IN_FLIGHT / in_flight).max(1.0).powf(STARVING) * (8.0 / warps).powf(SMALL_BLOCKS)
}
