//! What must happen to the caller's x before it is multiplied.

use std::fmt;

use crate::weight::Format;

/// One thing that happens to x. It is shown as the copy that it makes when it is a launch of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Turns x into codes and scales of this format.
    Quantize(Format),
    /// Multiplies each group of this many columns by its scale, into f32, because a gather would tear the groups apart.
    ApplyScales(usize),
    /// Puts the columns in the order of an act-order weight.
    Gather,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Step::Quantize(format) => write!(f, "x, quantized to {format}"),
            Step::ApplyScales(_) => f.write_str("x times its scales, to f32"),
            Step::Gather => f.write_str("x, into the order of the weight's groups"),
        }
    }
}

/// The steps that lead from the caller's x to the one that is multiplied. Each field stands for the [`Step`] of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Prologue {
    pub quantize: Option<Format>,
    pub apply_scales: Option<usize>,
    pub gather: bool,
}

impl Prologue {
    pub(crate) const NONE: Self = Self { quantize: None, apply_scales: None, gather: false };

    /// Whether x is multiplied as the caller gave it.
    pub(crate) fn is_empty(&self) -> bool {
        self.quantize.is_none() && self.apply_scales.is_none() && !self.gather
    }

    /// The steps, in the order in which they run.
    pub(crate) fn steps(&self) -> impl Iterator<Item = Step> {
        let gather = self.gather.then_some(Step::Gather);
        [self.quantize.map(Step::Quantize), self.apply_scales.map(Step::ApplyScales), gather].into_iter().flatten()
    }
}
