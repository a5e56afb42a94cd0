//! Checked operands, with their addresses: what a launcher is given.

use super::activation::Activation;
use super::matrix::{Matrix, MatrixClass};
use super::problem::{Problem, WeightClass};
use super::prologue::Prologue;
use super::routed::RoutedCall;
use super::scales::{Factor, Scales};
use crate::dtype::DType;
use crate::ops::norm::Norm;
use crate::tensor::Device;
use crate::weight::Weight;

#[derive(Clone)]
pub(crate) enum CallWeight<'a> {
    Dense { matrix: Matrix, owned: bool },
    Quantized(&'a Weight),
}

/// What a kernel needs beside the caller's x to do the prologue itself.
pub(crate) struct FusedCall {
    /// The columns of that x.
    pub k: usize,
    pub norm: Option<Norm>,
}

/// The operands are on one device, their shapes agree, and `out` overlaps nothing but a residual that it is.
pub(crate) struct Call<'a> {
    pub device: Device,
    /// The rows of x.
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub x: Matrix,
    pub weight: CallWeight<'a>,
    pub bias: Option<Matrix>,
    pub scales: Scales,
    pub activation: Option<Activation>,
    pub residual: Option<Matrix>,
    pub invariant: bool,
    /// With any step, `k`, `x` and the scales of x are what the steps leave, and get their addresses when those are
    /// queued.
    pub prologue: Prologue,
    /// For a kernel that fuses the prologue. `x` is then the caller's own again.
    pub fused: Option<Box<FusedCall>>,
    pub out: Matrix,
    /// For a stack. The weight and the bias are then those of its first expert.
    pub routed: Option<Box<RoutedCall>>,
    /// On the CPU: the codes that will probably be read after this weight's, which a kernel may prefetch.
    pub next_codes: Option<usize>,
}

impl Call<'_> {
    pub(crate) fn is_gated(&self) -> bool {
        self.activation.is_some_and(Activation::is_gated)
    }

    /// Whether a bias is one row, it and a residual are whole vectors of the result's type, and every scale of a row is
    /// f32 with one stride.
    pub(super) fn has_usual_operands(&self) -> bool {
        let is_like_out =
            |it: &Matrix| it.dtype == self.out.dtype && it.row_stride().is_some() && it.class().has_vector_rows();
        let is_f32 = |it: &Factor| match it {
            Factor::Matrix(it) => it.dtype == DType::F32 && it.row_stride().is_some(),
            Factor::Number(_) => true,
        };
        let of_rows = self.scales.x.as_ref().filter(|_| self.scales.x_group.is_none());
        self.bias.iter().all(|it| is_like_out(it) && it.row_stride() == Some(0))
            && self.routed.iter().all(|it| it.bias_stride.unsigned_abs().is_multiple_of(MatrixClass::FULL_ALIGNMENT))
            && self.residual.iter().all(is_like_out)
            && of_rows.into_iter().chain(&self.scales.weight).chain(&self.scales.out).all(is_f32)
    }

    pub(crate) fn problem(&self) -> Problem {
        let weight = match &self.weight {
            CallWeight::Dense { matrix, owned } => {
                let apart = self.routed.as_ref().map_or(0, |routed| routed.class.weight_stride);
                WeightClass::Dense { matrix: matrix.class().repeated(apart), owned: *owned }
            }
            CallWeight::Quantized(weight) => {
                WeightClass::Quantized { format: weight.stored_format(), magnitudes: weight.magnitudes() }
            }
        };
        let Self { m, n, k, .. } = *self;
        Problem {
            m: self.routed.as_ref().map_or(m, |routed| routed.routing.tokens),
            n,
            k,
            x: self.x.class(),
            weight,
            bias: self.bias.as_ref().map(Matrix::class),
            scaled: self.scales.any(),
            scaled_per_tensor: self.scales.are_per_tensor(),
            x_group: self.scales.x_group,
            // So that one kernel serves a sum over experts, with or without a residual.
            fused: self.activation.is_some()
                || self.residual.is_some()
                || self.routed.as_ref().is_some_and(|it| it.class.routes.summed && !it.class.is_sorted),
            has_usual_operands: self.has_usual_operands(),
            gated: self.is_gated(),
            interleaved: self.activation.is_some_and(Activation::is_interleaved),
            routed: self.routed.as_ref().map(|routed| routed.class),
            invariant: self.invariant,
            prologue: self.prologue,
            out: self.out.class(),
        }
    }
}
