//! The cost model of the SIMT kernel: the slowest of its instructions, its waits and memory.

use super::{Costs, Model, slowest};
use crate::gpu::gemm::scheduler::Blocks;
use crate::gpu::gemm::simt::Simt;
use crate::ops::WeightClass;

pub(in crate::gpu) fn model(tiling: &Simt) -> impl Model + use<> {
    let (problem, Blocks { busiest, waves, .. }) = (tiling.problem, tiling.schedule().blocks(&tiling.gpu, 2));
    let steps = (problem.k.div_ceil(tiling.step() as usize) * problem.parts()) as f64;
    let [tokens, values] = [tiling.tokens, tiling.tokens * tiling.step()].map(f64::from);
    let weight_bytes = problem.weight_bytes() / f64::from(tiling.gpu.multiprocessors);
    move |Costs { simt: c, .. }: &Costs| {
        let patch = if let WeightClass::Dense { .. } = problem.weight { c.dense_patch } else { c.packed_patch };
        let busy = busiest * steps * (patch + tokens * c.token + values * c.widen);
        c.launch + slowest([busy, waves * steps * c.latency, weight_bytes / c.memory_rate], 1.0)
    }
}
