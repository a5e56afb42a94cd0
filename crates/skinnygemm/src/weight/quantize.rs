//! Rounds floats to the nearest code, with scales from each group's range.

use super::codes::Codes;
use super::format::{Format, Scaling};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::tensor::{HostView, filled_vec};
use crate::threads::Pool;

/// The least and greatest of some values and zero, so that zero always has a code.
#[derive(Clone, Copy, Default)]
struct Range {
    low: f64,
    high: f64,
}

impl Range {
    fn with(self, value: f64) -> Self {
        Self {
            low: if value < self.low { value } else { self.low },
            high: if value > self.high { value } else { self.high },
        }
    }

    /// The scale and zero point. The scale is rounded up, so no value is clipped and each is within half a step.
    fn grid(self, format: Format, scale_type: DType) -> Result<(f64, f64)> {
        let middle = f64::from(format.middle_code());
        let step = match format.asymmetric {
            true => (self.high - self.low) / (2.0 * middle - 1.0),
            false => f64::max(self.high / (middle - 1.0), self.low.abs() / middle),
        };
        let scale = scale_type.round_up(step);
        ensure!(
            scale.is_finite(),
            InvalidArgument,
            "values from {:e} to {:e} need a scale beyond the range of {scale_type}",
            self.low,
            self.high
        );
        Ok((scale, if format.asymmetric && scale > 0.0 { (self.low.abs() / scale).round_ties_even() } else { middle }))
    }
}

fn read_finite(array: HostView<'_>, row: usize, k: usize) -> Result<Vec<f64>> {
    let mut values = filled_vec(0.0, k)?;
    array.read(row, 0, &mut values);
    let bad = values.iter().position(|value| !value.is_finite());
    let column = bad.unwrap_or_default();
    ensure!(
        bad.is_none(),
        InvalidArgument,
        "array[{row}, {column}] is {}; only finite values can be quantized",
        values[column]
    );
    Ok(values)
}

fn range_of(values: &[f64]) -> Range {
    values.iter().copied().fold(Range::default(), Range::with)
}

/// `array` is `[n, k]` of `dtype`.
pub(super) fn quantize(array: HostView<'_>, dtype: DType, n: usize, k: usize, format: Format) -> Result<Codes> {
    let format = format.for_array(dtype);
    let scale_type = format.scale_type.expect("it was just settled");
    let (pool, mut result) = (Pool::get()?, Codes::blank(format, n, k)?);
    let mut whole = None;
    if format.scaling == Some(Scaling::Tensor) {
        let mut ranges = filled_vec(Range::default(), n)?;
        pool.try_each(ranges.iter_mut(), |row, range| {
            read_finite(array, row, k).map(|values| *range = range_of(&values))
        })?;
        whole = Some(ranges.iter().fold(Range::default(), |all, row| all.with(row.low).with(row.high)));
    }

    let (groups, group_len, most) =
        (result.groups().max(1), format.group_len(k), f64::from(format.middle_code()) * 2.0 - 1.0);
    let rows =
        result.codes.chunks_mut(k.max(1)).zip(result.scales.chunks_mut(groups).zip(result.zeros.chunks_mut(groups)));
    pool.try_each(rows, |row, (codes, (scales, zeros))| {
        let values = read_finite(array, row, k)?;
        for (group, (values, codes)) in values.chunks(group_len).zip(codes.chunks_mut(group_len)).enumerate() {
            let (scale, zero) = whole.unwrap_or_else(|| range_of(values)).grid(format, scale_type)?;
            (scales[group], zeros[group]) = (scale as f32, zero as u8);
            let divisor = if scale > 0.0 { scale } else { 1.0 };
            // Adding 1.5 × 2⁵² rounds to the nearest integer, ties to even, and leaves it in the low bits.
            const ROUNDER: f64 = (3u64 << 51) as f64;
            for (code, value) in codes.iter_mut().zip(values) {
                *code = ((value / divisor).clamp(-zero, most - zero) + ROUNDER + zero).to_bits() as u8;
            }
        }
        Ok(())
    })?;
    Ok(result)
}
