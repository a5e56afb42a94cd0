//! The codes of a quantized weight, with a row in each lane.

use std::ops::Range;

use crate::cpu::ahead::{Ahead, Rows};
use crate::cpu::simd::Lanes;
use crate::weight::{STRIP_ROWS, Weight};

/// A word for each row of a strip.
pub(super) const TILE_BYTES: usize = STRIP_ROWS * 4;
/// The tiles that share a word of each high bit.
pub(super) const SPAN_TILES: usize = 4;

/// Consecutive vectors of rows. The methods that load need a tile of the weight, or one just past it.
#[derive(Clone, Copy)]
pub(super) struct Strips<const VECTORS: usize> {
    codes: [*const u8; VECTORS],
    highs: [*const u8; VECTORS],
    /// The first of each vector.
    pub rows: [usize; VECTORS],
}

impl<const VECTORS: usize> Strips<VECTORS> {
    /// `rows` start a strip. Vectors past their last strip repeat it.
    #[inline(always)]
    pub(super) fn new<S: Lanes>(weight: &Weight, rows: Range<usize>) -> Self {
        let (layout, base) = (weight.layout(), weight.address() as *const u8);
        let mut strips = Self { codes: [base; VECTORS], highs: [base; VECTORS], rows: [0; VECTORS] };
        for v in 0..VECTORS {
            let (strip, place) =
                ((rows.start + v * S::WIDTH).min(rows.end - 1) / STRIP_ROWS, v * S::WIDTH % STRIP_ROWS);
            strips.codes[v] = base.wrapping_add(strip * layout.pitch + place * 4);
            strips.highs[v] = base.wrapping_add(layout.high.start + strip * layout.high_pitch + place * 4);
            strips.rows[v] = strip * STRIP_ROWS + place;
        }
        strips
    }

    /// The strips, with so many tiles.
    #[inline(always)]
    pub(super) fn extent<S: Lanes>(&self, weight: &Weight, tiles: usize) -> Rows {
        let (count, stride) = (VECTORS * S::WIDTH / STRIP_ROWS, weight.layout().pitch as isize);
        Rows { first: self.codes[0] as usize, stride, count, bytes: tiles * TILE_BYTES }
    }

    /// For one pass, with a tick for each tile of each strip.
    #[inline(always)]
    pub(super) fn ahead<S: Lanes>(&self, weight: &Weight, tiles: usize) -> Ahead {
        let rows = self.extent::<S>(weight, tiles);
        Ahead::for_tile(rows, self.rows[0] / (VECTORS * S::WIDTH), rows.count * tiles)
    }

    /// The high bits of the same number of strips after these.
    #[inline(always)]
    pub(super) fn next_highs<S: Lanes>(&self, weight: &Weight) -> usize {
        self.highs[0] as usize + VECTORS * S::WIDTH / STRIP_ROWS * weight.layout().high_pitch
    }

    #[inline(always)]
    pub(super) unsafe fn word<S: Lanes>(&self, simd: S, v: usize, tile: usize) -> S::Vector {
        // SAFETY: the caller vouches for the tile.
        unsafe { simd.load_f32(self.codes[v].add(tile * TILE_BYTES)) }
    }

    /// For each of `planes` high bits: a word whose bit `4 * i` belongs to column `i` of the tile.
    #[inline(always)]
    pub(super) unsafe fn high<S: Lanes>(&self, simd: S, planes: usize, v: usize, tile: usize) -> [S::Vector; 2] {
        let mut high = [simd.splat(0.0); 2];
        for plane in 0..planes {
            // SAFETY: the caller vouches for the tile.
            let bits = unsafe { simd.load_f32(self.highs[v].add((tile / SPAN_TILES * planes + plane) * TILE_BYTES)) };
            high[plane] = simd.shift_right(bits, (tile % SPAN_TILES) as u32);
        }
        high
    }
}
