//! The sizes that both kinds of tile kernel choose from, and the boxes in which the copy engine takes a matrix.

use super::scaling::Scaling;
use crate::driver::Boxes;
use crate::gpu::rings::{LINE_BYTES, Ring};
use crate::ops::MatrixClass;

/// Each needs a text of its own in `arch/nvidia/hopper.h`.
const TOKENS: [u32; 10] = [8, 16, 32, 48, 64, 96, 128, 160, 192, 256];
pub(super) const SPLITS: [u32; 7] = [1, 2, 3, 4, 5, 6, 8];
/// Up to here a step is 128 columns, which halves the barriers. Beyond, its x would leave room for too few stages.
const MOST_LONG_STEP_TOKENS: u32 = 64;
/// The tokens whose f32 sums a lone block passes through shared memory at a time.
pub(super) const CHUNK_TOKENS: u32 = 32;

/// The smallest tile that holds M, and those that cut it into several without much waste.
pub(super) fn token_counts(m: usize, least: u32) -> impl Iterator<Item = u32> {
    let whole = TOKENS.into_iter().find(|&tokens| tokens >= least && tokens as usize >= m).unwrap_or(u32::MAX);
    let cuts_well = move |tokens: u32| {
        tokens >= 32 && tokens as usize >= m.min(1024) / 16 && m.next_multiple_of(tokens as usize) <= m + m / 3
    };
    TOKENS.into_iter().filter(move |&tokens| tokens == whole || (tokens < whole && (tokens == 64 || cuts_well(tokens))))
}

/// The columns of a step. `in_groups` says that it runs on `wgmma`.
pub(super) fn step(ring: &Ring, scaling: Scaling, tokens: u32, in_groups: bool) -> u32 {
    let suits_long = scaling == Scaling::InSpans || tokens <= MOST_LONG_STEP_TOKENS;
    if ring.has_rows_of_bytes() || (in_groups && suits_long && ring.problem.weight.bits() < 16) { 128 } else { 64 }
}

/// The largest cluster that a kernel is compiled for.
pub(super) fn most_split(split: u32) -> u32 {
    if split > 1 { SPLITS[SPLITS.len() - 1] } else { 1 }
}

/// The shared memory that the finisher takes for a chunk.
pub(super) fn chunk_bytes(tokens: u32, rows: u32) -> u32 {
    tokens * (rows * 4 + 16)
}

/// The same for the scales of x's groups.
pub(super) fn token_scale_bytes(ring: &Ring, warps: u32, tokens: u32) -> u32 {
    ring.problem.x_group.map_or(0, |_| warps * ring.spans() * tokens.next_multiple_of(32) * 4)
}

/// A matrix in boxes that are a line wide, if a tensor map can describe it.
pub(super) fn lines_of(matrix: &MatrixClass, [rows, columns]: [usize; 2], box_rows: u32) -> Option<Boxes> {
    let (size, row_bytes) = (matrix.dtype.size(), columns * matrix.dtype.size());
    let lone = row_bytes.next_multiple_of(LINE_BYTES as usize);
    let pitch = if rows == 1 { lone } else { usize::try_from(matrix.row_stride?).ok()? };
    let fits = matrix.has_vector_rows() && (row_bytes..Boxes::PITCH_LIMIT).contains(&pitch);
    fits.then_some(Boxes { size, columns, rows, pitch, box_rows, box_bytes: None })
}

pub(super) fn lines_of_x(ring: &Ring, tokens: u32) -> Option<Boxes> {
    lines_of(&ring.problem.x, [ring.problem.m, ring.problem.k], tokens)
}
