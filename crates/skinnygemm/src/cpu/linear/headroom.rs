//! Keeps a sum of products with codes from overflowing before a small scale brings it back.
//!
//! A token with values near the end of f32's range is multiplied as a smaller copy, and its `x_scale` makes up for
//! that. Both are powers of two, so no result changes that was right without.

use std::slice::from_raw_parts;

use half::bf16;

use super::epilogue::factor_at;
use crate::cpu::simd::load_one;
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::{Call, CallWeight, Factor, Matrix};
use crate::plan::{Launcher, Queue};
use crate::tensor::filled_vec;

/// The biased exponent of 2⁸⁰. Up to there is room for the largest code, 2¹⁶, times the longest row, 2³⁰.
const SAFE_EXPONENT: u32 = 127 + 80;
const NOT_FINITE: u32 = 255;

#[derive(Clone, Copy)]
pub(super) struct WithHeadroom<L>(pub L);

/// Whether no value has an exponent above the safe one. Every call asks, so it looks at whole words at once.
fn is_safe(values: &[u8], size: usize) -> bool {
    let each = |top: u32| u64::from(top) * if size == 2 { 0x0001_0001_0001_0001 } else { 0x0001_0000_0001_0000 };
    // Adding to an exponent that is too large carries into the place of its sign.
    let (exponents, room) = (each(NOT_FINITE << 7), each((NOT_FINITE - SAFE_EXPONENT) << 7));
    let ((words, rest), mut last) = (values.as_chunks(), [0; 8]);
    last[..rest.len()].copy_from_slice(rest);
    let raised = |word: &[u8; 8]| (u64::from_le_bytes(*word) & exponents) + room;
    words.iter().fold(raised(&last), |all, word| all | raised(word)) & each(0x8000) == 0
}

/// The power of two that a token is too large by. One that is not finite has no right result to save.
///
/// # Safety
/// x must have the token, and be f32 or bf16.
unsafe fn excess(Call { x, k, .. }: &Call<'_>, token: usize) -> u32 {
    let size = x.dtype.size();
    // SAFETY: the caller vouches for the token, and this is asked for only if its values lie together.
    let bytes = || unsafe { from_raw_parts(x.at(token, 0) as *const u8, k * size) };
    if x.column_stride == size as isize && *k > 0 && is_safe(bytes(), size) {
        return 0;
    }
    // Either type has its sign and its exponent in its last two bytes.
    // SAFETY: as above.
    let top = |column| unsafe { ((x.at(token, column) + size - 2) as *const i16).read_unaligned() } & i16::MAX;
    let largest = (0..*k).map(top).fold(0, i16::max);
    Some(largest as u32 >> 7).filter(|&it| it != NOT_FINITE).map_or(0, |it| it.saturating_sub(SAFE_EXPONENT))
}

fn row_of(matrix: &Matrix, token: usize) -> Matrix {
    Matrix { address: matrix.at(token, 0), row_axes: Default::default(), ..matrix.clone() }
}

impl<L: Launcher> WithHeadroom<L> {
    /// # Safety
    /// As for `launch`. x must be f32 or bf16.
    unsafe fn launch_token(&self, call: &Call<'_>, token: usize, queue: &Queue<'_>) -> Result<()> {
        let (Call { x, k, .. }, mut scales) = (call, call.scales.clone());
        // SAFETY: the caller vouches for the token, and the copy lives until the kernel has run.
        unsafe {
            let raise = 2f32.powi(excess(call, token) as i32);
            let mut copy = filled_vec(0u8, k * x.dtype.size())?;
            for (column, to) in copy.chunks_mut(x.dtype.size()).enumerate() {
                let value = load_one(x.dtype, x.at(token, column) as *const u8) / raise;
                match x.dtype {
                    DType::F32 => to.copy_from_slice(&value.to_le_bytes()),
                    _ => to.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                }
            }
            scales.x = Some(Factor::Number(factor_at(scales.x.as_ref(), token, 0) * raise));
            scales.router = Some(Factor::Number(factor_at(scales.router.as_ref(), token, 0)));
            let [bias, residual] = [&call.bias, &call.residual].map(|it| it.as_ref().map(|it| row_of(it, token)));
            let (x, out) = (Matrix::row_major(copy.as_ptr() as usize, x.dtype, 1, 0), row_of(&call.out, token));
            let weight = call.weight.clone();
            self.0.launch(
                &Call { m: 1, x, weight, bias, scales, residual, out, routed: None, fused: None, ..*call },
                queue,
            )
        }
    }
}

impl<L: Launcher> Launcher for WithHeadroom<L> {
    unsafe fn launch(&self, call: &Call<'_>, queue: &Queue<'_>) -> Result<()> {
        let is_scaled_late = matches!(call.weight, CallWeight::Quantized(_)) || call.scales.weight.is_some();
        let may_overflow =
            is_scaled_late && matches!(call.x.dtype, DType::F32 | DType::BF16) && call.scales.x_group.is_none();
        // SAFETY: the caller vouches for the addresses.
        unsafe {
            if may_overflow && (0..call.m).any(|token| excess(call, token) > 0) {
                return (0..call.m).try_for_each(|token| self.launch_token(call, token, queue));
            }
            self.0.launch(call, queue)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_value_is_found_at_any_place() {
        for (value, safe) in [(-1.99 * 2f32.powi(80), true), (2f32.powi(81), false), (f32::NAN, false)] {
            for (size, place) in [2, 4].into_iter().flat_map(|size| (0..7).map(move |place| (size, place))) {
                let all = (0..7).map(|i| if i == place { value } else { 1.0f32.next_down() });
                let bytes: Vec<u8> = all.flat_map(|it| it.to_le_bytes()[4 - size..].to_vec()).collect();
                assert_eq!(is_safe(&bytes, size), safe, "{value}, {size} bytes, at {place}");
            }
        }
    }
}
