//! Runs of elements of any type, to and from short buffers of the few types that kernels compute in.
//!
//! The loops are plain, for the compiler to vectorize inside the entry point of each instruction set.

mod read;
mod write;

pub(super) use read::{read, read_floats};
pub(super) use write::{write, write_floats};

use super::simd::Lanes;
use crate::dtype::to_odd_f32;
use crate::ops::Matrix;

/// The elements of a buffer, which stays in L1.
pub(super) const CHUNK: usize = 512;

/// A run of elements in memory.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub address: usize,
    pub stride: isize,
}

impl Run {
    /// A row of a matrix from `column` on.
    #[inline(always)]
    pub(super) fn in_row(matrix: &Matrix, row: usize, column: usize) -> Self {
        Self { address: matrix.at(row, column), stride: matrix.column_stride }
    }

    #[inline(always)]
    pub(super) fn skip(self, count: usize) -> Self {
        Self { address: self.address.wrapping_add_signed(count as isize * self.stride), ..self }
    }

    /// Asks for what lies a little past `len` elements, if those are side by side.
    #[inline(always)]
    pub(super) fn prefetch_after(self, simd: impl Lanes, len: usize) {
        const DISTANCE: usize = 4096;
        for offset in (0..if (1..=8).contains(&self.stride) { len * self.stride as usize } else { 0 }).step_by(64) {
            simd.prefetch(self.address.wrapping_add(DISTANCE + offset) as *const u8);
        }
    }
}

/// A type that holds the elements of another exactly. The conversions are Rust's `as`.
pub(super) trait Carrier: Copy + Default + PartialOrd {
    const IS_FLOAT: bool;

    fn from_i32(value: i32) -> Self;
    fn from_i64(value: i64) -> Self;
    fn from_u64(value: u64) -> Self;
    fn from_f64(value: f64) -> Self;
    fn to_i64(self) -> i64;
    fn to_u64(self) -> u64;
    fn to_f32(self) -> f32;
    fn to_f64(self) -> f64;
    /// Rounded to odd, so that rounding it again to fewer bits is like rounding once.
    fn to_odd(self) -> f32;
}

/// Exact below 2⁵³. Above, the bits that do not fit leave a trace in the last place.
#[inline(always)]
fn sticky(magnitude: u128) -> f64 {
    let excess = (u128::BITS - magnitude.leading_zeros()).saturating_sub(f64::MANTISSA_DIGITS);
    let kept = (magnitude >> excess) as u64 | u64::from(magnitude.trailing_zeros() < excess);
    kept as f64 * f64::from_bits(u64::from(1023 + excess) << 52)
}

macro_rules! carriers {
    ($($type:ty, $is_float:expr, $exact:expr;)*) => {$(
        #[rustfmt::skip]
        impl Carrier for $type {
            const IS_FLOAT: bool = $is_float;

            #[inline(always)] fn from_i32(value: i32) -> Self { value as Self }
            #[inline(always)] fn from_i64(value: i64) -> Self { value as Self }
            #[inline(always)] fn from_u64(value: u64) -> Self { value as Self }
            #[inline(always)] fn from_f64(value: f64) -> Self { value as Self }
            #[inline(always)] fn to_i64(self) -> i64 { self as i64 }
            #[inline(always)] fn to_u64(self) -> u64 { self as u64 }
            #[inline(always)] fn to_f32(self) -> f32 { self as f32 }
            #[inline(always)] fn to_f64(self) -> f64 { self as f64 }
            #[inline(always)] fn to_odd(self) -> f32 { to_odd_f32($exact(self)) }
        }
    )*};
}

carriers! {
    f32, true, f64::from;
    f64, true, std::convert::identity;
    i32, false, f64::from;
    i64, false, |value: i64| sticky(value.unsigned_abs().into()).copysign(value as f64);
    u64, false, |value: u64| sticky(value.into());
    i128, false, |value: i128| sticky(value.unsigned_abs()).copysign(value as f64);
}
