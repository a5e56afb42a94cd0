//! The named values of the options of `verify`.

use std::fmt::{self, Display};
use std::str::FromStr;

use fastrand::Rng;
use skinnygemm::internal::planning::Traits;
use skinnygemm::{Activation, DType, Error, ErrorKind, Format, Result, Swiglu};

use crate::conformance::Arrangement;
use crate::conformance::reductions::{Axis, Kind};
use crate::data::normal;
use crate::numbers::{self, Value};

/// The one of `all` that prints as `text`.
fn named<T: Display>(text: &str, all: impl IntoIterator<Item = T> + Clone) -> Result<T> {
    all.clone().into_iter().find(|it| it.to_string().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
        let names: Vec<_> = all.into_iter().map(|it| it.to_string()).collect();
        Error::new(ErrorKind::InvalidArgument, format!("it must be one of {}", names.join(", ")))
    })
}

macro_rules! parse_by_name {
    ($($type:ty),*) => {$(
        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                named(text, Self::ALL)
            }
        }
    )*};
}

parse_by_name!(Op, Layout, Data, Axis);

/// An operation, or a family of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are the operations")]
pub enum Op {
    Linear,
    Cast,
    Quantize,
    /// `None` for every kind.
    Reduce(Option<Kind>),
}

impl Op {
    /// The first four hold the others.
    pub const ALL: [Self; 9] = {
        use {Kind::*, Op::*};
        [
            Linear,
            Cast,
            Quantize,
            Reduce(None),
            Reduce(Some(Sum)),
            Reduce(Some(Mean)),
            Reduce(Some(Max)),
            Reduce(Some(Min)),
            Reduce(Some(AbsMax)),
        ]
    };

    /// Its reductions.
    pub fn kinds(self) -> Vec<Kind> {
        Kind::ALL.into_iter().filter(|&kind| [Op::Reduce(None), Op::Reduce(Some(kind))].contains(&self)).collect()
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Op::Reduce(Some(kind)) => kind.fmt(f),
            Op::Reduce(None) => f.pad("reduce"),
            other => f.pad(&format!("{other:?}").to_lowercase()),
        }
    }
}

/// The strides of every operand that has any.
#[derive(Clone, Copy, Debug)]
pub struct Layout(pub &'static str, pub Arrangement);

impl Layout {
    /// Contiguous first.
    pub const ALL: [Self; 7] = {
        let plain = Arrangement { offset: 0, gap: 0, padding: 0, transposed: false, reversed: 0, broadcast: 0 };
        [
            Self("contiguous", plain),
            Self("padded", Arrangement { padding: 48, ..plain }),
            Self("unaligned", Arrangement { offset: 1, padding: 3, ..plain }),
            Self("transposed", Arrangement { transposed: true, ..plain }),
            Self("sliced", Arrangement { gap: 1, ..plain }),
            Self("reversed", Arrangement { reversed: 3, ..plain }),
            Self("broadcast", Arrangement { broadcast: 2, ..plain }),
        ]
    };
}

impl Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}

/// The values of the operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// Random.
    Normal,
    /// Every finite code of each type of at most eight bits.
    Codes,
    /// Small ones, whose sums are exact.
    Integers,
    /// A subnormal x, and a weight that makes up for it.
    Tiny,
    /// An x near the top of its range, and a subnormal weight.
    Huge,
    /// A NaN, which must reach its outputs and no others.
    Nan,
}

impl Data {
    /// Normal first.
    pub const ALL: [Self; 6] = [Data::Normal, Data::Codes, Data::Integers, Data::Tiny, Data::Huge, Data::Nan];

    /// The `i`th element of the x of a reduction.
    pub(super) fn value(self, dtype: DType, rng: &mut Rng, i: usize) -> Value {
        let (normal, is_half) = (f64::from(normal(rng)), dtype == DType::F16);
        match self {
            Data::Huge | Data::Codes if !dtype.is_float() => Value::Whole(rng.i64(..).into()),
            Data::Codes if dtype.size() == 1 => {
                let value = numbers::decode(&[(i % (1 << dtype.bits())) as u8], dtype);
                if value.real().abs() < 1e30 { value } else { Value::Real(1.0) }
            }
            Data::Tiny if dtype.is_float() => Value::Real(
                normal
                    * if is_half {
                        1e-6
                    } else if dtype.size() == 1 {
                        1e-2
                    } else {
                        1e-37
                    },
            ),
            Data::Huge => Value::Real(normal * if is_half || dtype.size() == 1 { 1e4 } else { 1e30 }),
            Data::Nan if dtype.is_float() && i % 1009 == 3 => Value::Real(f64::NAN),
            Data::Normal | Data::Nan | Data::Codes if dtype.is_float() => Value::Real(normal),
            _ => Value::Real((normal * 4.0).round()),
        }
    }
}

impl Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The options of a linear call: those that a kernel can tell apart, an activation's name, and `quantize-x=FORMAT`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Here `fused` is a residual.
    pub traits: Traits,
    named: Option<Activation>,
    pub(super) quantize_x: Option<Format>,
}

impl From<Traits> for Options {
    fn from(traits: Traits) -> Self {
        Self { traits, ..Self::default() }
    }
}

impl Options {
    pub(super) fn activation(&self) -> Option<Activation> {
        self.named.or(self
            .traits
            .gated
            .then_some(Swiglu { interleaved: self.traits.interleaved, ..Swiglu::default() }.into()))
    }

    /// For the commands that take no more than a kernel can tell apart.
    pub fn only_traits(&self) -> Result<Traits> {
        let advice =
            "only verify takes an activation's name or quantize-x; say fused or gated, or --dtype int8 with x-gN";
        (*self == self.traits.into())
            .then_some(self.traits)
            .ok_or_else(|| Error::new(ErrorKind::InvalidArgument, advice))
    }
}

impl FromStr for Options {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mut options, mut rest) = (Self::default(), Vec::new());
        for word in text.split('+').map(str::trim) {
            match (word.parse(), word.strip_prefix("quantize-x=")) {
                (Ok(activation), _) if options.named.is_none() => options.named = Some(activation),
                (_, Some(format)) => options.quantize_x = Some(format.parse()?),
                _ => rest.push(word),
            }
        }
        Ok(Self { traits: rest.join("+").parse()?, ..options })
    }
}

impl Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let more = [self.named.map(|it| it.to_string()), self.quantize_x.map(|format| format!("quantize-x={format}"))];
        let is_said = self.traits != Traits::default() || more == [None, None];
        let words: Vec<_> =
            is_said.then(|| self.traits.to_string()).into_iter().chain(more.into_iter().flatten()).collect();
        f.pad(&words.join("+"))
    }
}
