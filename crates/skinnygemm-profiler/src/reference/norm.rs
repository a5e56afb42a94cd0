//! The RMS norm. A value next to a tie may round either way, so the products are checked against the library's own
//! normalized x, once that has passed here.

use skinnygemm::internal::decoder::{Action, Normalize, rms_norm};
use skinnygemm::{DType, Device, Error, ErrorKind, Result, Stream, Tensor, View};

use crate::{data, numbers};

/// An operand, and its values.
pub type Given<'a> = (View<'a>, &'a [f32]);

/// The library's normalized x, on the device and as values. Each must be the rounding of a value that is as close to
/// the exact one as a sum in f32 allows.
pub fn checked_norm((x, x_values): Given<'_>, (gain, gains): Given<'_>, eps: f32) -> Result<(Tensor, Vec<f32>)> {
    let (k, dtype, device): (_, DType, Device) = (gains.len(), x.dtype(), x.device());
    let rows = x.shape().iter().rev().skip(1).product();
    let (mut out, stream) = (Tensor::zeros(dtype, &[rows, k.next_multiple_of(8)], device)?, Stream::default_on(device));
    rms_norm(Normalize { x: x.clone(), gain, eps, residual: None, out: out.view_mut() }, Action::Run(&stream, None))?;
    let padded = data::values(&out)?;
    let values: Vec<_> = padded.chunks(k.next_multiple_of(8).max(1)).flat_map(|row| &row[..k]).copied().collect();
    let slack = 2f64.powi(-24) * (12.0 + (k as f64).sqrt() / 4.0);
    for (token, (row, results)) in x_values.chunks(k.max(1)).zip(values.chunks(k.max(1))).enumerate() {
        let squares: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
        let squares = if squares > f32::MAX.into() { f64::INFINITY } else { squares };
        let root = (squares / k as f64 + f64::from(eps)).sqrt();
        for (column, ((&value, &gain), &result)) in row.iter().zip(gains).zip(results).enumerate() {
            let exact = f64::from(value) * f64::from(gain) / root;
            let [a, b] = [1.0 - slack, 1.0 + slack].map(|factor| numbers::round(exact * factor, dtype, false));
            let is_right = (a.min(b)..=a.max(b)).contains(&f64::from(result)) || (exact.is_nan() && result.is_nan());
            if !is_right {
                let message = format!("column {column} of token {token} is normalized to {result}, not {exact}");
                return Err(Error::new(ErrorKind::Driver, message));
            }
        }
    }
    Ok((data::tensor(&values, dtype, x.shape(), device)?, values))
}
