//! A linear call without its operands and strides: what files and the command line can say of it.

use std::fmt;
use std::str::FromStr;

use super::check::{INPUTS, OUTPUTS};
use super::matrix::Matrix;
use super::problem::{Problem, WeightClass};
use super::prologue::{Prologue, Step};
use super::routed::{Routed, Routes};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error, list, quote};
use crate::limits::{MOST_EXPERTS, MOST_SIZE};
use crate::weight::{Format, Layout, Magnitudes, STRIP_ROWS};

/// What a call has beside x and the weight, as far as a kernel can tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Traits {
    /// The weight is a plain tensor, not a `Weight`.
    pub borrowed: bool,
    /// There is a bias.
    pub bias: bool,
    /// x or the weight has one multiplier, and there is no other.
    pub scales: bool,
    /// There is any other multiplier, or the format has a global scale.
    pub row_scales: bool,
    /// The columns of x that share a scale.
    pub x_group: Option<usize>,
    /// There is a residual, or an activation that is not gated.
    pub fused: bool,
    /// The activation is gated.
    pub gated: bool,
    /// The rows of the gate alternate with their partners.
    pub interleaved: bool,
    /// x gets an RMS norm, with a gain of its own type, and is not quantized.
    pub normed: bool,
    /// The `batch_invariant` option.
    pub invariant: bool,
    /// The weight is a stack, and this is one projection of a call on experts.
    pub routes: Option<Routes>,
}

impl Traits {
    fn flags(&mut self) -> [(&'static str, &mut bool); 9] {
        [
            ("borrowed", &mut self.borrowed),
            ("bias", &mut self.bias),
            ("scales", &mut self.scales),
            ("row-scales", &mut self.row_scales),
            ("fused", &mut self.fused),
            ("gated", &mut self.gated),
            ("interleaved", &mut self.interleaved),
            ("normed", &mut self.normed),
            ("invariant", &mut self.invariant),
        ]
    }
}

/// Words with `+` between them, or `none`.
impl fmt::Display for Traits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words: Vec<_> = { *self }.flags().iter().filter(|flag| *flag.1).map(|flag| flag.0.to_owned()).collect();
        words.extend(self.x_group.map(|size| format!("x-g{size}")));
        words.extend(self.routes.map(|routes| routes.to_string()));
        f.pad(&if words.is_empty() { "none".into() } else { words.join("+") })
    }
}

impl FromStr for Traits {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mut traits, text) = (Self::default(), text.to_ascii_lowercase());
        for word in text.split(['+', ' ']).filter(|word| !["", "none"].contains(word)) {
            let group = word.strip_prefix("x-g").and_then(|size| size.parse().ok());
            if let Some(size @ 1..=MOST_SIZE) = group {
                traits.x_group = Some(size);
                continue;
            }
            if word.starts_with("top") {
                traits.routes = Some(word.parse()?);
                continue;
            }
            let names = list(traits.flags().map(|flag| flag.0));
            let unknown =
                || error!(InvalidArgument, "unknown option {}; use {names}, x-gN, topK-of-E or none", quote(word));
            *traits.flags().into_iter().find(|flag| flag.0 == word).ok_or_else(unknown)?.1 = true;
        }
        Ok(traits)
    }
}

/// A call as its kernel gets it: after `quantize_x`, and after the gather of an act-order weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    /// M, N and K.
    pub sizes: [usize; 3],
    /// The type of x.
    pub dtype: DType,
    /// The type of the result.
    pub out_dtype: DType,
    /// Of a borrowed weight, only the element counts.
    pub format: Format,
    /// The rest.
    pub traits: Traits,
}

fn format_of(dtype: DType) -> Format {
    let name = if dtype == DType::I8 { "int8" } else { dtype.name() };
    name.parse().expect("each type of a borrowed weight is an element")
}

impl Signature {
    /// With no options.
    pub fn new(sizes: [usize; 3], [dtype, out_dtype]: [DType; 2], format: Format) -> Self {
        Self { sizes, dtype, out_dtype, format, traits: Traits::default() }
    }

    pub(crate) fn of(problem: &Problem) -> Self {
        let (format, borrowed) = match problem.weight {
            WeightClass::Dense { matrix, owned } => (format_of(matrix.dtype), !owned),
            WeightClass::Quantized { format, .. } => (format.in_stored_order(), false),
        };
        // A sum over experts always has multipliers, and whether it has addends is of no weight to its kernel.
        let (routes, summed) = (problem.routed.map(|it| it.routes), problem.routed.is_some_and(|it| it.routes.summed));
        let traits = Traits {
            borrowed,
            bias: problem.bias.is_some() && !summed,
            scales: problem.scaled && problem.scaled_per_tensor,
            row_scales: !problem.scaled_per_tensor
                && problem.x_group.is_none()
                && !format.has_global_scale()
                && !summed,
            x_group: problem.x_group,
            fused: problem.fused && !problem.gated && !summed,
            gated: problem.gated,
            interleaved: problem.interleaved,
            normed: problem.x.dtype.size() > 1 && problem.prologue.steps().any(|it| matches!(it, Step::Normalize(_))),
            invariant: problem.invariant,
            routes,
        };
        let Problem { m, n, k, x, out, .. } = *problem;
        Self {
            sizes: [m, n, k],
            dtype: x.dtype,
            out_dtype: problem.routed.map_or(out.dtype, |it| it.result),
            format,
            traits,
        }
    }

    /// The type of the weight, if it is borrowed.
    pub fn borrowed_type(&self) -> Option<DType> {
        self.format.element().tensor_type().filter(|dtype| self.traits.borrowed && INPUTS.contains(dtype))
    }

    /// The format, or the element of a borrowed weight.
    pub fn format_name(&self) -> String {
        if self.traits.borrowed { self.format.element().to_string() } else { self.format.to_string() }
    }

    /// The same call in the form that a plan gives, so that two can be compared.
    pub fn canonical(&self) -> Result<Self> {
        self.problem().map(|problem| Self::of(&problem))
    }

    fn check(&self) -> Result<()> {
        let (Self { sizes: [m, n, k], format, traits, .. }, borrowed) = (*self, self.borrowed_type());
        ensure!(
            m.max(n).max(k) <= MOST_SIZE,
            InvalidArgument,
            "M, N and K are {m}, {n} and {k}, but each can be at most {MOST_SIZE}"
        );
        for (name, dtype, types) in [("takes", self.dtype, &INPUTS[..]), ("gives", self.out_dtype, &OUTPUTS)] {
            ensure!(types.contains(&dtype), InvalidType, "linear {name} {}, not {dtype}", list(types));
        }
        ensure!(!traits.borrowed || borrowed.is_some(), InvalidType, "a weight in {format} cannot be borrowed");
        ensure!(!traits.gated || n.is_multiple_of(2), InvalidArgument, "a gated call needs an even N, not {n}");
        ensure!(traits.gated || !traits.interleaved, InvalidArgument, "only a gated call can be interleaved");
        let can_be_normed = self.dtype.size() > 1 && traits.routes.is_none();
        ensure!(
            can_be_normed || !traits.normed,
            InvalidArgument,
            "neither an x of one byte nor a call on experts can be normed"
        );
        let Some(routes @ Routes { experts, top_k, summed, .. }) = traits.routes else { return Ok(()) };
        ensure!(
            DType::COMPUTE.contains(&self.out_dtype),
            InvalidType,
            "experts give {}, not {}",
            list(DType::COMPUTE),
            self.out_dtype
        );
        ensure!(!summed || !traits.gated, InvalidArgument, "a sum over experts cannot be gated");
        ensure!(
            (n * experts as usize).max(m * top_k as usize) <= MOST_SIZE && experts.max(top_k) as usize <= MOST_EXPERTS,
            InvalidArgument,
            "with {routes}, E and top_k can be at most {MOST_EXPERTS}, and E · N and M · top_k at most {MOST_SIZE}"
        );
        Ok(())
    }

    /// With contiguous operands. Scales whose type is open take that of x.
    pub(crate) fn problem(&self) -> Result<Problem> {
        self.check()?;
        let Self { sizes: [m, n, k], dtype, out_dtype, format, traits } = *self;
        let class = |dtype: DType, rows, columns| Matrix::row_major(0, dtype, rows, columns * dtype.size()).class();
        let weight = match (self.borrowed_type(), format.dense_type()) {
            (Some(dtype), _) => WeightClass::Dense { matrix: class(dtype, n, k), owned: false },
            (_, Some(dtype)) => {
                let pitch = Layout::dense_pitch(k, dtype.size());
                WeightClass::Dense { matrix: Matrix::row_major(0, dtype, n, pitch).class(), owned: true }
            }
            _ => WeightClass::Quantized { format: format.for_activations(dtype), magnitudes: Magnitudes::ORDINARY },
        };
        let x_group = traits.x_group.filter(|&size| size < k);
        let summed = traits.routes.is_some_and(|routes| routes.summed);
        let routed = traits.routes.map(|routes| {
            let (rows, pitch) = match weight {
                WeightClass::Dense { owned: false, matrix } => (n, k * matrix.dtype.size()),
                WeightClass::Dense { matrix, .. } => {
                    (n.next_multiple_of(STRIP_ROWS), Layout::dense_pitch(k, matrix.dtype.size()))
                }
                WeightClass::Quantized { .. } => (0, 0),
            };
            Routed { routes, is_sorted: false, result: out_dtype, weight_stride: (rows * pitch) as isize }
        });
        let many_scales =
            summed || traits.row_scales || traits.x_group.is_some() || (format.has_global_scale() && !traits.borrowed);
        let out = class(out_dtype, m, if traits.gated { n / 2 } else { n });
        let steps = [traits.normed.then_some(Step::Normalize(dtype)), format.is_act_order().then_some(Step::Gather)];
        let (x, prologue) = (class(dtype, m, k), steps.into_iter().flatten().fold(Prologue::NONE, Prologue::with));
        Ok(Problem {
            bias: traits.bias.then(|| class(if dtype.size() == 1 { DType::BF16 } else { dtype }, 1, n)),
            scaled: traits.scales || many_scales,
            scaled_per_tensor: !many_scales,
            x_group,
            fused: traits.fused || traits.gated || summed,
            gated: traits.gated,
            interleaved: traits.interleaved,
            routed,
            invariant: traits.invariant,
            prologue: prologue.with_plain_x(x.has_whole_vectors(k).then_some(dtype)),
            ..Problem::plain(self.sizes, x, weight, out)
        })
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sizes: [m, n, k], dtype, out_dtype, traits, .. } = self;
        write!(f, "M={m} N={n} K={k} {dtype} x {} -> {out_dtype}", self.format_name())?;
        if *traits == Traits::default() { Ok(()) } else { write!(f, " {traits}") }
    }
}
