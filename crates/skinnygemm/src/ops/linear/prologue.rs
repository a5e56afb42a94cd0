//! What must happen to the caller's x before it is multiplied.

use std::fmt;
use std::num::NonZeroU32;

use crate::dtype::DType;
use crate::weight::{Element, Format, Scaling};

/// One thing that happens to x. It is shown as the copy that it makes when it is a launch of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Divides each row by its root mean square, and multiplies it by a gain of this type.
    Normalize(DType),
    /// Turns x into codes and scales of this format.
    Quantize(Format),
    /// Multiplies each group of this many columns by its scale, into f32, because a gather would tear the groups apart.
    ApplyScales(usize),
    /// Puts the columns in the order of an act-order weight.
    Gather,
    /// Copies a row for each pair, in the order of their experts. It does a gather on the way.
    Sort,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Step::Normalize(_) => f.write_str("x, normalized"),
            Step::Quantize(format) => write!(f, "x, quantized to {format}"),
            Step::ApplyScales(_) => f.write_str("x times its scales, to f32"),
            Step::Gather => f.write_str("x, into the order of the weight's groups"),
            Step::Sort => f.write_str("x, into the order of its experts"),
        }
    }
}

/// The size of a group, which is at most [`MOST_SIZE`](crate::limits::MOST_SIZE).
fn narrow(size: usize) -> NonZeroU32 {
    u32::try_from(size).ok().and_then(NonZeroU32::new).expect("the size of a group was checked")
}

/// All that a format for `quantize_x` can say, in eight bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Quantizer {
    element: Element,
    scale_type: Option<DType>,
    /// `None` where a row has at most one scale.
    group: Option<NonZeroU32>,
    per_tensor: bool,
}

impl Quantizer {
    fn of(format: Format) -> Self {
        let (group, per_tensor) = (format.group_size().map(narrow), format.scaling() == Some(Scaling::Tensor));
        Self { element: format.element(), scale_type: format.scale_type(), group, per_tensor }
    }

    fn format(self) -> Format {
        let ungrouped = if self.per_tensor { Scaling::Tensor } else { Scaling::Channel };
        let scaling = self.group.map_or(ungrouped, |size| Scaling::Group(size.get() as usize));
        Format::with_only_scales(self.element, scaling, self.scale_type)
    }
}

/// The steps that lead from the caller's x to the one that is multiplied.
///
/// It is kept small, because every call copies and hashes it as part of the key of the plan cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Prologue {
    gain: Option<DType>,
    quantize: Option<Quantizer>,
    apply_scales: Option<NonZeroU32>,
    gather: bool,
    sort: bool,
    plain_x: Option<DType>,
}

impl Prologue {
    pub(crate) const NONE: Self =
        Self { gain: None, quantize: None, apply_scales: None, gather: false, sort: false, plain_x: None };

    /// Adds a step. A format to quantize to must have been checked as `quantize_x` is.
    pub(super) fn with(self, step: Step) -> Self {
        match step {
            Step::Normalize(gain) => Self { gain: Some(gain), ..self },
            Step::Quantize(format) => Self { quantize: Some(Quantizer::of(format)), ..self },
            Step::ApplyScales(group) => Self { apply_scales: Some(narrow(group)), ..self },
            Step::Gather => Self { gather: true, ..self },
            Step::Sort => Self { sort: true, ..self },
        }
    }

    /// The type of the caller's x, if a kernel may do the steps itself. That x and the gain are then whole, aligned
    /// vectors, and one stride leads from row to row.
    pub(crate) fn plain_x(&self) -> Option<DType> {
        self.plain_x
    }

    pub(crate) fn with_plain_x(self, dtype: Option<DType>) -> Self {
        Self { plain_x: dtype.filter(|_| !self.is_empty()), ..self }
    }

    /// Whether x is multiplied as the caller gave it.
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::NONE
    }

    /// The steps, in the order in which they run.
    pub(crate) fn steps(self) -> impl Iterator<Item = Step> {
        let quantize = self.quantize.map(|quantizer| Step::Quantize(quantizer.format()));
        let apply_scales = self.apply_scales.map(|group| Step::ApplyScales(group.get() as usize));
        [
            self.gain.map(Step::Normalize),
            quantize,
            apply_scales,
            self.gather.then_some(Step::Gather),
            self.sort.then_some(Step::Sort),
        ]
        .into_iter()
        .flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_come_back_whole_and_in_their_order() {
        for name in ["int8", "int8-tensor", "fp8-tensor-sbf16", "e5m2-g1073741824-se8m0"] {
            let steps = [
                Step::Normalize(DType::F16),
                Step::Quantize(name.parse().unwrap()),
                Step::ApplyScales(32),
                Step::Gather,
                Step::Sort,
            ];
            let prologue = steps.into_iter().rfold(Prologue::NONE, Prologue::with);
            assert_eq!(Vec::from_iter(prologue.steps()), steps);
        }
    }
}
