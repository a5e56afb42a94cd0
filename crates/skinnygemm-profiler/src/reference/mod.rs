//! The right answer, from plain f64 loops over unpacked codes, and how far a result may be from it.
//!
//! It shares no code with the kernels, not even the rounding.

mod experts;
pub(crate) mod norm;

use std::f64::consts::{PI, SQRT_2};
use std::fmt;

use skinnygemm::internal::unpacked::{self, Codes};
use skinnygemm::{Activation, DType, Precision, Swiglu, Weight};

pub use self::experts::Projection;
use crate::coding::Coding;
use crate::numbers;

/// Half the distance from 1 to the next f32.
const UNIT: f64 = 1.0 / (1 << 24) as f64;
/// With this many outputs that 16 bits cannot hold, it is no accident if none of them has more.
const ENOUGH_WITNESSES: usize = 8;

/// One output, and one more for each so many, may lie between the two bounds of FP8 instructions.
const OUTPUTS_FOR_AN_OUTLIER: usize = 100_000;

/// The error of an output, as shares of its reach.
#[derive(Clone, Copy, Default)]
struct Bounds {
    always: f64,
    /// For all but a few outliers.
    usually: f64,
    underflow: f64,
}

/// What FP8 instructions can lose at worst, and what they do lose on products of both signs, as shares of the reach.
///
/// One instruction aligns 32 products and the sum so far to the largest of them, cuts each after 13 bits of fraction,
/// and cuts their sum likewise. Four of them make a run of 128 terms, so it has 136 cuts, each of less than 2⁻¹³ of the
/// run's Σ|products|. Over all runs that sum is at most √K · ‖products‖₂, which is at most √K · reach / 2.
///
/// Cuts go toward zero, so those of the two signs mostly cancel. The second figure tells a sound kernel from one with a
/// small fault in many outputs, which the first cannot.
fn fp8_errors(k: f64) -> [f64; 2] {
    [136.0 * 2f64.powi(-13) * k.sqrt() / 2.0, 2f64.powi(-10)]
}

/// The exact values of a weight.
pub enum Values {
    /// Row-major.
    Dense(Vec<f32>),
    /// Unpacked.
    Coded(Box<Codes>),
}

impl Values {
    /// Reads a packed weight back.
    pub fn of(weight: &Weight) -> skinnygemm::Result<Self> {
        unpacked::unpack(weight)?
            .map_or_else(|| weight.dequantize().map(Values::Dense), |codes| Ok(Values::Coded(codes.into())))
    }

    /// The `k` values of a row before its global scale, the offset that each includes, and that scale.
    fn row(&self, row: usize, k: usize) -> (Vec<f64>, Vec<f64>, f64) {
        let from = match self {
            Values::Dense(values) => {
                return (values[row * k..][..k].iter().map(|&it| it.into()).collect(), vec![], 1.0);
            }
            Values::Coded(codes) => codes,
        };
        let Codes { format, groups, codes, zeros, globals, group_index, .. } = &**from;
        let steps = Coding::of(format.element()).values();
        let in_order = (0..).flat_map(|group| std::iter::repeat_n(group, format.group_len(k)));
        let places = group_index.iter().map(|&group| group as usize).chain(in_order).take(k);
        let (supers, super_len) = (format.super_groups(k), format.super_group_size().unwrap_or(1));
        let of_group = |group: usize| {
            let (i, multiplier) = (row * groups + group, row * supers + group * format.group_len(k) / super_len);
            let times = |value: f32, by: &[f32]| f64::from(value) * by.get(multiplier).map_or(1.0, |&it| it.into());
            let (zero, scale) = (f64::from(zeros[i]), times(from.scales[i], &from.super_scales));
            match from.offsets.get(i).map(|&it| times(it, &from.super_offsets)) {
                Some(real) if format.zero_type().is_some() => [zero, scale, (zero - real) * scale],
                offset => [zero, scale, offset.unwrap_or(0.0)],
            }
        };
        let grid: Vec<_> = (0..*groups).map(of_group).collect();
        let own = places.clone().take_while(|_| !from.offsets.is_empty()).map(|group| grid[group][2]).collect();
        let value = |(group, &code): (usize, &u8)| {
            let [zero, scale, offset] = grid[group];
            (steps[usize::from(code)] - zero) * scale + offset
        };
        (places.zip(&codes[row * k..]).map(value).collect(), own, globals.get(row).map_or(1.0, |&global| global.into()))
    }
}

/// Rounds as the output of `linear` is rounded.
pub fn round_to(value: f64, dtype: DType) -> f64 {
    numbers::round(value, dtype, true)
}

/// The operands of `(activation(x [m, k] · weight [n, k]ᵀ · weight_scale [n] + bias [m, n]) + residual) · out_scale`.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    /// M, N and K.
    pub sizes: [usize; 3],
    /// Row-major.
    pub x: &'a [f32],
    /// The weight.
    pub weight: &'a Values,
    /// Row-major, already broadcast.
    pub bias: Option<&'a [f32]>,
    /// The activation.
    pub activation: Option<Activation>,
    /// Row-major, already broadcast to the result.
    pub residual: Option<&'a [f32]>,
    /// For each row of the weight.
    pub weight_scale: Option<&'a [f32]>,
    /// 1 for none.
    pub out_scale: f32,
}

impl<'a> Operands<'a> {
    /// With no epilogue.
    pub fn new(sizes: [usize; 3], x: &'a [f32], weight: &'a Values) -> Self {
        Self { sizes, x, weight, bias: None, activation: None, residual: None, weight_scale: None, out_scale: 1.0 }
    }
}

#[derive(Clone, Copy, Default)]
struct Sum {
    value: f64,
    /// The size that partial sums reach, in whatever order the terms are added.
    reach: f64,
    /// What a rounding that the plan names may add to the error.
    slack: f64,
}

impl Sum {
    /// No slope of these functions is above 1.13, and no value above its argument, which pays for their own rounding.
    fn activated(self, activation: Activation) -> Self {
        let x = self.value;
        let value = match activation {
            Activation::Relu if x < 0.0 => 0.0,
            Activation::Relu => x,
            Activation::Gelu | Activation::GeGlu => x * (1.0 + libm::erf(x / SQRT_2)) / 2.0,
            Activation::GeluTanh | Activation::GeGluTanh => {
                x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0
            }
            Activation::Silu | Activation::SwiGlu => x * (1.0 + (x / 2.0).tanh()) / 2.0,
            Activation::Relu2 => {
                let value = if x < 0.0 { 0.0 } else { x * x };
                return Self { value, reach: 2.0 * x.abs() * self.reach + value, ..self };
            }
            Activation::SwiGluWith(Swiglu { alpha, limit, .. }) => {
                let x = limit.map(f64::from).filter(|&limit| x > limit).unwrap_or(x);
                x * (1.0 + (f64::from(alpha) * x / 2.0).tanh()) / 2.0
            }
            other => panic!("the reference does not know {other}"),
        };
        Self { value, reach: 1.13 * self.reach + x.abs(), ..self }
    }

    /// What a gate multiplies.
    fn as_partner(self, activation: Activation) -> Self {
        let Activation::SwiGluWith(Swiglu { beta, limit, .. }) = activation else { return self };
        let limit = limit.map_or(f64::INFINITY, f64::from);
        Self {
            value: self.value.clamp(-limit, limit) + f64::from(beta),
            reach: self.reach + f64::from(beta.abs()),
            ..self
        }
    }

    fn times(self, other: Self) -> Self {
        let value = self.value * other.value;
        Self { value, reach: self.reach * other.value.abs() + other.reach * self.value.abs(), ..self }
    }
}

/// Takes `[n, m]` sums from the activation to the rounding.
fn conclude(mut sums: Vec<Sum>, operands: &Operands<'_>) -> Vec<Sum> {
    let (m, out_scale) = (operands.sizes[0], f64::from(operands.out_scale));
    if let Some(Activation::SwiGluWith(Swiglu { interleaved: true, .. })) = operands.activation {
        let half = |first| sums.chunks(m.max(1)).skip(first).step_by(2).flatten().copied();
        sums = half(0).chain(half(1)).collect();
    }
    let rest = sums.split_off(sums.len() / if operands.activation.is_some_and(Activation::is_gated) { 2 } else { 1 });
    let outputs = sums.len() / m.max(1);
    for (i, sum) in sums.iter_mut().enumerate() {
        let gate = operands.activation.map_or(*sum, |activation| sum.activated(activation));
        let partner = rest.get(i).zip(operands.activation).map(|(other, activation)| other.as_partner(activation));
        let Sum { value, reach, slack } = partner.map_or(gate, |other| gate.times(other));
        let residual = operands.residual.map_or(0.0, |residual| residual[i % m * outputs + i / m].into());
        *sum = Sum { value: (value + residual) * out_scale, reach: (reach + residual.abs()) * out_scale.abs(), slack };
    }
    sums
}

fn dot(x: &[f32], weights: &[f64]) -> Sum {
    // Four running sums only so that the loop vectorizes.
    let (mut sums, mut squares) = ([0.0; 4], [0.0; 4]);
    let mut add = |x: &[f32], weights: &[f64]| {
        for (lane, (&x, weight)) in x.iter().zip(weights).enumerate() {
            let term = f64::from(x) * weight;
            (sums[lane], squares[lane]) = (sums[lane] + term, squares[lane] + term * term);
        }
    };
    let ((x, x_rest), (weights, weights_rest)) = (x.as_chunks::<4>(), weights.as_chunks::<4>());
    x.iter().zip(weights).for_each(|(x, weights)| add(x, weights));
    add(x_rest, weights_rest);
    let value: f64 = sums.iter().sum();
    Sum { value, reach: value.abs() + 2.0 * squares.iter().sum::<f64>().sqrt(), slack: 0.0 }
}

/// Why a result is wrong.
#[derive(Clone, Debug)]
pub struct Mismatch(String);

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The exact result of a call.
#[derive(Clone)]
pub struct Reference {
    /// M, the columns of the result, and K.
    sizes: [usize; 3],
    /// `[n, m]`.
    sums: Vec<Sum>,
}

impl Reference {
    /// Where the plan rounds each weight to 16 bits, so does this, which keeps the bound as tight as for other plans.
    pub fn new(operands: Operands<'_>, weight_rounded_to: Option<DType>) -> Self {
        let Operands { sizes: [m, n, k], x, weight, bias, weight_scale, .. } = operands;
        let mut sums = vec![Sum::default(); n * m];
        let work = |first_row: usize, sums: &mut [Sum]| {
            for (row, sums) in (first_row..).zip(sums.chunks_mut(m)) {
                let (mut weights, offsets, global) = weight.row(row, k);
                let scale = global * weight_scale.map_or(1.0, |it| it[row].into());
                weight_rounded_to
                    .inspect(|&dtype| weights.iter_mut().for_each(|value| *value = round_to(*value, dtype)));
                for (token, sum) in sums.iter_mut().enumerate() {
                    let Sum { value, reach, slack } = dot(&x[token * k..][..k], &weights);
                    let bias = bias.map_or(0.0, |bias| bias[token * n + row].into());
                    // The products with the offsets may be summed apart from the rest.
                    let reach = reach + 2.0 * dot(&x[token * k..][..offsets.len()], &offsets).reach;
                    *sum = Sum { value: value * scale + bias, reach: reach * scale.abs() + bias.abs(), slack };
                }
            }
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(1 + m * n * k / 10_000_000);
        std::thread::scope(|scope| {
            let rows = n.div_ceil(threads);
            for (i, sums) in sums.chunks_mut((rows * m).max(1)).enumerate() {
                scope.spawn(move || work(i * rows, sums));
            }
        });
        let sums = conclude(sums, &operands);
        Self { sizes: [m, sums.len() / m.max(1), k], sums }
    }

    /// Checks a row-major result of type `dtype`, and returns its relative error in the 2-norm.
    ///
    /// Each element must be the rounding of a value within the error of an f32 sum. That error grows with √K where
    /// additions round to nearest, and with K on tensor cores, which truncate. FP8 instructions have
    /// two bounds of their own.
    pub fn check(&self, actual: &[f32], dtype: DType, precision: Precision) -> Result<f64, Mismatch> {
        self.check_within(actual, &[], dtype, self.bounds(precision))
    }

    /// As [`check`](Self::check), for the outputs that differ from some that have `passed` it.
    pub fn check_changes(
        &self,
        actual: &[f32],
        passed: &[f32],
        dtype: DType,
        precision: Precision,
    ) -> Result<(), Mismatch> {
        self.check_within(actual, passed, dtype, self.bounds(precision)).map(drop)
    }

    fn bounds(&self, precision: Precision) -> Bounds {
        let k = self.sizes[2] as f64;
        let of_f32 = UNIT * (8.0 + 2.0 * k.sqrt() + if precision.tensor_cores { k / 4.0 } else { 0.0 });
        let [always, usually] = if precision.short_fp8_sums { fp8_errors(k) } else { [0.0; 2] }.map(|it| it + of_f32);
        Bounds { always, usually, underflow: (k + 1.0) * f64::from(f32::from_bits(1)) }
    }

    /// As [`check`](Self::check), for operands whose partial sums are all exact in f32: there is one right answer.
    pub fn check_exact(&self, actual: &[f32], dtype: DType) -> Result<f64, Mismatch> {
        self.check_within(actual, &[], dtype, Bounds::default())
    }

    fn check_within(&self, actual: &[f32], passed: &[f32], dtype: DType, bounds: Bounds) -> Result<f64, Mismatch> {
        let [m, n, _] = self.sizes;
        assert_eq!(actual.len(), m * n);
        let is_short = |value: f64| round_to(value, DType::F16) == value || round_to(value, DType::BF16) == value;
        let (mut wrong, mut worst, mut squares) = (0, (-1.0, String::new()), [0.0; 2]);
        let (mut witnesses, mut any_long, mut is_any_impossible) = (0, false, false);
        for (i, &got) in actual.iter().enumerate().filter(|&(i, got)| passed.get(i) != Some(got)) {
            let (got, sum) = (f64::from(got), self.sums[i % n * m + i / n]);
            let ends = |share: f64| {
                let bound = if share == 0.0 { 0.0 } else { share * sum.reach + sum.slack + bounds.underflow };
                [-1.0, 1.0].map(|side| round_to(sum.value + side * bound, dtype))
            };
            let is_within = |[low, high]: [f64; 2]| (low..=high).contains(&got) || got.is_nan() && sum.value.is_nan();
            let usual @ [low, high] = ends(bounds.usually);
            if !is_within(usual) {
                (wrong, is_any_impossible) = (wrong + 1, is_any_impossible || !is_within(ends(bounds.always)));
                let miss = if got.is_nan() || sum.value.is_nan() { f64::INFINITY } else { (got - sum.value).abs() };
                if miss > worst.0 {
                    worst = (
                        miss,
                        format!("y[{}, {}] is {got}, not {} (allowed: {low} to {high})", i / n, i % n, sum.value),
                    );
                }
            } else if got.is_finite() {
                squares = [squares[0] + (got - sum.value).powi(2), squares[1] + sum.value.powi(2)];
                witnesses += usize::from(!is_short(round_to(sum.value, DType::F32)));
                any_long |= !is_short(got);
            }
        }
        if is_any_impossible || wrong > 1 + m * n / OUTPUTS_FOR_AN_OUTLIER {
            return Err(Mismatch(format!("{wrong} of {} outputs are wrong; the worst: {}", m * n, worst.1)));
        }
        // For a very long K the bound alone is wider than a step of f16.
        if dtype == DType::F32 && witnesses >= ENOUGH_WITNESSES && !any_long {
            return Err(Mismatch("the f32 outputs all fit 16 bits, so they were rounded on the way".into()));
        }
        Ok(if squares[1] > 0.0 { (squares[0] / squares[1]).sqrt() } else { 0.0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::{narrow, normal_values};

    /// A reference, and its result rounded to f32.
    fn example(k: usize) -> (Reference, Vec<f32>) {
        let (x, weight) =
            (normal_values(k, 1.0, DType::BF16, 1), Values::Dense(normal_values(16 * k, 1.0, DType::BF16, 2)));
        let reference = Reference::new(Operands::new([1, 16, k], &x, &weight), None);
        let right = reference.sums.iter().map(|sum| sum.value as f32).collect();
        (reference, right)
    }

    fn loosest() -> Precision {
        let mut precision = Precision::default();
        precision.tensor_cores = true;
        precision
    }

    #[test]
    fn a_late_cast_fails_for_every_k() {
        for k in [8, 4096, 1 << 17] {
            let (reference, right) = example(k);
            assert!(reference.check(&right, DType::F32, loosest()).unwrap() < 1e-7);
            for dtype in [DType::F16, DType::BF16] {
                let late: Vec<_> = right.iter().map(|&value| narrow(value, dtype)).collect();
                assert!(reference.check(&late, DType::F32, loosest()).is_err(), "K = {k}, {dtype}");
                assert!(reference.check(&late, dtype, loosest()).is_ok(), "K = {k}, {dtype}");
            }
        }
    }

    #[test]
    fn one_wrong_or_unwritten_element_fails() {
        let (reference, right) = example(4096);
        for wrong in [right[5] + 0.1, f32::NAN, f32::INFINITY] {
            let mut actual = right.clone();
            actual[5] = wrong;
            assert!(reference.check(&actual, DType::F32, loosest()).unwrap_err().0.contains("y[0, 5]"));
        }
    }

    /// A sum as Hopper's FP8 instructions make it, with runs of 128 terms added in f32.
    fn truncating_sum(products: &[f64]) -> f32 {
        let cut = |value: f64, largest: f64| {
            let unit = if largest == 0.0 { 1.0 } else { (largest.abs().log2().floor() - 13.0).exp2() };
            (value / unit).trunc() * unit
        };
        let instruction = |sum: f64, terms: &[f64]| {
            let largest = terms.iter().fold(sum.abs(), |most, term| most.max(term.abs()));
            let sum = terms.iter().chain([&sum]).map(|&term| cut(term, largest)).sum();
            cut(sum, sum)
        };
        products.chunks(128).map(|run| run.chunks(32).fold(0.0, instruction) as f32).sum()
    }

    #[test]
    fn truncation_passes_as_fp8_and_a_lost_term_does_not() {
        let mut precision = loosest();
        precision.short_fp8_sums = true;
        for (n, k) in [(20_000, 128), (500, 4096)] {
            let (x, weights) = (normal_values(k, 30.0, DType::E4M3FN, 1), normal_values(n * k, 30.0, DType::E4M3FN, 2));
            let sums = |skipped: usize| -> Vec<f32> {
                let products = |row: &[f32]| Vec::from_iter(row.iter().zip(&x).map(|(w, x)| f64::from(w * x)));
                weights.chunks(k).map(|row| truncating_sum(&products(row)[..k - skipped])).collect()
            };
            let reference = Reference::new(Operands::new([1, n, k], &x, &Values::Dense(weights.clone())), None);
            let (right, short) = (sums(0), sums(1));
            reference.check(&right, DType::F32, precision).unwrap();
            assert!(reference.check(&right, DType::F32, loosest()).is_err());
            for wrong in [short.clone(), [&short[..16], &right[16..]].concat(), [&[f32::NAN], &right[1..]].concat()] {
                assert!(reference.check(&wrong, DType::F32, precision).is_err(), "K = {k}");
            }
        }
    }

    #[test]
    fn the_worst_case_of_truncation_passes() {
        let mut precision = loosest();
        precision.short_fp8_sums = true;
        // Each small product is just below the last bit that the large one leaves.
        let x: Vec<_> = (0..128).map(|i| if i == 0 { 256.0 } else { 2.75 }).collect();
        let reference = Reference::new(Operands::new([1, 1, 128], &x, &Values::Dense(x.clone())), None);
        let sum = truncating_sum(&Vec::from_iter(x.iter().map(|&x| f64::from(x * x))));
        assert_eq!(sum, 65536.0);
        reference.check(&[sum], DType::F32, precision).unwrap();
    }

    #[test]
    fn rounding_agrees_with_the_half_crate() {
        for bits in (0..u32::MAX).step_by(0x1000).flat_map(|bits| [bits, bits + 1]) {
            let value = f32::from_bits(bits);
            for dtype in [DType::F32, DType::F16, DType::BF16].into_iter().filter(|_| !value.is_nan()) {
                assert_eq!(round_to(value.into(), dtype), f64::from(narrow(value, dtype)), "{value:e} to {dtype}");
            }
        }
    }
}
