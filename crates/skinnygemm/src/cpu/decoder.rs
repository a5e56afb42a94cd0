//! The small kernels of a decoder layer: the rotary embedding, and a router's top-k.

use std::ops::Range;

use super::elements::{Run, read_floats, write_floats};
use super::simd::Simd;
use super::work::Routine;
use super::{Kernels, candidate, level_of};
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::rotary::{MOST_HEAD_SIZE, RotaryCall, RotaryProblem};
use crate::ops::top_k::{TopKCall, TopKProblem};
use crate::plan::{Candidate, Kernel, Launcher, Precision, Queue};
use crate::target::{Level, Target};
use crate::threads::Pool;

pub(crate) const ROTARY: Kernels<RotaryProblem> = Kernels { x86: &[&Named("rotary")], arm: &[&Named("rotary")] };
pub(crate) const TOP_K: Kernels<TopKProblem> = Kernels { x86: &[&Named("top_k")], arm: &[&Named("top_k")] };

/// The tokens of a task.
const TASK_TOKENS: usize = 32;

struct Named(&'static str);

#[derive(Clone)]
struct AtLevel(Level);

/// A task's share of a call.
struct Tokens<'a, Call>(&'a Call, Range<usize>);

macro_rules! by_tokens {
    ($($problem:ty: $call:ty),*) => {$(
        impl Kernel<$problem> for Named {
            fn name(&self) -> &'static str {
                self.0
            }

            fn candidates(&self, _: &$problem, target: &Target) -> Result<Vec<Candidate<$problem>>, String> {
                Ok(candidate(1.0, Precision::default(), AtLevel(level_of(target))))
            }
        }

        impl Launcher<$problem> for AtLevel {
            unsafe fn launch(&self, call: &$call, _: &Queue<'_>) -> Result<()> {
                let task = |i: usize| Tokens(call, i * TASK_TOKENS..call.tokens.min((i + 1) * TASK_TOKENS));
                // SAFETY: the caller vouches for the addresses, and tasks have different tokens.
                Pool::get()?.run(call.tokens.div_ceil(TASK_TOKENS), &|i| unsafe { task(i).run_at(self.0) });
                Ok(())
            }
        }
    )*};
}

by_tokens!(RotaryProblem: RotaryCall, TopKProblem: TopKCall);

/// A row of a contiguous matrix.
#[inline(always)]
fn row(address: usize, dtype: DType, columns: usize, row: usize) -> Run {
    Run { address, stride: dtype.size() as isize }.skip(row * columns)
}

impl Routine for Tokens<'_, RotaryCall> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let Self(call, tokens) = self;
        let RotaryProblem { x: dtype, gain, size, angles } = call.problem;
        let mut buffers = [[0.0; MOST_HEAD_SIZE]; 4];
        let [x, cos_sin, query_gain, key_gain] = buffers.each_mut().map(|it| &mut it[..size]);
        // SAFETY: the caller vouches for every operand, and positions and sequences are checked before they index one.
        unsafe {
            if let Some(gain) = gain {
                read_floats(simd, gain, row(call.gains[0], gain, size, 0), query_gain);
                read_floats(simd, gain, row(call.gains[1], gain, size, 0), key_gain);
            }
            for token in tokens {
                let [position, sequence] =
                    [call.positions, call.sequences].map(|it| (it as *const u32).add(token).read_unaligned() as usize);
                let cos_sin = &mut cos_sin[..2 * angles];
                match position < call.table_rows {
                    true => read_floats(simd, DType::F32, row(call.table, DType::F32, 2 * angles, position), cos_sin),
                    false => cos_sin.fill(f32::NAN),
                }
                for head in 0..call.heads() {
                    let own = row(call.qkv, dtype, size, token * call.heads() + head);
                    read_floats(simd, dtype, own, x);
                    if head < call.query_heads {
                        turn(x, gain.map(|_| &*query_gain), call.eps, cos_sin);
                        let out = row(call.queries, dtype, size, token * call.query_heads + head);
                        write_floats(simd, x, dtype, false, out);
                        continue;
                    }
                    let (half, kv_head) =
                        ((head - call.query_heads) / call.kv_heads, (head - call.query_heads) % call.kv_heads);
                    if half == 0 {
                        turn(x, gain.map(|_| &*key_gain), call.eps, cos_sin);
                        write_floats(simd, x, dtype, false, own);
                    }
                    if sequence < call.batch {
                        let slot = (sequence * call.kv_heads + kv_head) * call.capacity + position % call.capacity;
                        write_floats(simd, x, dtype, false, row(call.cache[half], dtype, size, slot));
                    }
                }
            }
        }
    }
}

/// Normalizes a head if there is a gain, and turns its pairs.
#[inline(always)]
fn turn(head: &mut [f32], gain: Option<&[f32]>, eps: f32, cos_sin: &[f32]) {
    if let Some(gain) = gain {
        let factor = 1.0 / (head.iter().map(|it| it * it).sum::<f32>() / head.len() as f32 + eps).sqrt();
        head.iter_mut().zip(gain).for_each(|(value, gain)| *value = *value * factor * gain);
    }
    let (cosines, sines) = cos_sin.split_at(cos_sin.len() / 2);
    let (firsts, seconds) = head.split_at_mut(cosines.len());
    for ((a, b), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

impl Routine for Tokens<'_, TopKCall> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let Self(&TopKCall { problem: TopKProblem { logit, experts }, top_k, .. }, _) = self;
        let (call, mut logits, mut ranked) = (self.0, vec![0.0; experts], Vec::from_iter(0..experts));
        for token in self.1 {
            // SAFETY: the caller vouches for the logits.
            unsafe { read_floats(simd, logit, row(call.logits, logit, experts, token), &mut logits) };
            // `total_cmp` goes by the signs of zero and of NaN, which must not count.
            logits.iter_mut().for_each(|it| *it = if it.is_nan() { it.abs() } else { *it + 0.0 });
            ranked.sort_unstable_by(|&a, &b| logits[b].total_cmp(&logits[a]).then(a.cmp(&b)));
            let power = |expert: &usize| (logits[*expert] - logits[ranked[0]]).exp();
            let total: f32 = ranked[..if call.renormalizes { top_k } else { experts }].iter().rev().map(power).sum();
            for (pair, expert) in (token * top_k..).zip(&ranked[..top_k]) {
                // SAFETY: the caller vouches for the results.
                unsafe {
                    (call.ids as *mut i32).add(pair).write_unaligned(*expert as i32);
                    (call.weights as *mut f32).add(pair).write_unaligned(power(expert) / total);
                }
            }
        }
    }
}
