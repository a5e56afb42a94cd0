//! The block of rows of the weight that a kernel multiplies, and the epilogue finishes, at one time.

pub(super) const BLOCK_ROWS: usize = 32;

/// A float for each row of a block.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct PerRow(pub [f32; BLOCK_ROWS]);

impl PerRow {
    /// Replaces each value with `operation` of it and the same row of `others`.
    #[inline(always)]
    pub(super) fn combine(&mut self, others: &Self, operation: impl Fn(f32, f32) -> f32) {
        for i in 0..BLOCK_ROWS {
            self.0[i] = operation(self.0[i], others.0[i]);
        }
    }
}
