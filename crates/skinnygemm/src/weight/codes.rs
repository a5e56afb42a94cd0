//! A quantized weight, unpacked: what every source of weights produces and every layout consumes.

use super::format::{Format, Scaling};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::tensor::{View, filled_vec};
use crate::threads::Pool;

/// `value = (code - zero) * scale`, with unsigned codes, and scales and zero points for each row.
#[derive(Clone, Debug, PartialEq)]
pub struct Codes {
    /// With its scale type.
    pub format: Format,
    /// Rows.
    pub n: usize,
    /// Columns.
    pub k: usize,
    /// `[n, k]`.
    pub codes: Vec<u8>,
    /// `[n, groups]`, each a finite value of the scale type.
    pub scales: Vec<f32>,
    /// `[n, groups]`. All are the middle code in a symmetric format.
    pub zeros: Vec<u8>,
}

impl Codes {
    pub(super) fn blank(format: Format, n: usize, k: usize) -> Result<Self> {
        let groups = n * format.groups(k);
        let (codes, scales) = (filled_vec(0, n * k)?, filled_vec(0.0, groups)?);
        Ok(Self { format, n, k, codes, scales, zeros: filled_vec(format.middle_code(), groups)? })
    }

    pub(super) fn groups(&self) -> usize {
        self.format.groups(self.k)
    }

    /// The exact values of a row.
    pub(super) fn row(&self, row: usize) -> impl Iterator<Item = f64> + '_ {
        let groups = self.codes[row * self.k..][..self.k].chunks(self.format.group_len(self.k));
        groups.zip(row * self.groups()..).flat_map(|(codes, group)| {
            let (zero, scale) = (f64::from(self.zeros[group]), f64::from(self.scales[group]));
            codes.iter().map(move |&code| (f64::from(code) - zero) * scale)
        })
    }

    /// Checks a caller's arrays and brings them to this form.
    pub(super) fn import(
        mut format: Format,
        codes: &View<'_>,
        scales: &View<'_>,
        zeros: Option<&View<'_>>,
    ) -> Result<Self> {
        ensure!(
            format.scaling.is_some(),
            InvalidArgument,
            "{format} has no codes or scales; use quantize for a dense weight"
        );
        let (n, k) = super::matrix_shape("codes", codes)?;
        for (name, view) in [("codes", Some(codes)), ("zeros", zeros)] {
            let dtype = view.map_or(DType::U8, View::dtype);
            ensure!(!dtype.is_float(), InvalidType, "{name} are {dtype}, but {format} needs integers");
        }
        ensure!(scales.dtype.is_float(), InvalidType, "scales are {}; they must be f32, f16 or bf16", scales.dtype);
        ensure!(zeros.is_some() || !format.asymmetric, InvalidArgument, "{format} needs zeros");
        format.asymmetric = zeros.is_some();
        let format = format.for_array(scales.dtype);
        let scale_type = format.scale_type.expect("it was just settled");

        let mut result = Self::blank(format, n, k)?;
        let groups = result.groups();
        for (i, (slot, scale)) in result.scales.iter_mut().zip(read_grid("scales", scales, format, n, k)?).enumerate() {
            let at = || format!("the scale of row {}, group {} is {scale}", i / groups, i % groups);
            ensure!(scale.is_finite(), InvalidArgument, "{}; scales must be finite", at());
            ensure!(
                scale_type.round(scale) == scale,
                InvalidArgument,
                "{}, which {scale_type} cannot hold exactly; convert the scales to {scale_type} first",
                at()
            );
            *slot = scale as f32;
        }

        // Without zero points, codes are signed. With them, both are unsigned unless one of them is negative.
        let zeros = zeros.map(|zeros| read_grid("zeros", zeros, format, n, k)).transpose()?;
        let (middle, most) = (f64::from(format.middle_code()), f64::from(format.middle_code()) * 2.0 - 1.0);
        codes.on_host(|codes| {
            let unsigned = zeros.as_ref().is_some_and(|zeros| {
                let mut negative = zeros.iter().any(|&zero| zero < 0.0);
                (0..n).for_each(|row| codes.scan(row, |_, values| negative |= values.iter().any(|&code| code < 0.0)));
                !negative
            });
            let shift = if unsigned { 0.0 } else { middle };
            let outside = |name: &str, value: f64, row: usize, column: usize| {
                let rule = if zeros.is_some() {
                    "codes and zeros are all signed or all unsigned"
                } else {
                    "without zeros, codes are signed"
                };
                let (low, high) = (0.0 - shift, most - shift);
                error!(
                    InvalidArgument,
                    "{name}[{row}, {column}] is {value}, outside {low} to {high} for {} ({rule})", format.element
                )
            };
            let encode = |value: f64| (0.0..=most).contains(&(value + shift)).then_some((value + shift) as u8);
            for (i, (slot, &zero)) in result.zeros.iter_mut().zip(zeros.iter().flatten()).enumerate() {
                *slot = encode(zero).ok_or_else(|| outside("zeros", zero, i / groups, i % groups))?;
            }
            Pool::get()?.try_each(result.codes.chunks_mut(k.max(1)), |row, slots| {
                let mut first_bad = None;
                codes.scan(row, |first, values| {
                    for (column, (slot, &code)) in (first..).zip(slots[first..].iter_mut().zip(values)) {
                        match encode(code) {
                            Some(code) => *slot = code,
                            None => _ = first_bad.get_or_insert((code, column)),
                        }
                    }
                });
                first_bad.map_or(Ok(()), |(code, column)| Err(outside("codes", code, row, column)))
            })
        })?;
        Ok(result)
    }
}

/// Reads scales or zero points as `[n, groups]`.
fn read_grid(name: &str, view: &View<'_>, format: Format, n: usize, k: usize) -> Result<Vec<f64>> {
    let groups = format.groups(k);
    let (strides, expected) = match (format.scaling, view.shape()) {
        (Some(Scaling::Tensor), [] | [1] | [1, 1]) => (Some([0, 0]), String::new()),
        (Some(Scaling::Tensor), _) => (None, "a single value".into()),
        (_, &[rows]) if rows == n && groups == 1 => (Some([view.strides[0], 0]), String::new()),
        (_, shape) => ((shape == [n, groups]).then(|| [view.strides[0], view.strides[1]]), format!("[{n}, {groups}]")),
    };
    let strides = strides.ok_or_else(|| {
        error!(
            InvalidArgument,
            "{name} have shape {:?}, but {format} codes of shape [{n}, {k}] need {expected}",
            view.shape()
        )
    })?;
    let mut grid = view.clone();
    (grid.shape, grid.strides) = ([n, groups][..].into(), strides[..].into());
    let mut values = filled_vec(0.0, n * groups)?;
    grid.on_host(|grid| {
        values.chunks_mut(groups.max(1)).enumerate().for_each(|(row, values)| grid.read(row, 0, values));
        Ok(())
    })?;
    Ok(values)
}
