//! Launches the small kernels of a decoder layer: the rotary embedding, and a router's top-k.

use super::args::{Loaded, RotaryArgs, TopKArgs};
use crate::driver::Grid;
use crate::dtype::DType;
use crate::error::Result;
use crate::jit::{Source, constants};
use crate::ops::rotary::{RotaryCall, RotaryProblem};
use crate::ops::top_k::{TopKCall, TopKProblem};
use crate::plan::{Candidate, Kernel, Launcher, Precision, Queue};
use crate::target::Target;

pub(crate) const ROTARY: &[&dyn Kernel<RotaryProblem>] = &[&Rotary];
pub(crate) const TOP_K: &[&dyn Kernel<TopKProblem>] = &[&TopK];

const WARPS: u32 = 4;

constants! {
    struct RotaryConstants {
        kWarps: u32,
        kX: DType,
        kNormalizes: bool,
        kGain: DType,
        /// The elements of a head.
        kSize: u32,
        kAngles: u32,
    }
}

constants! {
    struct TopKConstants {
        kWarps: u32,
        kLogit: DType,
        kExperts: u32,
    }
}

struct Rotary;

impl Kernel<RotaryProblem> for Rotary {
    fn name(&self) -> &'static str {
        "rotary"
    }

    fn candidates(&self, problem: &RotaryProblem, _: &Target) -> Result<Vec<Candidate<RotaryProblem>>, String> {
        let source = Source::new("decoder/rotary.h", "rotary", "RotaryArgs", WARPS).with(RotaryConstants {
            kWarps: WARPS,
            kX: problem.x,
            kNormalizes: problem.gain.is_some(),
            kGain: problem.gain.unwrap_or(problem.x),
            kSize: problem.size as u32,
            kAngles: problem.angles as u32,
        });
        Ok(vec![Candidate::new(&[], 1.0, Precision::default(), source)])
    }
}

impl Launcher<RotaryProblem> for Loaded {
    unsafe fn launch(&self, call: &RotaryCall, queue: &Queue<'_>) -> Result<()> {
        let &RotaryCall { qkv, queries, cache: [keys, values], table, positions, sequences, eps, .. } = call;
        let [query_gain, key_gain] = call.gains;
        let [query_heads, kv_heads, table_rows, batch, capacity] =
            [call.query_heads, call.kv_heads, call.table_rows, call.batch, call.capacity].map(|it| it as u32);
        #[rustfmt::skip]
        let args = RotaryArgs {
            qkv, queries, keys, values, table, positions, sequences, query_gain, key_gain,
            query_heads, kv_heads, table_rows, batch, capacity, eps,
        };
        let grid = Grid::new([call.tokens, call.heads().div_ceil(WARPS as usize)], 0);
        // SAFETY: the caller vouches for the call.
        unsafe { Loaded::launch(self, grid, &args, queue.stream) }
    }
}

struct TopK;

impl Kernel<TopKProblem> for TopK {
    fn name(&self) -> &'static str {
        "top_k"
    }

    fn candidates(&self, problem: &TopKProblem, _: &Target) -> Result<Vec<Candidate<TopKProblem>>, String> {
        let constants = TopKConstants { kWarps: WARPS, kLogit: problem.logit, kExperts: problem.experts as u32 };
        let source = Source::new("decoder/top_k.h", "top_k", "TopKArgs", WARPS).with(constants);
        Ok(vec![Candidate::new(&[], 1.0, Precision::default(), source)])
    }
}

impl Launcher<TopKProblem> for Loaded {
    unsafe fn launch(&self, call: &TopKCall, queue: &Queue<'_>) -> Result<()> {
        let &TopKCall { problem, tokens, top_k, logits, ids, weights, renormalizes } = call;
        let args = TopKArgs { logits, ids, weights, top_k: top_k as u32, renormalizes: renormalizes.into() };
        // SAFETY: the caller vouches for the call.
        unsafe { Loaded::launch(self, Grid::new([tokens, 1], problem.experts as u32 * 8), &args, queue.stream) }
    }
}
