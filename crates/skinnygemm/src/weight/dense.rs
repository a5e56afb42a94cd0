//! Weights that are plain floats.

use std::ops::Range;

use super::codes::Outline;
use super::format::Format;
use super::{Packing, Placement, Weight};
use crate::driver::Access;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::tensor::{Buffer, HostView, filled_vec};
use crate::threads::Pool;

/// Rows that one task writes.
const TASK_ROWS: usize = 32;

/// `fill` is given each row, on any thread.
pub(super) fn assemble(
    outline: &Outline,
    place: Placement,
    fill: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
) -> Result<Weight> {
    let &Outline { format, n, k, .. } = outline;
    let packing = Packing::new(format, [n, k], place.style()?);
    let layout = packing.buffer_layout();
    let (pitch, len) = (layout.pitch.max(1), k * format.word_bits() / 8);
    let buffer = Buffer::build(layout.bytes(), place.home, Access::Constant, |bytes| {
        Pool::get()?.try_each(bytes.chunks_mut(TASK_ROWS * pitch), |task, rows| {
            (task * TASK_ROWS..).zip(rows.chunks_mut(pitch)).try_for_each(|(row, to)| fill(row, &mut to[..len]))
        })
    })?;
    Ok(Weight::owning(packing, buffer))
}

/// Rounds each value of an array of `from` once.
pub(super) fn convert(array: HostView<'_>, from: DType, outline: &Outline, place: Placement) -> Result<Weight> {
    let dtype = outline.format.dense_type().expect("the format is dense");
    let most = dtype.normal_range().expect("a float type").1;
    assemble(outline, place, |row, bytes| {
        let mut overflow = None;
        if from == dtype {
            array.copy_row(row, bytes);
        } else {
            array.scan(row, |first, values| {
                dtype.encode(values, &mut bytes[first * dtype.size()..]);
                let at = values.iter().position(|&v| v.abs() > most && v.is_finite() && dtype.round(v).is_infinite());
                overflow = overflow.or(at.map(|i| (first + i, values[i])));
            });
        }
        overflow.map_or(Ok(()), |(column, value)| {
            Err(error!(InvalidArgument, "array[{row}, {column}] is {value:e}, beyond the range of {dtype}"))
        })
    })
}

/// A part of the matrix that `weights` make, one below the other.
pub(super) fn join(weights: &[&Weight], rows: Range<usize>, columns: Range<usize>, place: Placement) -> Result<Weight> {
    let (format, mut parts, mut top): (Format, _, _) = (weights[0].format(), Vec::new(), 0);
    let weights = weights.iter().map(|weight| weight.on_host()).collect::<Result<Vec<_>>>()?;
    for weight in &weights {
        parts.push((top, weight.layout().pitch, weight.0.buffer.to_host()?));
        top += weight.shape()[0];
    }
    let skipped = columns.start * format.word_bits() / 8;
    assemble(&Outline::new(format, rows.len(), columns.len())?, place, |row, to| {
        let (top, pitch, bytes) = &parts[parts.partition_point(|part| part.0 <= rows.start + row) - 1];
        to.copy_from_slice(&bytes[(rows.start + row - top) * pitch + skipped..][..to.len()]);
        Ok(())
    })
}

pub(super) fn values(weight: &Weight) -> Result<Vec<f32>> {
    let weight = &weight.on_host()?;
    let ([n, k], dtype) = (weight.shape(), weight.format().dense_type().expect("the weight is dense"));
    let (mut values, bytes) = (filled_vec(0.0, n * k)?, weight.0.buffer.to_host()?);
    Pool::get()?.try_each(values.chunks_mut(k.max(1)), |row, values| {
        super::plain::read_floats(&bytes[row * weight.layout().pitch..], dtype, values);
        Ok(())
    })?;
    Ok(values)
}
