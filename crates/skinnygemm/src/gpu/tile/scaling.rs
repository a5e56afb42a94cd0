//! Where a tile kernel applies the scales.

use crate::dtype::DType;
use crate::gpu::may_round_weights;
use crate::gpu::rings::Ring;
use crate::gpu::skinny::Order;
use crate::jit::Source;
use crate::ops::WeightClass;
use crate::plan::Precision;

/// Where the scales of the weight and of x's groups come in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scaling {
    /// A row has one at most, which multiplies its whole sum.
    Last,
    /// They multiply the f32 sum of each span.
    InSpans,
    /// They are multiplied into the 16-bit operands.
    Rounded,
}

/// The ways to apply the scales, or why there is none.
pub(super) fn scalings(ring: &Ring, order: Option<Order>) -> Result<Vec<Scaling>, String> {
    let (problem, format) = (&ring.problem, ring.format());
    let has_groups = format.is_some_and(|format| order.is_some() || format.group_size().is_some());
    let exact = if ring.bytes || problem.x_group.is_some() || has_groups { Scaling::InSpans } else { Scaling::Last };
    let exact = format.is_none_or(|format| format.addend_type().is_none()).then_some(exact);
    let rounds = format.is_some() && exact != Some(Scaling::Last) && may_round_weights(problem, ring.half);
    let all: Vec<_> = exact.into_iter().chain(rounds.then_some(Scaling::Rounded)).collect();
    if all.is_empty() { Err("it adds offsets only where it may round the weights".into()) } else { Ok(all) }
}

/// Whether the 16-bit type holds each scale times what the decoder shrinks its codes by.
pub(super) fn has_half_scales(ring: &Ring) -> bool {
    let WeightClass::Quantized { format, magnitudes } = ring.problem.weight else { return false };
    let has_bits = match (format.scale_type(), ring.half) {
        (Some(DType::F32), _) | (Some(DType::F16), DType::BF16) => false,
        (_, half) => half == DType::BF16 || format.float_code().is_some() || magnitudes.leave_f16_headroom,
    };
    has_bits && format.addend_type().is_none() && format.super_group_size().is_none()
}

impl Scaling {
    pub(super) fn describe(self, ring: &Ring, source: Source) -> Source {
        source
            .flag("kInSpans", self == Scaling::InSpans)
            .flag("kRounds", self == Scaling::Rounded)
            .flag("kHalfScales", has_half_scales(ring))
    }

    pub(super) fn precision(self, ring: &Ring) -> Precision {
        Precision {
            tensor_cores: true,
            weight_rounded_to: (self == Scaling::Rounded).then_some(ring.half),
            short_fp8_sums: ring.multiplies_fp8(),
            ..Precision::default()
        }
    }
}
