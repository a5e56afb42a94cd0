//! Moves codes into a layout and back.

use super::codes::Codes;
use super::format::Format;
use super::layout::{Layout, STRIP_ROWS};
use crate::error::Result;
use crate::threads::Pool;

/// For each code of a tile, in stored order, its index in the same tile held row by row.
fn tile_sources(layout: &Layout, bits: usize) -> Vec<usize> {
    let (per_word, columns) = (32 / bits, Layout::tile_columns(layout.order, bits));
    let source = |i| layout.order.source(bits, i / per_word, i % per_word);
    (0..STRIP_ROWS * columns).map(source).map(|(row, column)| row * columns + column).collect()
}

/// For each place of the scale plane, its index in `[n, groups]`. `None` for the rows that pad the last strip.
fn scale_sources(layout: &Layout, n: usize) -> impl Iterator<Item = Option<usize>> + '_ {
    (0..n.div_ceil(STRIP_ROWS)).flat_map(move |strip| {
        (0..layout.groups * STRIP_ROWS).map(move |i| {
            let row = strip * STRIP_ROWS + layout.order.scale_row(i % STRIP_ROWS);
            (row < n).then_some(row * layout.groups + i / STRIP_ROWS)
        })
    })
}

/// Writes a buffer of zeros. The codes that pad a tile are arbitrary: kernels give them no weight.
pub(super) fn pack(from: &Codes, layout: &Layout, bytes: &mut [u8]) -> Result<()> {
    let (bits, k) = (from.format.element.bits(), from.k);
    let (sources, columns) = (tile_sources(layout, bits), Layout::tile_columns(layout.order, bits));
    let strips = bytes.chunks_mut(layout.pitch.max(1)).zip(from.codes.chunks((STRIP_ROWS * k).max(1)));
    Pool::get()?.try_each(strips, |_, (strip, rows)| {
        let mut plain = vec![0; sources.len()];
        for (tile, first) in strip.chunks_mut(sources.len() * bits / 8).zip((0..k).step_by(columns)) {
            let width = columns.min(k - first);
            for (to, row) in plain.chunks_mut(columns).zip(rows.chunks(k)) {
                to[..width].copy_from_slice(&row[first..][..width]);
            }
            for (word, sources) in tile.chunks_mut(4).zip(sources.chunks(32 / bits)) {
                let value = sources.iter().rev().fold(0, |word, &source| word << bits | u32::from(plain[source]));
                word.copy_from_slice(&value.to_le_bytes());
            }
        }
        Ok(())
    })?;

    let scale_type = from.format.scale_type.expect("codes have scales");
    for (to, source) in bytes[layout.scales.clone()].chunks_mut(scale_type.size()).zip(scale_sources(layout, from.n)) {
        scale_type.encode(&[source.map_or(0.0, |i| from.scales[i].into())], to);
    }
    for (to, source) in bytes[layout.zeros.clone()].iter_mut().zip(scale_sources(layout, from.n)) {
        *to = source.map_or(0, |i| from.zeros[i]);
    }
    Ok(())
}

pub(super) fn unpack(bytes: &[u8], layout: &Layout, format: Format, n: usize, k: usize) -> Result<Codes> {
    let (bits, mut to) = (format.element.bits(), Codes::blank(format, n, k)?);
    let (sources, columns) = (tile_sources(layout, bits), Layout::tile_columns(layout.order, bits));
    let strips = bytes.chunks(layout.pitch.max(1)).zip(to.codes.chunks_mut((STRIP_ROWS * k).max(1)));
    Pool::get()?.try_each(strips, |_, (strip, rows)| {
        let mut plain = vec![0; sources.len()];
        for (tile, first) in strip.chunks(sources.len() * bits / 8).zip((0..k).step_by(columns)) {
            for (word, sources) in tile.as_chunks().0.iter().zip(sources.chunks(32 / bits)) {
                for (index, &source) in sources.iter().enumerate() {
                    plain[source] = (u32::from_le_bytes(*word) >> (index * bits) & ((1 << bits) - 1)) as u8;
                }
            }
            let width = columns.min(k - first);
            for (from, row) in plain.chunks(columns).zip(rows.chunks_mut(k)) {
                row[first..][..width].copy_from_slice(&from[..width]);
            }
        }
        Ok(())
    })?;

    let scale_type = format.scale_type.expect("codes have scales");
    for (from, source) in bytes[layout.scales.clone()].chunks(scale_type.size()).zip(scale_sources(layout, n)) {
        let mut scale = [0.0];
        // SAFETY: the chunk is one element.
        unsafe { scale_type.decode(from.as_ptr(), 0, &mut scale) };
        source.inspect(|&i| to.scales[i] = scale[0] as f32);
    }
    for (&zero, source) in bytes[layout.zeros.clone()].iter().zip(scale_sources(layout, n)) {
        source.inspect(|&i| to.zeros[i] = zero);
    }
    Ok(to)
}
