//! The linear kernels. Each multiplies a panel of tokens by a block of 32 rows at a time.
#![allow(clippy::needless_range_loop, reason = "indexed loops over register tiles unroll best")]

mod arithmetic;
mod block;
mod blocked;
#[cfg(feature = "broken-kernel")]
mod broken;
mod by_expert;
mod decoders;
mod epilogue;
mod generic;
mod groups;
mod headroom;
mod integer;
mod panels;
mod streaming;
mod strips;
mod tiles;
mod tokens;

use blocked::Blocked;
use by_expert::ByExpert;
use headroom::WithHeadroom;
use integer::Integer;
use streaming::Streaming;

use super::Kernels;
use crate::ops::{Problem, WeightClass};
use crate::plan::{Candidate, Launcher, Precision};
use crate::target::Level;

pub(crate) const LINEAR: Kernels<Problem> = Kernels {
    x86: &[
        &Integer(Level::Avx512),
        &Integer(Level::Avx2),
        &Blocked(Level::Avx512Bf16),
        &Blocked(Level::Avx512),
        &Blocked(Level::Avx2),
        &Blocked(Level::Portable),
        &Streaming(Level::Avx512Bf16),
        &Streaming(Level::Avx512),
        &Streaming(Level::Avx2),
        &Streaming(Level::Portable),
        &generic::Generic,
        #[cfg(feature = "broken-kernel")]
        &broken::Broken,
    ],
    arm: &[
        &Integer(Level::Neon),
        &Blocked(Level::Neon),
        &Blocked(Level::Portable),
        &Streaming(Level::Neon),
        &Streaming(Level::Portable),
        &generic::Generic,
        #[cfg(feature = "broken-kernel")]
        &broken::Broken,
    ],
};

fn candidate(cost: f64, launcher: impl Launcher + Clone + Sync + 'static) -> Vec<Candidate> {
    super::candidate(cost, Precision::default(), ByExpert(WithHeadroom(launcher)))
}

/// The tokens that a kernel's cost is for. A batch-invariant call must get the same kernel at every M.
fn ranked_tokens(problem: &Problem) -> usize {
    let tokens = problem.routed.map_or(problem.m, |it| it.routes.usual_tokens(problem.m).round() as usize);
    if problem.invariant { 1 } else { tokens.max(1) }
}

/// The time of an operation on sixteen lanes. Costs count such operations for sixteen weights.
fn operation_cost(level: Level) -> f64 {
    match level {
        Level::Avx512 | Level::Avx512Bf16 => 1.0,
        Level::Avx2 | Level::Neon => 1.2,
        Level::Portable => 6.0,
    }
}

/// The same in a kernel that decodes the weight between its products. On AVX2 those fall behind the blocked kernel, for
/// want of registers and of VNNI.
fn decoding_operation_cost(level: Level) -> f64 {
    operation_cost(level) * if level == Level::Avx2 { 1.48 } else { 1.0 }
}

/// A vector of a dense row must lie side by side, and a word of codes in one group.
fn require_vectors(weight: WeightClass) -> Result<(), String> {
    match weight {
        WeightClass::Dense { matrix, .. } => matrix.require_contiguous_rows("the weight"),
        WeightClass::Quantized { format, .. } => require_multiple(format.group_size(), 32 / format.word_bits()),
    }
}

fn require_multiple(group: Option<usize>, columns: usize) -> Result<(), String> {
    let odd = group.filter(|size| !size.is_multiple_of(columns));
    odd.map_or(Ok(()), |size| Err(format!("groups of {size} are not a multiple of {columns} columns")))
}
