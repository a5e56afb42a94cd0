//! A router's choice of experts, from its logits.

use super::Operation;
use super::common::{check_apart, check_dense, check_type};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::tensor::{View, ViewMut};

/// A GPU compares every expert with every other.
pub const MOST_ROUTED_EXPERTS: usize = 1024;

/// The operands of [`top_k`](crate::internal::decoder::top_k). All are contiguous.
pub struct TopK<'a> {
    /// `[tokens, experts]`.
    pub logits: View<'a>,
    /// `[tokens, top_k]` in i32, for the experts with the greatest logits, in that order. Of equal ones the first
    /// wins, and NaN beats every number.
    pub ids: ViewMut<'a>,
    /// `[tokens, top_k]` in f32, for their share of the softmax.
    pub weights: ViewMut<'a>,
    /// Whether the softmax is over the chosen experts alone.
    pub renormalizes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TopKProblem {
    pub logit: DType,
    pub experts: usize,
}

/// The addresses and sizes of [`TopK`].
pub(crate) struct TopKCall {
    pub problem: TopKProblem,
    pub tokens: usize,
    pub top_k: usize,
    pub logits: usize,
    pub ids: usize,
    pub weights: usize,
    pub renormalizes: bool,
}

impl TopK<'_> {
    pub(crate) fn check(&self) -> Result<TopKCall> {
        let (logits, ids, weights) = (&self.logits, &self.ids.0, &self.weights.0);
        let (&[tokens, experts], &[_, top_k]) = (&logits.shape[..], &ids.shape[..]) else {
            return Err(error!(InvalidArgument, "logits {:?} and ids {:?} must be matrices", logits.shape, ids.shape));
        };
        ensure!(
            (1..=experts).contains(&top_k) && experts <= MOST_ROUTED_EXPERTS,
            InvalidArgument,
            "it cannot choose {top_k} of {experts} experts; the limit is {MOST_ROUTED_EXPERTS}"
        );
        check_type("logits", logits.dtype, DType::COMPUTE)?;
        check_dense("logits", logits, logits.dtype, &logits.shape, logits.device)?;
        check_dense("ids", ids, DType::I32, &[tokens, top_k], logits.device)?;
        check_dense("weights", weights, DType::F32, &[tokens, top_k], logits.device)?;
        check_apart(&[ids, weights], [logits])?;
        let (problem, renormalizes) = (TopKProblem { logit: logits.dtype, experts }, self.renormalizes);
        let [logits, ids, weights] = [logits, ids, weights].map(|it| it.address);
        Ok(TopKCall { problem, tokens, top_k, logits, ids, weights, renormalizes })
    }
}

impl Operation for TopKProblem {
    type Call<'a> = TopKCall;

    fn is_empty(&self) -> bool {
        false
    }

    fn uses(&self, _: DType) -> bool {
        false
    }

    fn title(&self) -> String {
        format!("top_k {} experts={}", self.logit, self.experts)
    }

    fn extent(call: &TopKCall) -> String {
        format!(" M={}", call.tokens)
    }
}
