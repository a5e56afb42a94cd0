//! The small operations of a decoder layer, between its linear calls. `generate` runs them, in the Python package.

use super::bindings::Observer;
use crate::api::{Options, Served, during, explain};
use crate::error::Result;
use crate::ops::norm::RmsNorm;
pub use crate::ops::rotary::{MOST_HEAD_SIZE, Rotary};
pub use crate::ops::top_k::{MOST_ROUTED_EXPERTS, TopK};
use crate::plan::Dispatch;
use crate::{Device, Plan, Stream, Target, View, ViewMut};

/// What to do with an operation.
#[derive(Clone, Copy)]
pub enum Action<'a> {
    /// Queue it on this stream, and tell the observer.
    Run(&'a Stream, Option<&'a dyn Observer>),
    /// Give its plan for this target.
    Explain(Target),
}

impl Action<'_> {
    /// # Safety
    /// `call` must have this problem and this many tokens, and its addresses must be valid on `device`.
    unsafe fn take<P: Served>(self, problem: P, call: &P::Call<'_>, tokens: usize, device: Device) -> Outcome {
        match self {
            Self::Explain(target) => explain(&problem, target, None, &Default::default()).map(Some),
            Self::Run(..) if tokens == 0 => Ok(None),
            Self::Run(stream, observer) => {
                let options = Options { stream: Some(stream), observer, ..Options::default() };
                // SAFETY: the caller vouches for the call.
                unsafe { options.dispatch(problem, call, device) }.map(|()| None)
            }
        }
    }
}

/// The plan, if that was asked for.
pub type Outcome = Result<Option<Plan>>;

/// The operands of [`rms_norm`].
pub struct Normalize<'a> {
    /// `[..., K]`.
    pub x: View<'a>,
    /// `[K]`.
    pub gain: View<'a>,
    /// It is added to the mean square.
    pub eps: f32,
    /// `[rows, K]`, contiguous and of the type of x. It is added before the result is rounded.
    pub residual: Option<View<'a>>,
    /// `[rows, K rounded up to a multiple of 8]`, contiguous, aligned to 16 bytes and of the type of x.
    pub out: ViewMut<'a>,
}

/// The norm of [`Linear::rms_norm`](crate::Linear::rms_norm) alone. Without a residual it gives the same bits.
pub fn rms_norm(Normalize { x, gain, eps, residual, out }: Normalize<'_>, action: Action<'_>) -> Outcome {
    during("rms_norm", || {
        let call = RmsNorm { gain, eps }.check_alone(&x, residual.as_ref(), &out.0)?;
        // SAFETY: the check gave the call, and the views vouch for the addresses.
        unsafe { action.take(call.problem(), &call, call.m, x.device) }
    })
}

/// Normalizes and turns queries and keys in f32, rounds them once, and writes keys and values to the cache.
///
/// No two tokens of a call may have the same place in the cache.
pub fn rotary(operands: Rotary<'_>, action: Action<'_>) -> Outcome {
    during("rotary", || {
        let call = operands.check()?;
        // SAFETY: the check gave the call, and the views vouch for the addresses.
        unsafe { action.take(call.problem, &call, call.tokens, operands.table.device) }
    })
}

/// Chooses each token's experts, and their weights.
pub fn top_k(operands: TopK<'_>, action: Action<'_>) -> Outcome {
    during("top_k", || {
        let call = operands.check()?;
        // SAFETY: the check gave the call, and the views vouch for the addresses.
        unsafe { action.take(call.problem, &call, call.tokens, operands.logits.device) }
    })
}
