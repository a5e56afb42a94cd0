//! Builds a case's operands: on the device for the kernels, and as plain values for the reference.

use fastrand::Rng;
use skinnygemm::internal::Codes;
use skinnygemm::{DType, Device, Result, Scaling, Tensor, View, Weight, WeightRef};

use super::arrangement::{Arrangement, Placement};
use super::case::{Case, Fill};
use crate::data::{self, narrow, normal};
use crate::reference::Values;

/// An operand in a buffer that is NaN everywhere else.
pub(super) struct Placed {
    placement: Placement,
    buffer: Tensor,
}

impl Placed {
    /// Also returns the operand's values in row-major order. `value` is given each element's row-major index.
    fn new(
        shape: &[usize],
        arrangement: Arrangement,
        dtype: DType,
        device: Device,
        mut value: impl FnMut(usize) -> f32,
    ) -> Result<(Self, Vec<f32>)> {
        let placement = arrangement.place(shape);
        let mut buffer = vec![f32::NAN; placement.len];
        placement.places().enumerate().for_each(|(i, place)| buffer[place] = narrow(value(i), dtype));
        let values = placement.places().map(|place| buffer[place]).collect();
        Ok((Self { buffer: data::tensor(&buffer, dtype, &[buffer.len()], device)?, placement }, values))
    }

    pub(super) fn view(&self) -> View<'_> {
        let Placement { shape, strides, offset, .. } = &self.placement;
        self.buffer.strided(shape, strides, *offset).expect("the placement fits its buffer")
    }
}

pub(super) enum TestWeight {
    Borrowed(Placed),
    Owned(Weight),
}

impl TestWeight {
    pub(super) fn as_ref(&self) -> WeightRef<'_> {
        match self {
            TestWeight::Borrowed(placed) => placed.view().into(),
            TestWeight::Owned(weight) => weight.into(),
        }
    }
}

pub(super) struct Built {
    pub x: Placed,
    pub x_values: Vec<f32>,
    pub weight: TestWeight,
    pub weight_values: Values,
    /// With its values broadcast to the result.
    pub bias: Option<(Placed, Vec<f32>)>,
}

fn small_integer(rng: &mut Rng) -> f32 {
    f32::from(rng.i8(-4..=4))
}

fn start_then_ones(start: &[f32], column: usize) -> f32 {
    start.get(column).copied().unwrap_or(1.0)
}

fn random_codes(case: &Case, rng: &mut Rng) -> Codes {
    let (Case { n, k, format, .. }, most) = (case.clone(), (255u32 >> (8 - case.format.element().bits())) as u8);
    let scale_type = format.scale_type().unwrap_or(case.dtype);
    let mut group = || {
        let scale = match case.fill {
            Fill::Random { weight, .. } => {
                narrow(weight * (0.5 + rng.f32()) * if rng.u8(..4) == 0 { -1.0 } else { 1.0 }, scale_type)
            }
            Fill::Integers | Fill::LastTokenNan => [-1.0, 0.5, 1.0, 2.0][rng.usize(..4)],
            Fill::Fixed(_) => return (1.0, if format.is_asymmetric() { 0 } else { most / 2 + 1 }),
        };
        (scale, if format.is_asymmetric() { rng.u8(..=most) } else { most / 2 + 1 })
    };
    let (shared, per_tensor) = (group(), format.scaling() == Some(Scaling::Tensor));
    let (scales, zeros) = (0..n * format.groups(k)).map(|_| if per_tensor { shared } else { group() }).unzip();
    let code = |i| match case.fill {
        Fill::Fixed(fixed) => start_then_ones(fixed.weight, i % k) as u8 + shared.1,
        _ => rng.u8(..) & most,
    };
    Codes { format, n, k, codes: (0..n * k).map(code).collect(), scales, zeros }
}

/// Goes through the public constructor, with signed codes where the format is symmetric.
fn pack(case: &Case, codes: &Codes, device: Device) -> Result<Weight> {
    let Codes { format, n, k, .. } = *codes;
    let grid = if format.scaling() == Some(Scaling::Tensor) { vec![] } else { vec![n, format.groups(k)] };
    let count = grid.iter().product();
    let scales = data::tensor(&codes.scales[..count], format.scale_type().unwrap_or(case.dtype), &grid, Device::Cpu)?;
    let weight = if format.is_asymmetric() {
        Weight::from_codes(View::new(&codes.codes, &[n, k])?, format, &scales)
            .zeros(View::new(&codes.zeros[..count], &grid)?)
            .build()?
    } else {
        let middle = 1 << (format.element().bits() - 1);
        let signed: Vec<i8> = codes.codes.iter().map(|&code| code.wrapping_sub(middle) as i8).collect();
        Weight::from_codes(View::new(&signed, &[n, k])?, format, &scales).build()?
    };
    weight.to_device(device)
}

fn build_weight(case: &Case, device: Device, rng: &mut Rng) -> Result<(TestWeight, Values)> {
    let Some(dtype) = case.format.dense_type() else {
        let codes = random_codes(case, rng);
        return Ok((TestWeight::Owned(pack(case, &codes, device)?), Values::Coded(codes)));
    };
    let (placed, values) =
        Placed::new(&[case.n, case.k], case.borrowed.unwrap_or_default(), dtype, device, |i| match case.fill {
            Fill::Random { weight, .. } => normal(rng) * weight,
            Fill::Integers | Fill::LastTokenNan => small_integer(rng),
            Fill::Fixed(fixed) => start_then_ones(fixed.weight, i % case.k),
        })?;
    let weight = match case.borrowed {
        Some(_) => TestWeight::Borrowed(placed),
        None => TestWeight::Owned(Weight::quantize(placed.view(), case.format)?),
    };
    Ok((weight, Values::Dense(values)))
}

pub(super) fn build(case: &Case, device: Device) -> Result<Built> {
    let rng = &mut Rng::with_seed(case.seed);
    let (x, x_values) = Placed::new(&case.shape_with(case.k), case.x, case.dtype, device, |i| match case.fill {
        Fill::Random { x, .. } => normal(rng) * x,
        Fill::LastTokenNan if i + 1 == case.m() * case.k => f32::NAN,
        Fill::Integers | Fill::LastTokenNan => small_integer(rng),
        Fill::Fixed(fixed) => start_then_ones(fixed.x, i % case.k),
    })?;
    let (weight, weight_values) = build_weight(case, device, rng)?;
    let bias = case.bias.as_ref().map(|bias| {
        let (placed, values) = Placed::new(&bias.shape, bias.arrangement, bias.dtype, device, |_| match case.fill {
            Fill::Random { x, weight } => normal(rng) * x * weight,
            Fill::Integers | Fill::LastTokenNan => small_integer(rng) / 2.0,
            Fill::Fixed(fixed) => fixed.bias,
        })?;
        let shape = case.shape_with(case.n);
        let stretched = |from_last: usize| bias.shape.iter().rev().nth(from_last).is_none_or(|&size| size == 1);
        let broadcast = (0..shape.len()).map(|from_last| u32::from(stretched(from_last)) << from_last).sum();
        Ok((
            placed,
            Arrangement { broadcast, ..Arrangement::default() }.place(&shape).places().map(|i| values[i]).collect(),
        ))
    });
    Ok(Built { x, x_values, weight, weight_values, bias: bias.transpose()? })
}
