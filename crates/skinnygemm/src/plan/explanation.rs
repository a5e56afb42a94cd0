//! A plan, as callers see it.

use std::fmt;

use crate::driver::Grid;
use crate::dtype::DType;
use crate::jit::Source;
use crate::ops::Signature;
use crate::target::Target;

/// The arithmetic between the operands and the one rounding of the output. Sums are f32 or wider.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Precision {
    /// Sums run on tensor cores, which truncate where other hardware rounds.
    pub tensor_cores: bool,
    /// Each dequantized weight is rounded once to this 16-bit type. Only for M > 16.
    pub weight_rounded_to: Option<DType>,
    /// Each weighted term of a sum over experts is rounded once to this 16-bit type. Only for M > 16.
    pub terms_rounded_to: Option<DType>,
    /// FP8 instructions may sum up to 128 terms in fewer bits than f32 has.
    pub short_fp8_sums: bool,
    /// Sums are f64, or exact integers.
    pub wide_sums: bool,
    /// There are no sums: each element is converted by itself.
    pub elementwise: bool,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.elementwise {
            return f.write_str("no sums");
        }
        f.write_str(if self.wide_sums { "f64 or exact integer sums" } else { "f32 sums" })?;
        f.write_str(if self.tensor_cores { " on tensor cores" } else { "" })?;
        f.write_str(if self.short_fp8_sums { "; FP8 instructions sum up to 128 terms in fewer bits" } else { "" })?;
        self.weight_rounded_to.map_or(Ok(()), |dtype| write!(f, "; each weight rounded once to {dtype}"))?;
        self.terms_rounded_to.map_or(Ok(()), |dtype| write!(f, "; each expert's term rounded once to {dtype}"))
    }
}

/// A kernel that was not chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// Its name.
    pub kernel: &'static str,
    /// Why it declined, or lost.
    pub reason: String,
}

/// How a call runs, and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// What it was made for.
    pub target: Target,
    /// The kernel's name.
    pub kernel: &'static str,
    /// The kernel's parameters.
    pub config: Vec<(&'static str, u32)>,
    /// Who chose: `rule`, `table` for a row of a tuning table, or `caller` where the call named a kernel.
    pub source: &'static str,
    /// The arithmetic.
    pub precision: Precision,
    /// Whether a number format that the hardware lacks is converted in software.
    pub emulated: bool,
    /// Each operand that is written to other memory on the way.
    pub copies: Vec<String>,
    /// Every other kernel.
    pub rejected: Vec<Rejection>,
    /// Every permitted way to run the call, best first, as values for the `kernel` option.
    pub candidates: Vec<String>,
    /// What became of the tuning table: the row that was used, or why none was. Empty without a table.
    pub tuning: Vec<String>,
    /// For [`Experts`](crate::Experts), the plan of the second projection. All else is then about the first.
    pub down: Option<Box<Plan>>,
    pub(crate) signature: Option<Signature>,
    pub(crate) sources: Vec<Source>,
    pub(crate) grids: Vec<Grid>,
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let config: String = self.config.iter().map(|(name, value)| format!(" {name}={value}")).collect();
        writeln!(f, "target:    {}", self.target)?;
        writeln!(f, "kernel:    {}{config} (chosen by the {})", self.kernel, self.source)?;
        writeln!(f, "precision: {}", self.precision)?;
        writeln!(f, "emulated:  {}", if self.emulated { "yes" } else { "no" })?;
        write!(f, "copies:    {}", if self.copies.is_empty() { "none".into() } else { self.copies.join("; ") })?;
        self.tuning.iter().try_for_each(|note| write!(f, "\ntuning:    {note}"))?;
        self.rejected
            .iter()
            .try_for_each(|Rejection { kernel, reason }| write!(f, "\nrejected:  {kernel}: {reason}"))?;
        self.down
            .iter()
            .try_for_each(|down| write!(f, "\nthen, for down:\n  {}", down.to_string().replace('\n', "\n  ")))
    }
}
