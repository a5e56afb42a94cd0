//! What a linear problem has more where its weight is a stack of experts.
//!
//! A pair is one token and one of its `top_k` choices, numbered token by token. A projection multiplies a row of x for
//! each pair by that pair's expert.

use std::fmt;
use std::str::FromStr;

use super::matrix::Matrix;
use crate::dtype::DType;
use crate::error::{Error, Result, error, quote};

/// The row of a pair that has no expert.
pub(crate) const NO_ROW: u32 = u32::MAX;

/// On a GPU, the sorted rows of each expert start at a multiple of this. TMA can then store them without touching the
/// next one's.
pub(crate) const GPU_ROW_UNIT: usize = 8;

/// Each token's experts, with their addresses.
#[derive(Clone, Debug)]
pub(crate) struct Routing {
    pub tokens: usize,
    pub top_k: usize,
    /// Those of the stack.
    pub experts: usize,
    /// A row for each pair, as the router's weights have.
    pub ids: Matrix,
    pub weights: Option<Matrix>,
    /// One row with a column for each id, and their number.
    pub map: Option<(Matrix, usize)>,
}

impl Routing {
    pub(crate) fn pairs(&self) -> usize {
        self.tokens * self.top_k
    }
}

/// An entry of the table that lists the sorted rows in tiles. The table starts with one whose `rows` counts the others.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub(crate) struct SortedTile {
    pub expert: u32,
    /// All of that expert's, of which the tile has some.
    pub first_row: u32,
    pub rows: u32,
    pub first_tile: u32,
}

/// The sizes of a routing, and what a projection does with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Routes {
    /// The experts of the stack.
    pub experts: u32,
    /// The experts that ids can name. Under expert parallelism these are more.
    pub choices: u32,
    /// The experts of each token.
    pub top_k: u32,
    /// Whether x has a row for each pair, and not one for each token.
    pub x_per_pair: bool,
    /// Whether the results of a token's pairs are weighted and added up.
    pub summed: bool,
}

/// How the kernel meets the pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    /// There is one matrix, and no routing.
    Plain,
    /// It finds them in the ids, and writes a row for each.
    Pairs,
    /// It finds them in the ids, and writes the sum for each token.
    Summed,
    /// It reads and writes rows that are sorted by expert.
    Sorted,
}

/// All that a plan may know of a routed call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Routed {
    pub routes: Routes,
    pub is_sorted: bool,
    /// The type of the call's result. Sorted terms of a sum may have a wider one.
    pub result: DType,
    /// The bytes from one expert of a dense weight to the next.
    pub weight_stride: isize,
}

impl Routes {
    /// The chance that a token chooses a given expert, if all are as likely.
    pub(crate) fn share(&self) -> f64 {
        (f64::from(self.top_k) / f64::from(self.choices.max(1))).min(1.0)
    }

    /// The experts of the stack that these tokens can be expected to use.
    pub(crate) fn experts_in_use(&self, tokens: usize) -> f64 {
        f64::from(self.experts) * (1.0 - (1.0 - self.share()).powf(tokens as f64))
    }

    /// The mean and the standard deviation of the tokens of an expert. Routers have favourites, which widens it.
    fn load(&self, tokens: usize) -> [f64; 2] {
        const UNEVENNESS: f64 = 0.1;
        let mean = tokens as f64 * self.share();
        [mean, (mean * (1.0 - self.share()) + (UNEVENNESS * mean).powi(2)).sqrt()]
    }

    /// The mean tokens of an expert that is in use.
    pub(crate) fn usual_tokens(&self, tokens: usize) -> f64 {
        (f64::from(self.experts) * self.load(tokens)[0] / self.experts_in_use(tokens)).max(1.0)
    }

    /// A count of tokens that few experts have more than.
    pub(crate) fn busy_tokens(&self, tokens: usize) -> usize {
        let [mean, deviation] = self.load(tokens);
        ((mean + 2.0 * deviation).ceil() as usize).clamp(1, tokens.max(1))
    }

    /// The tiles of `size` tokens that the experts can be expected to fill or begin.
    pub(crate) fn expected_tiles(&self, tokens: usize, size: usize) -> f64 {
        let [mean, deviation] = self.load(tokens);
        // The logistic function stands in for the normal distribution.
        let exceeds = |count: usize| 1.0 / (1.0 + (1.7 * (count as f64 + 0.5 - mean) / deviation).exp());
        let sure = ((mean - 6.0 * deviation).max(0.0) as usize / size).max(1);
        let further = (sure * size..tokens).step_by(size).map(exceeds).take_while(|&chance| chance > 1e-4);
        self.experts_in_use(tokens) + f64::from(self.experts) * ((sure - 1) as f64 + further.sum::<f64>())
    }

    /// The most tiles that any routing can need.
    pub(crate) fn most_tiles(&self, tokens: usize, size: usize) -> usize {
        let pairs = tokens * self.top_k as usize;
        pairs.min(self.experts as usize + pairs / size)
    }

    /// The most rows that the sorted pairs can take, if those of each expert start at a multiple of `unit`.
    pub(crate) fn most_rows(&self, tokens: usize, unit: usize) -> usize {
        let pairs = tokens * self.top_k as usize;
        (pairs + (unit - 1) * pairs.min(self.experts as usize)).next_multiple_of(unit)
    }
}

/// `top8-of-128`. With a part of the experts, `-has-16` follows, and then `-pairs` and `-sum` where they hold.
impl fmt::Display for Routes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { experts, choices, top_k, x_per_pair, summed } = *self;
        let local = if experts < choices { format!("-has-{experts}") } else { String::new() };
        let [pairs, sum] =
            [(x_per_pair, "-pairs"), (summed, "-sum")].map(|(holds, word)| if holds { word } else { "" });
        f.pad(&format!("top{top_k}-of-{choices}{local}{pairs}{sum}"))
    }
}

impl FromStr for Routes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (rest, summed) = text.strip_suffix("-sum").map_or((text, false), |rest| (rest, true));
            let (rest, x_per_pair) = rest.strip_suffix("-pairs").map_or((rest, false), |rest| (rest, true));
            let (top_k, rest) = rest.strip_prefix("top")?.split_once("-of-")?;
            let (choices, experts) = rest.split_once("-has-").unwrap_or((rest, rest));
            let [top_k, choices, experts] =
                [top_k, choices, experts].map(|it| it.parse().ok().filter(|&it: &u32| it > 0));
            Some(Self { experts: experts?, choices: choices?, top_k: top_k?, x_per_pair, summed })
        };
        parse().filter(|routes| routes.experts <= routes.choices).ok_or_else(|| {
            error!(
                InvalidArgument,
                "{} is no routing; write it as top8-of-128, which -has-16, -pairs and -sum may follow",
                quote(text)
            )
        })
    }
}

/// The addresses that a sort has written.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sorted {
    /// The u32 row of each pair, and the f32 router weight of each row.
    pub rows: usize,
    pub weights: usize,
    /// The table of [`SortedTile`]s for this projection.
    pub tiles: usize,
}

/// What a routed call has beside the operands of its first expert.
#[derive(Clone, Debug)]
pub(crate) struct RoutedCall {
    pub class: Routed,
    /// It has the router's weights only if they multiply this projection's products.
    pub routing: Routing,
    /// The bytes from one expert's bias to the next.
    pub bias_stride: isize,
    pub sorted: Sorted,
}

impl RoutedCall {
    /// The pairs that take the same row of the caller's x.
    pub(crate) fn pairs_per_row(&self) -> usize {
        if self.class.routes.x_per_pair { 1 } else { self.routing.top_k }
    }
}
