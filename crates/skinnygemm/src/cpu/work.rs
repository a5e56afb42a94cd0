//! What one task of a CPU kernel works on, and how it reaches an instruction set.

use std::ops::Range;

use super::portable::Portable;
use super::simd::{Simd, load_one, store_one};
use crate::ops::Call;
use crate::target::Level;

/// Code that is generic over the instruction set.
pub(super) trait Routine: Sized {
    /// # Safety
    /// The addresses that the routine holds must be valid.
    unsafe fn run<S: Simd>(self, simd: S);

    /// # Safety
    /// As for `run`.
    unsafe fn run_at(self, level: Level) {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = super::avx2::Avx2::detect().filter(|_| level >= Level::Avx2) {
            // SAFETY: the caller vouches for the routine, and the token for the instructions.
            return unsafe { avx2.run(self) };
        }
        debug_assert_eq!(level, Level::Portable);
        // SAFETY: the caller vouches for the routine.
        unsafe { self.run(Portable) }
    }
}

/// Some rows of the weight against a panel of tokens. No other task writes these outputs.
pub(super) struct Task<'a> {
    pub call: &'a Call<'a>,
    pub rows: Range<usize>,
    pub tokens: Range<usize>,
    /// The tokens as f32, `pitch` apart, with zeros from K up to a multiple of eight.
    pub panel: &'a [f32],
    pub pitch: usize,
}

impl Task<'_> {
    #[inline(always)]
    pub(super) fn x(&self, token: usize) -> *const f32 {
        self.panel[(token - self.tokens.start) * self.pitch..].as_ptr()
    }

    /// The epilogue, for the outputs of `token` from `first_row` on, as far as the task's rows reach.
    ///
    /// # Safety
    /// The call's addresses must be valid.
    #[inline(always)]
    pub(super) unsafe fn finish(&self, token: usize, first_row: usize, sums: &[f32]) {
        let Call { bias, out, .. } = self.call;
        for (row, &sum) in (first_row..self.rows.end).zip(sums) {
            // SAFETY: the element is within `[m, n]`.
            unsafe {
                let value = match bias {
                    Some(bias) => sum + load_one(bias.dtype, bias.at(token, row) as *const u8),
                    None => sum,
                };
                store_one(out.dtype, out.at(token, row) as *mut u8, value);
            }
        }
    }
}
