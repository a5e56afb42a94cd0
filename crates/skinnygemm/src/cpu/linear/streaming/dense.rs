//! Row-major weights: lanes run along K, and a tile of rows and tokens stays in registers.

use std::marker::PhantomData;
use std::ops::Range;

use super::{MOST_TOKENS, Words};
use crate::cpu::ahead::{Ahead, Rows};
use crate::cpu::linear::arithmetic::Arithmetic;
use crate::cpu::linear::block::PerRow;
use crate::cpu::linear::tiles::{token_tiles, unrolled, with_tokens};
use crate::cpu::simd::{Lanes, MOST_LANES};
use crate::cpu::work::apart;
use crate::dtype::DType;
use crate::ops::Matrix;

const LINE_BYTES: usize = 64;
const ROWS: usize = 4;

/// Pairs take twice the bytes for each instruction, so they need the largest tile that the registers hold.
const fn most_tokens<S: Lanes, A: Arithmetic<S>>() -> usize {
    match (S::WIDTH, A::COLUMNS) {
        (MOST_LANES, 1) => MOST_TOKENS,
        (MOST_LANES, _) => 6,
        _ => 3,
    }
}

/// As `Panel::multiply`.
pub(super) unsafe fn multiply<S: Lanes, A: Arithmetic<S>>(
    simd: S,
    x: &Words<'_>,
    weight: &Matrix,
    rows: Range<usize>,
    sums: &mut [PerRow],
) {
    let (k, stride) = (x.call.k, weight.row_stride().expect("a weight has two dimensions"));
    let (first, rows, most) = (weight.at(rows.start, 0) as *const u8, rows.len(), most_tokens::<S, A>());
    let block = Block::<S, A> { simd, first, stride, rows, k, arithmetic: PhantomData };
    let careful = Block::<S, A::Careful> { simd, first, stride, rows, k, arithmetic: PhantomData };
    let (block, careful, row_bytes) = (&block, &careful, k * weight.dtype.size());
    // Each type gets its own copy of the loops.
    macro_rules! of_type {
        ($dtype:expr) => {
            // SAFETY: the caller vouches for the addresses.
            unsafe {
                for row in (0..rows).step_by(ROWS) {
                    let first = first.wrapping_offset(row as isize * stride) as usize;
                    let ticks = ROWS * row_bytes / LINE_BYTES * sums.len().div_ceil(most);
                    let mut ahead = Ahead::hurried(Rows { first, stride, count: ROWS, bytes: row_bytes }, ticks);
                    for tokens in token_tiles(sums.len(), most) {
                        let (start, to, exponent);
                        (start, to) = (tokens.start, &mut sums[tokens.clone()]);
                        (ahead, exponent) = with_tokens!(to.len(), most_tokens::<S, A>(), |TOKENS| {
                            apart!(simd, block.tile::<TOKENS>($dtype, row, x.tokens(start), ahead, to))
                        });
                        for token in tokens {
                            if const { A::COLUMNS > 1 } && exponent + x.least_exponents[token] < A::SAFE_EXPONENTS {
                                let to = &mut sums[token..];
                                apart!(simd, careful.tile::<1>($dtype, row, x.tokens(token), ahead, to));
                            }
                        }
                    }
                }
            }
        };
    }
    macro_rules! by_type {
        ($($dtype:ident)*) => {
            match weight.dtype {
                $(DType::$dtype if const { A::COLUMNS == 1 } => of_type!(DType::$dtype),)*
                _ => of_type!(DType::BF16),
            }
        };
    }
    by_type!(F16 F32 I8 E4M3FN E4M3FNUZ E5M2 E5M2FNUZ)
}

struct Block<S, A> {
    simd: S,
    first: *const u8,
    stride: isize,
    rows: usize,
    k: usize,
    arithmetic: PhantomData<A>,
}

/// Some rows and tokens, and their sums so far.
struct Tile<S: Lanes, const TOKENS: usize> {
    rows: [*const u8; ROWS],
    x: [*const f32; TOKENS],
    sums: [[S::Vector; ROWS]; TOKENS],
    seen: S::Vector,
}

impl<S: Lanes, A: Arithmetic<S>> Block<S, A> {
    /// In a vector of words.
    const COLUMNS: usize = S::WIDTH * A::COLUMNS;

    /// Rows past the block repeat its last one.
    #[inline(always)]
    fn start<const TOKENS: usize>(&self, row: usize, x: [*const f32; TOKENS]) -> Tile<S, TOKENS> {
        let mut rows = [self.first; ROWS];
        for r in 0..ROWS {
            rows[r] = self.first.wrapping_offset((row + r).min(self.rows - 1) as isize * self.stride);
        }
        Tile { rows, x, sums: [[self.simd.splat(0.0); ROWS]; TOKENS], seen: self.simd.bits(!0) }
    }

    /// Also gives the least exponent of the rows.
    #[inline(always)]
    unsafe fn tile<const TOKENS: usize>(
        &self,
        dtype: DType,
        row: usize,
        x: [*const f32; TOKENS],
        mut ahead: Ahead,
        to: &mut [PerRow],
    ) -> (Ahead, i16) {
        let (mut tile, line, mut column) = (self.start::<TOKENS>(row, x), LINE_BYTES / dtype.size(), 0);
        // SAFETY: whole vectors are read below K, and the caller vouches for the addresses.
        unsafe {
            while column + line <= self.k {
                ahead.hurry(self.simd, ROWS);
                for i in 0..line / Self::COLUMNS {
                    self.step(dtype, &mut tile, [column + i * Self::COLUMNS; 2]);
                }
                column += line;
            }
            self.last_steps(dtype, &mut tile, column);
        }
        unrolled!(t in 0..TOKENS, {
            for r in 0..ROWS {
                to[t].0[row + r] = self.simd.sum(tile.sums[t][r]);
            }
        });
        (ahead, A::least_exponent(self.simd, tile.seen))
    }

    /// Adds the products of the columns from `column` on, the last of them through a copy that is padded with zeros.
    #[inline(always)]
    unsafe fn last_steps<const TOKENS: usize>(&self, dtype: DType, tile: &mut Tile<S, TOKENS>, mut column: usize) {
        // SAFETY: the rows have K columns, and the panel is padded to a whole vector.
        unsafe {
            while column + Self::COLUMNS <= self.k {
                self.step(dtype, tile, [column; 2]);
                column += Self::COLUMNS;
            }
            if column < self.k {
                let (mut tails, size) = ([[0u8; 4 * MOST_LANES]; ROWS], dtype.size());
                for r in 0..ROWS {
                    tile.rows[r]
                        .add(column * size)
                        .copy_to_nonoverlapping(tails[r].as_mut_ptr(), (self.k - column) * size);
                    tile.rows[r] = tails[r].as_ptr();
                }
                self.step(dtype, tile, [0, column]);
            }
        }
    }

    /// Adds the products of a vector of words, from these columns of the rows and of x.
    #[inline(always)]
    unsafe fn step<const TOKENS: usize>(&self, dtype: DType, tile: &mut Tile<S, TOKENS>, [in_rows, in_x]: [usize; 2]) {
        let (simd, mut weights) = (self.simd, [tile.seen; ROWS]);
        // SAFETY: the caller vouches for a vector at each place.
        unsafe {
            for r in 0..ROWS {
                weights[r] = A::load(simd, dtype, tile.rows[r].add(in_rows * dtype.size()));
                tile.seen = A::watch(simd, tile.seen, weights[r]);
            }
            unrolled!(t in 0..TOKENS, {
                let x = simd.load_f32(tile.x[t].cast::<u8>().add(in_x * (4 / A::COLUMNS)));
                for r in 0..ROWS {
                    tile.sums[t][r] = A::multiply_add(simd, weights[r], x, tile.sums[t][r]);
                }
            });
        }
    }
}
