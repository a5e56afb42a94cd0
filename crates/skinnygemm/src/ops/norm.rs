//! The RMS norm of x, before it is multiplied.

use super::common::{check_apart, check_dense, check_place, check_type};
use super::{Matrix, Operation};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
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

    /// The norm as a call of its own, on a caller's operands.
    pub(crate) fn check_alone(&self, x: &View<'_>, residual: Option<&View<'_>>, out: &View<'_>) -> Result<NormCall> {
        let (&k, leading) = x.shape.split_last().ok_or_else(|| error!(InvalidArgument, "x has no dimensions"))?;
        let (m, norm) = (leading.iter().product(), self.check(x)?);
        check_type("x", x.dtype, DType::COMPUTE)?;
        check_place("x", x, x.device)?;
        check_dense("out", out, x.dtype, &[m, k.next_multiple_of(8)], x.device)?;
        ensure!(out.is_empty() || out.address.is_multiple_of(16), InvalidArgument, "out is not aligned to 16 bytes");
        residual.iter().try_for_each(|it| check_dense("residual", it, x.dtype, &[m, k], x.device))?;
        check_apart(&[out], [x, &self.gain].into_iter().chain(residual))?;
        let residual = residual.map(|it| Matrix::new("residual", it)).transpose()?;
        Ok(NormCall { m, k, x: Matrix::new("x", x)?, norm, residual, out: Matrix::new("out", out)? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NormProblem {
    pub x: DType,
    pub gain: DType,
    pub k: usize,
    pub has_residual: bool,
    /// Whether all three are whole, aligned vectors.
    pub has_vectors: bool,
}

/// `out = x · gain / sqrt(mean(x²) + eps) + residual`, in f32 and rounded once. `out` is a staged tensor of the type
/// of x.
pub(crate) struct NormCall {
    pub m: usize,
    pub k: usize,
    pub x: Matrix,
    pub norm: Norm,
    /// Contiguous, and of the type of x.
    pub residual: Option<Matrix>,
    pub out: Matrix,
}

impl NormCall {
    pub(crate) fn problem(&self) -> NormProblem {
        let has_vectors =
            [&self.x, &self.norm.gain].into_iter().chain(&self.residual).all(|it| it.class().has_whole_vectors(self.k));
        NormProblem {
            x: self.x.dtype,
            gain: self.norm.gain.dtype,
            k: self.k,
            has_residual: self.residual.is_some(),
            has_vectors,
        }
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
