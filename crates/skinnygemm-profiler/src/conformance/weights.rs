//! The codes of a case's weight, and their way through the public constructor.

use fastrand::Rng;
use skinnygemm::internal::planning;
use skinnygemm::internal::unpacked::Codes;
use skinnygemm::{DType, Device, Result, Scaling, View, Weight};

use super::case::{Case, Fill, small_integer, start_then_ones};
use super::guarded::pick;
use crate::coding::Coding;
use crate::data::{self, narrow, normal};

pub(super) fn random_codes(case: &Case, rng: &mut Rng) -> Codes {
    let (n, k, format) = (case.n, case.k, planning::format_for(case.format, case.dtype));
    let coding = Coding::of(format.element());
    let (most, scale_type) = (255u8 >> (8 - format.element().bits()), format.scale_type().expect("it is settled"));
    let middle = coding.middle();
    let groups = format.groups(k) + usize::from(format.is_act_order());
    let (has_supers, offset_type) = (format.super_group_size().is_some(), format.offset_type().or(format.zero_type()));
    let mut group = || {
        let (scale, offset) = match case.fill {
            Fill::Random { .. } if has_supers => (rng.i8(..).into(), rng.i8(..).into()),
            Fill::Integers | Fill::LastTokenNan if has_supers => (pick(rng, &[-1.0, 1.0, 2.0]), small_integer(rng)),
            Fill::Random { weight, .. } if format.zero_type().is_some() => {
                (weight * normal(rng), rng.f32() * f32::from(most))
            }
            Fill::Random { weight, .. } => {
                let size = weight * coding.usual_scale();
                (size * (0.5 + rng.f32()) * if rng.u8(..4) == 0 { -1.0 } else { 1.0 }, weight * normal(rng))
            }
            Fill::Integers | Fill::LastTokenNan => (pick(rng, &[-1.0, 0.5, 1.0, 2.0]), small_integer(rng) / 2.0),
            Fill::Fixed(_) => return (case.fixed_scales[0], (if format.is_asymmetric() { 0 } else { middle }, 0.0)),
        };
        let zero = if format.is_asymmetric() { rng.u8(..=most) } else { middle };
        (narrow(scale, scale_type), (zero, narrow(offset, offset_type.unwrap_or(DType::F32))))
    };
    let blocks: Vec<_> = (0..n.div_ceil(format.rows_per_scale()) * groups).map(|_| group()).collect();
    let (scales, (zeros, mut offsets)): (_, (Vec<_>, Vec<_>)) =
        (0..n * groups).map(|i| blocks[i / groups / format.rows_per_scale() * groups + i % groups]).unzip();
    offsets.truncate(offset_type.map_or(0, |_| offsets.len()));
    let mut multiplier = |_| match case.fill {
        Fill::Random { weight, .. } => narrow(weight / 64.0 * normal(rng), DType::F16),
        _ => pick(rng, &[-1.0, 0.5, 1.0]),
    };
    let super_scales: Vec<_> = (0..n * format.super_groups(k)).map(&mut multiplier).collect();
    let super_offsets = (0..offset_type.map_or(0, |_| super_scales.len())).map(multiplier).collect();

    let values = coding.values();
    let every: Vec<u8> = (0..=most).filter(|&code| values[usize::from(code)].is_finite()).collect();
    let code = |i| match case.fill {
        Fill::Fixed(fixed) => coding.code(start_then_ones(fixed.weight, i % k), zeros[0]),
        Fill::Integers | Fill::LastTokenNan if !coding.is_whole() => coding.code(small_integer(rng), middle),
        _ if case.every_code => every[(i + i / k) % every.len()],
        _ => pick(rng, &every),
    };
    let codes = (0..n * k).map(code).collect();
    let global = |_| match case.fill {
        Fill::Random { .. } => 0.3 + rng.f32(),
        Fill::Fixed(_) => case.fixed_scales[1],
        _ => pick(rng, &[0.5, 1.0, -2.0]),
    };
    let globals = (0..if format.has_global_scale() { n } else { 0 }).map(global).collect();
    // Groups of unequal sizes.
    let group_of = |_| rng.u32(..groups as u32).min(rng.u32(..groups as u32));
    let group_index = (0..if format.is_act_order() { k } else { 0 }).map(group_of).collect();
    Codes { format, n, k, groups, codes, scales, zeros, offsets, super_scales, super_offsets, globals, group_index }
}

/// One value of `[n, groups]` for each that the format has.
fn grid<T: Copy>(codes: &Codes, values: &[T]) -> Vec<T> {
    values.chunks(codes.groups.max(1)).step_by(codes.format.rows_per_scale()).flatten().copied().collect()
}

/// Codes are signed where an integer format is symmetric.
pub(super) fn pack(codes: &Codes, device: Device) -> Result<Weight> {
    let Codes { format, n, k, groups, .. } = *codes;
    let is_single = format.scaling() == Some(Scaling::Tensor);
    let shape = if is_single { vec![] } else { vec![n.div_ceil(format.rows_per_scale()), groups] };
    let floats = |values: &[f32], dtype: Option<DType>| {
        dtype.map(|dtype| data::tensor(&grid(codes, values), dtype, &shape, Device::Cpu)).transpose()
    };
    let scales = floats(&codes.scales, format.scale_type())?.expect("codes have scales");
    let (zeros, offsets) =
        (grid(codes, &codes.zeros), floats(&codes.offsets, format.offset_type().or(format.zero_type()))?);
    let coding = Coding::of(format.element());
    let signed: Vec<i8> = codes.codes.iter().map(|&code| code.wrapping_sub(coding.middle()) as i8).collect();
    let is_signed = coding.is_signed() && !format.is_asymmetric() && format.zero_type().is_none();
    let view = if is_signed { View::new(&signed, &[n, k])? } else { View::new(&codes.codes, &[n, k])? };

    let mut builder = Weight::from_codes(view, format, &scales);
    if format.is_asymmetric() {
        builder = builder.zeros(View::new(&zeros, &shape)?);
    }
    if let Some(offsets) = &offsets {
        builder = if format.zero_type().is_some() { builder.zeros(offsets) } else { builder.offsets(offsets) };
    }
    if format.super_group_size().is_some() {
        let shape = [n, format.super_groups(k)];
        builder = builder.super_scales(View::new(&codes.super_scales, &shape)?);
        if offsets.is_some() {
            builder = builder.super_offsets(View::new(&codes.super_offsets, &shape)?);
        }
    }
    if format.has_global_scale() {
        builder = builder.global_scale(View::new(&codes.globals, &[n])?);
    }
    if format.is_act_order() {
        builder = builder.group_index(View::new(&codes.group_index, &[k])?);
    }
    builder.build()?.to_device(device)
}
