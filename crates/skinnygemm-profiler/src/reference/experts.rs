//! The right answer for one projection of a call on experts.

use skinnygemm::{Activation, DType, Precision};

use super::{Operands, Reference, Sum, Values};

/// The operands of a projection. A pair is one token and one of its `top_k` choices.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    /// N and K of each expert.
    pub sizes: [usize; 2],
    /// The choices of each token.
    pub top_k: usize,
    /// Row-major, with a row for each pair if `x_per_pair`, and otherwise for each token.
    pub x: &'a [f32],
    /// See `x`.
    pub x_per_pair: bool,
    /// Each expert's weight. Those that no pair has are not read.
    pub stack: &'a [&'a Values],
    /// The expert of each pair, if it has one.
    pub experts: &'a [Option<usize>],
    /// The router's weight of each pair. It multiplies the result if that is `summed`, and otherwise x.
    pub weights: Option<&'a [f32]>,
    /// `[E, N]`.
    pub bias: Option<&'a [f32]>,
    /// The activation.
    pub activation: Option<Activation>,
    /// The number of tokens, and a row-major residual if there is one, where the pairs of each token are added up.
    pub summed: Option<(usize, Option<&'a [f32]>)>,
}

/// What rounding a value to `dtype` can change it by.
fn rounding_error(value: f64, dtype: DType) -> f64 {
    if dtype == DType::F16 { value.abs() * 2f64.powi(-11) + 2f64.powi(-25) } else { value.abs() * 2f64.powi(-8) }
}

impl Projection<'_> {
    fn weight(&self, pair: usize) -> f32 {
        self.weights.map_or(1.0, |weights| weights[pair])
    }

    /// `[outputs, pairs]` results of one expert for some of its pairs. Where they are summed, the bias comes later.
    fn of_expert(&self, expert: usize, pairs: &[usize], precision: Precision) -> Vec<Sum> {
        let [n, k] = self.sizes;
        let row = |&pair: &usize| {
            let factor = if self.summed.is_some() { 1.0 } else { self.weight(pair) };
            self.x[if self.x_per_pair { pair } else { pair / self.top_k } * k..][..k].iter().map(move |x| x * factor)
        };
        let x = Vec::from_iter(pairs.iter().flat_map(row));
        let bias = self.bias.filter(|_| self.summed.is_none()).map(|bias| bias[expert * n..][..n].repeat(pairs.len()));
        let plain = Operands::new([pairs.len(), n, k], &x, self.stack[expert]);
        Reference::new(
            Operands { bias: bias.as_deref(), activation: self.activation, ..plain },
            precision.weight_rounded_to,
        )
        .sums
    }

    /// A pair's weighted term of a sum over experts.
    fn term(&self, products: Sum, pair: usize, bias: f64, precision: Precision) -> Sum {
        let weight = f64::from(self.weight(pair));
        let slack = precision.terms_rounded_to.map_or(0.0, |dtype| rounding_error(products.value * weight, dtype));
        Sum { value: (products.value + bias) * weight, reach: (products.reach + bias.abs()) * weight.abs(), slack }
    }
}

impl Reference {
    /// Its result has a row for each pair, or for each token where those are summed.
    pub fn of_projection(it: Projection<'_>, precision: Precision) -> Self {
        let ([n, k], pairs) = (it.sizes, it.experts.len());
        let (rows, outputs) = (
            it.summed.map_or(pairs, |(tokens, _)| tokens),
            n / if it.activation.is_some_and(Activation::is_gated) { 2 } else { 1 },
        );
        let mut sums = vec![Sum::default(); outputs * rows];
        for expert in 0..it.stack.len() {
            let own = Vec::from_iter((0..pairs).filter(|&pair| it.experts[pair] == Some(expert)));
            let results = if own.is_empty() { Vec::new() } else { it.of_expert(expert, &own, precision) };
            for (i, result) in results.into_iter().enumerate() {
                let (column, pair) = (i / own.len(), own[i % own.len()]);
                if it.summed.is_some() {
                    let bias = it.bias.map_or(0.0, |bias| bias[expert * n + column].into());
                    sums[column * rows + pair / it.top_k].add(it.term(result, pair, bias, precision));
                } else {
                    sums[column * rows + pair] = result;
                }
            }
        }
        for (i, &addend) in it.summed.and_then(|(_, residual)| residual).unwrap_or_default().iter().enumerate() {
            sums[i % outputs * rows + i / outputs].add(Sum {
                value: addend.into(),
                reach: addend.abs().into(),
                slack: 0.0,
            });
        }
        Self { sizes: [rows, outputs, k + it.summed.map_or(0, |_| it.top_k)], sums }
    }
}

impl Sum {
    fn add(&mut self, term: Self) {
        *self = Self { value: self.value + term.value, reach: self.reach + term.reach, slack: self.slack + term.slack };
    }
}
