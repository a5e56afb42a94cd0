//! Keeps a sum of products with codes from overflowing before a small scale brings it back.
//!
//! A token with values near the end of f32's range is multiplied as a smaller copy, and its `x_scale` makes up for that.
//! Both are powers of two, so no result changes that was right without.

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

/// The power of two that a token is too large by. One that is not finite has no right result to save.
///
/// # Safety
/// x must have the token, and be f32 or bf16.
unsafe fn excess(Call { x, k, .. }: &Call<'_>, token: usize) -> u32 {
    let (first, stride) = (x.at(token, 0), x.column_stride);
    // Either type has its sign and its exponent in its last two bytes.
    let top = |at: usize| {
        // SAFETY: the caller vouches for the element.
        unsafe { (at as *const i16).read_unaligned() & i16::MAX }
    };
    let largest = match (x.dtype, stride) {
        // The constant strides let these vectorize.
        (DType::BF16, 2) => (0..*k).fold(0, |most, i| top(first + 2 * i).max(most)),
        (DType::F32, 4) => (0..*k).fold(0, |most, i| top(first + 4 * i + 2).max(most)),
        _ => (0..*k).fold(0, |most, i| top(x.at(token, i) + x.dtype.size() - 2).max(most)),
    };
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
            let [bias, residual] = [&call.bias, &call.residual].map(|it| it.as_ref().map(|it| row_of(it, token)));
            let (x, out) = (Matrix::row_major(copy.as_ptr() as usize, x.dtype, 1, 0), row_of(&call.out, token));
            let weight = call.weight.clone();
            self.0.launch(&Call { m: 1, x, weight, bias, scales, residual, out, ..*call }, queue)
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
