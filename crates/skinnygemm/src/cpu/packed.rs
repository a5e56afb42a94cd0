//! Integer weights: lanes run along N, and each activation is broadcast.
//!
//! A code becomes an exact float in two steps. With the high half of a word set to ones, one mask keeps a code where
//! it lies and, from the ones, the exponent that gives its lowest bit the value 1:
//!
//! ```text
//!   word   1 11111111 1111111 dddd cccc bbbb aaaa
//!   mask   0 10010010 0000000 0000 0000 1111 0000      →  2¹⁹ + b
//! ```
//!
//! Subtracting `2¹⁹ + zero` leaves `b - zero`. Products are summed over a group, and its scale multiplies that sum.
#![allow(clippy::needless_range_loop, reason = "indexed loops over register tiles unroll best")]

use super::simd::{LANES, Simd};
use super::work::{Routine, Task};
use crate::weight::{STRIP_ROWS, Weight};

/// A longer group is summed in runs of this many columns, which keeps the rounding error of a long row small.
const LONGEST_RUN: usize = 256;
const TILE_BYTES: usize = STRIP_ROWS * 4;

pub(super) struct Packed<'a> {
    pub task: &'a Task<'a>,
    pub weight: &'a Weight,
}

/// The bits of the float whose mantissa has its unit at `bit`.
const fn anchor(bit: usize) -> u32 {
    (127 + 23 - bit as u32) << 23
}

impl Routine for Packed<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        // SAFETY: the caller vouches for the addresses.
        unsafe {
            if self.weight.format().element().bits() == 4 { self.block::<S, 4>(simd) } else { self.block::<S, 8>(simd) }
        }
    }
}

impl Packed<'_> {
    pub(super) const MOST_TOKENS: usize = 4;

    #[inline(always)]
    unsafe fn block<S: Simd, const BITS: usize>(&self, simd: S) {
        let Task { rows, tokens, .. } = self.task;
        // SAFETY: each tile starts within the task.
        unsafe {
            if tokens.len() == 1 {
                // Two strips at once, to have enough independent sums.
                for row in rows.clone().step_by(2 * STRIP_ROWS) {
                    self.tile::<S, BITS, 4, 1>(simd, row, tokens.start);
                }
                return;
            }
            for row in rows.clone().step_by(STRIP_ROWS) {
                for token in tokens.clone().step_by(Self::MOST_TOKENS) {
                    match tokens.end - token {
                        1 => self.tile::<S, BITS, 2, 1>(simd, row, token),
                        2 => self.tile::<S, BITS, 2, 2>(simd, row, token),
                        3 => self.tile::<S, BITS, 2, 3>(simd, row, token),
                        _ => self.tile::<S, BITS, 2, 4>(simd, row, token),
                    }
                }
            }
        }
    }

    /// `VECTORS` times eight rows, against `TOKENS` tokens.
    #[inline(always)]
    unsafe fn tile<S: Simd, const BITS: usize, const VECTORS: usize, const TOKENS: usize>(
        &self,
        simd: S,
        first_row: usize,
        first_token: usize,
    ) {
        let (task, format, layout) = (self.task, self.weight.format(), self.weight.layout());
        let (base, k, per_word) = (self.weight.address() as *const u8, task.call.k, 32 / BITS);
        let (scale_type, group_len) = (format.scale_type().expect("codes have scales"), format.group_len(k));
        let (mut codes, mut places, mut x) = ([base; VECTORS], [0; VECTORS], [std::ptr::null(); TOKENS]);
        for v in 0..VECTORS {
            // A strip past the task repeats its last one.
            let strip = (first_row / STRIP_ROWS + v / 2).min((task.rows.end - 1) / STRIP_ROWS);
            codes[v] = base.wrapping_add(strip * layout.pitch + v % 2 * TILE_BYTES / 2);
            places[v] = strip * layout.groups * STRIP_ROWS + v % 2 * LANES;
        }
        for t in 0..TOKENS {
            x[t] = task.x(first_token + t);
        }

        let next = codes[0].wrapping_add(VECTORS / 2 * layout.pitch);
        let mut totals = [[simd.splat(0.0); VECTORS]; TOKENS];
        // Opaque, or the optimizer splits each mask into a mask and an exponent again.
        let ones = std::hint::black_box(0xffff_0000);
        let (mut column, mut group) = (0, 0);
        // SAFETY: the tiles and groups are within the weight, and the panel is padded to whole tiles.
        unsafe {
            while column < k {
                let group_end = k.min((group + 1) * group_len);
                let end = group_end.min(column + LONGEST_RUN);
                let mut offsets = [[simd.splat(0.0); 4]; VECTORS];
                for v in 0..VECTORS {
                    let zero = match format.is_asymmetric() {
                        true => simd.load_u8(base.add(layout.zeros.start + places[v] + group * STRIP_ROWS)),
                        false => simd.splat(format.middle_code().into()),
                    };
                    for i in 0..per_word / 2 {
                        offsets[v][i] = simd.add(zero, simd.splat(f32::from_bits(anchor(i * BITS))));
                    }
                }

                let mut sums = [[simd.splat(0.0); VECTORS]; TOKENS];
                for tile in column / per_word..end.div_ceil(per_word) {
                    for strip in 0..VECTORS / 2 {
                        simd.prefetch(next.wrapping_add((tile * VECTORS / 2 + strip) * TILE_BYTES));
                    }
                    for half in 0..2 {
                        let mut words = [simd.splat(0.0); VECTORS];
                        for v in 0..VECTORS {
                            words[v] = simd.half_or(simd.load_f32(codes[v].add(tile * TILE_BYTES)), half == 1, ones);
                        }
                        for i in 0..per_word / 2 {
                            let mask = anchor(i * BITS) | ((1 << BITS) - 1) << (i * BITS);
                            for v in 0..VECTORS {
                                let weights = simd.sub(simd.and(words[v], mask), offsets[v][i]);
                                for t in 0..TOKENS {
                                    let value = simd.splat(*x[t].add(tile * per_word + half * per_word / 2 + i));
                                    sums[t][v] = simd.mul_add(weights, value, sums[t][v]);
                                }
                            }
                        }
                    }
                }

                for v in 0..VECTORS {
                    let place = places[v] + group * STRIP_ROWS;
                    let scales = simd.load(scale_type, base.add(layout.scales.start + place * scale_type.size()));
                    for t in 0..TOKENS {
                        totals[t][v] = simd.mul_add(sums[t][v], scales, totals[t][v]);
                    }
                }
                (column, group) = (end, group + usize::from(end == group_end));
            }

            for t in 0..TOKENS {
                for v in 0..VECTORS {
                    task.finish(first_token + t, first_row + v * LANES, &simd.to_array(totals[t][v]));
                }
            }
        }
    }
}
