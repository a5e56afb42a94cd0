//! The sizes past which a call is refused, or computed otherwise.

/// The contract lets a weight, or the terms of a sum over experts, be rounded to 16 bits only above this M.
pub(crate) const MOST_EXACT_TOKENS: usize = 16;

/// The largest M, N or K. Kernels count rows and columns in 32 bits; byte offsets have 64.
pub(crate) const MOST_SIZE: usize = 1 << 30;

/// The scratch memory of a GPU call. Where x is quantized or gathered first, half of it is for that.
pub(crate) const SCRATCH_BYTES: usize = 64 << 20;

/// The experts of a stack, which one block counts in its shared memory, and the choices of one token.
pub(crate) const MOST_EXPERTS: usize = 8192;

/// The scratch memory of a call on experts, which grows with the tokens and their choices.
pub(crate) const EXPERT_SCRATCH_BYTES: usize = 1 << 30;

/// The most leading dimensions of one operand, after those that a single stride describes are merged.
pub(crate) const MOST_ROW_AXES: usize = 8;

/// The most dimensions of a cast, or the most kept or reduced ones of a reduction, after merging.
pub(crate) const MOST_AXES: usize = 8;

/// The most elements of a reduction. Only a broadcast view can have more.
pub(crate) const MOST_REDUCED: usize = 1 << 40;

/// The largest tuning table or list of shapes.
pub(crate) const MOST_SHEET_BYTES: usize = 64 << 20;

/// Its header is among this many first rows.
pub(crate) const MOST_TITLE_LINES: usize = 50;
