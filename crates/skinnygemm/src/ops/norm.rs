//! The RMS norm of x, before it is multiplied.

use super::common::{check_place, check_type};
use super::{Matrix, Operation};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::tensor::View;

/// A caller's operands, unchecked.
#[derive(Clone, Debug)]
pub(crate) struct RmsNorm<'a> {
    pub gain: View<'a>,
    pub eps: f32,
}

/// Those, checked.
#[derive(Clone)]
pub(crate) struct Norm {
    /// One row.
    pub gain: Matrix,
    pub eps: f32,
}

impl RmsNorm<'_> {
    /// x must have a dimension.
    pub(crate) fn check(&self, x: &View<'_>) -> Result<Norm> {
        let (Self { gain, eps }, k) = (self, x.shape[x.shape.len() - 1]);
        ensure!(
            x.dtype.size() > 1,
            InvalidType,
            "x is {}, which rms_norm cannot be rounded to; give it unquantized",
            x.dtype
        );
        ensure!(
            gain.shape[..] == [k],
            InvalidArgument,
            "rms_norm has shape {:?}; it must be [{k}], a gain for each column of x",
            gain.shape
        );
        ensure!(eps.is_finite() && *eps >= 0.0, InvalidArgument, "eps is {eps}; it must be finite, and not negative");
        check_type("rms_norm", gain.dtype, DType::COMPUTE)?;
        check_place("rms_norm", gain, x.device)?;
        Ok(Norm { gain: Matrix::new("rms_norm", gain)?, eps: *eps })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NormProblem {
    pub x: DType,
    pub gain: DType,
    pub k: usize,
    /// Whether both are whole, aligned vectors.
    pub has_vectors: bool,
}

/// `out = x · gain / sqrt(mean(x²) + eps)`, in f32 and rounded once. `out` is a staged tensor of the type of x.
pub(crate) struct NormCall {
    pub m: usize,
    pub k: usize,
    pub x: Matrix,
    pub norm: Norm,
    pub out: Matrix,
}

impl NormCall {
    pub(crate) fn problem(&self) -> NormProblem {
        let has_vectors = [&self.x, &self.norm.gain].iter().all(|it| it.class().has_whole_vectors(self.k));
        NormProblem { x: self.x.dtype, gain: self.norm.gain.dtype, k: self.k, has_vectors }
    }
}

impl Operation for NormProblem {
    type Call<'a> = NormCall;

    fn is_empty(&self) -> bool {
        self.k == 0
    }

    fn uses(&self, _: DType) -> bool {
        false
    }

    fn title(&self) -> String {
        format!("rms_norm {} K={}", self.x, self.k)
    }

    fn extent(call: &NormCall) -> String {
        format!(" M={}", call.m)
    }
}
