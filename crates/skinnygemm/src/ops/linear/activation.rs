//! What a linear call can apply to its sums before it rounds them.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use crate::error::{Error, Result, ensure, error, list, quote};

/// A function of one sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Curve {
    Relu = 1,
    Gelu,
    GeluTanh,
    Silu,
    Relu2,
}

/// The variants of SwiGLU that models have: `g · sigmoid(alpha · g) · (u + beta)`, where `g` is the gate, capped at
/// `limit`, and `u` is its partner, clamped to ±`limit`. The default is plain SwiGLU.
#[derive(Clone, Copy, Debug)]
pub struct Swiglu {
    /// Finite.
    pub alpha: f32,
    /// Finite.
    pub beta: f32,
    /// Positive.
    pub limit: Option<f32>,
    /// Whether each row of the gate is followed by its partner. Otherwise the gate is the first N / 2 rows.
    pub interleaved: bool,
}

impl Default for Swiglu {
    fn default() -> Self {
        Self { alpha: 1.0, beta: 0.0, limit: None, interleaved: false }
    }
}

impl Swiglu {
    fn bits(&self) -> (u32, u32, Option<u32>, bool) {
        (self.alpha.to_bits(), self.beta.to_bits(), self.limit.map(f32::to_bits), self.interleaved)
    }
}

impl PartialEq for Swiglu {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Swiglu {}

impl Hash for Swiglu {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

/// A function that [`Linear`](crate::Linear) applies in f32, after the bias.
///
/// A gated one takes a weight whose first N / 2 rows are the gate, and gives N / 2 outputs: `f(gate) · rest`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`. NaN stays NaN.
    Relu,
    /// `x · Φ(x)`, with the normal distribution function.
    Gelu,
    /// The approximation of GELU by a hyperbolic tangent.
    GeluTanh,
    /// `x / (1 + exp(-x))`.
    Silu,
    /// Gated, with SiLU.
    SwiGlu,
    /// Gated, with GELU.
    GeGlu,
    /// Gated, with the approximation of GELU.
    GeGluTanh,
    /// `max(x, 0)²`.
    Relu2,
    /// Gated, with a variant of SwiGLU. As text it is `swiglu(alpha=1.702,beta=1,limit=7,interleaved)`.
    SwiGluWith(Swiglu),
}

const TABLE: [(Activation, &str, Curve, bool); 8] = [
    (Activation::Relu, "relu", Curve::Relu, false),
    (Activation::Gelu, "gelu", Curve::Gelu, false),
    (Activation::GeluTanh, "gelu_tanh", Curve::GeluTanh, false),
    (Activation::Silu, "silu", Curve::Silu, false),
    (Activation::SwiGlu, "swiglu", Curve::Silu, true),
    (Activation::GeGlu, "geglu", Curve::Gelu, true),
    (Activation::GeGluTanh, "geglu_tanh", Curve::GeluTanh, true),
    (Activation::Relu2, "relu2", Curve::Relu2, false),
];

impl From<Swiglu> for Activation {
    fn from(swiglu: Swiglu) -> Self {
        Self::SwiGluWith(swiglu)
    }
}

impl Activation {
    /// Every activation that has no numbers.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        TABLE.iter().map(|row| row.0)
    }

    fn row(self) -> &'static (Self, &'static str, Curve, bool) {
        let plain = if let Self::SwiGluWith(_) = self { Self::SwiGlu } else { self };
        TABLE.iter().find(|row| row.0 == plain).expect("the table has each")
    }

    /// Whether it halves N.
    pub fn is_gated(self) -> bool {
        self.row().3
    }

    pub(crate) fn curve(self) -> Curve {
        self.row().2
    }

    fn swiglu(self) -> Swiglu {
        if let Self::SwiGluWith(swiglu) = self { swiglu } else { Swiglu::default() }
    }

    pub(crate) fn is_interleaved(self) -> bool {
        self.swiglu().interleaved
    }

    /// Alpha, beta and the limit. Kernels apply them always, so where there are none these change no bit.
    pub(crate) fn numbers(self) -> [f32; 3] {
        let Swiglu { alpha, beta, limit, .. } = self.swiglu();
        [alpha, if beta == 0.0 { -0.0 } else { beta }, limit.unwrap_or(f32::INFINITY)]
    }

    pub(crate) fn check(self) -> Result<()> {
        let [alpha, beta, limit] = self.numbers();
        ensure!(
            alpha.is_finite() && beta.is_finite() && limit > 0.0,
            InvalidArgument,
            "the activation is {self}; alpha and beta must be finite, and a limit must be above 0"
        );
        Ok(())
    }
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::SwiGluWith(Swiglu { alpha, beta, limit, interleaved }) = self else { return f.pad(self.row().1) };
        let limit = limit.map(|limit| format!(",limit={limit}")).unwrap_or_default();
        f.pad(&format!("swiglu(alpha={alpha},beta={beta}{limit}{})", if *interleaved { ",interleaved" } else { "" }))
    }
}

fn parse_swiglu(settings: &str) -> Option<Swiglu> {
    let mut swiglu = Swiglu::default();
    for setting in settings.split(',').map(str::trim).filter(|it| !it.is_empty()) {
        match setting.split_once('=').map(|(name, value)| (name.trim(), value.trim().parse().ok())) {
            Some(("alpha", value)) => swiglu.alpha = value?,
            Some(("beta", value)) => swiglu.beta = value?,
            Some(("limit", value)) => swiglu.limit = Some(value?),
            None if setting == "interleaved" => swiglu.interleaved = true,
            _ => return None,
        }
    }
    Some(swiglu)
}

impl FromStr for Activation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        let with_numbers = name.strip_prefix("swiglu(").and_then(|it| parse_swiglu(it.strip_suffix(')')?));
        let found = TABLE.iter().find(|row| row.1 == name).map(|row| row.0).or(with_numbers.map(Self::from));
        let unknown = || error!(InvalidArgument, "unknown activation {}; use {}", quote(text), list(Self::all()));
        found.ok_or_else(unknown).and_then(|it| it.check().map(|()| it))
    }
}
