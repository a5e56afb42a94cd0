//! Launches the kernel that only reads.

use super::args::{Loaded, ReadArgs};
use crate::driver::Grid;
use crate::error::Result;
use crate::jit::{Source, constants};
use crate::tensor::Stream;

constants! {
    struct Constants {
        kWarps: u32,
    }
}

const WARPS: u32 = 16;

/// # Safety
/// The bytes must belong to a `Weight` on the stream's device.
pub(crate) unsafe fn read_only(address: usize, bytes: usize, dependent: bool, stream: &Stream) -> Result<()> {
    let (source, vectors) =
        (Source::new("measure/read.h", "read_only", "ReadArgs", WARPS).with(Constants { kWarps: WARPS }), bytes / 16);
    let most_blocks = 2 * stream.device().gpu_driver()?.gpu().multiprocessors as usize;
    let grid =
        Grid { dependent, ..Grid::new([vectors.div_ceil(source.threads() as usize).clamp(1, most_blocks), 1], 0) };
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        Loaded::new(&source, stream.device())?.launch(grid, &ReadArgs { data: address, vectors, sink: 0 }, stream)
    }
}
