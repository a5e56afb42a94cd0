//! Where each part of a weight lies in its buffer. This is never stored: it may change between releases.
//!
//! A dense weight is row-major, with rows padded to 16 bytes, so BLAS and tensor maps can read it as it is.
//!
//! A quantized weight is cut into strips of 16 rows, and a strip into tiles of consecutive columns. Its buffer is a
//! series of planes: codes as `[strip][tile]`, then scales and zero points as `[strip][group][16]`. So that one
//! layout can serve every kernel and format:
//!
//! - A strip stands alone, with a scale for each row even where the format shares one. Rows can be cut and joined
//!   without touching a value, and no block size is built in, so a kernel is free to choose its order of summation.
//! - Columns keep their order. On a GPU, a tile is the A operand of `mma.m16n8k16` for each 16 columns, which is also
//!   a warp's share of the A operand of `wgmma`.
//! - Codes do not depend on the grouping, and a kernel finds a column's group in one place. Offsets, a second level
//!   of scales, or a map of columns to unequal groups are each one more plane.

use std::ops::Range;

use super::format::Format;
use crate::tensor::Device;

pub(crate) const STRIP_ROWS: usize = 16;
/// A kernel may read this many columns past the end of a strip.
const SLACK_COLUMNS: usize = 128;
/// Each plane starts at a multiple of this.
const PLANE_ALIGNMENT: usize = 256;

/// The order of the codes in a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Order {
    /// For CPUs: a 32-bit word for each row, with its first column in the low bits.
    Rows,
    /// For GPUs: four words for each of 32 lanes, as `kernels/common/packed.h` draws them.
    Fragments,
}

impl Order {
    pub(super) fn of(device: Device) -> Self {
        if device == Device::Cpu { Order::Rows } else { Order::Fragments }
    }

    pub(super) fn tile_words(self) -> usize {
        match self {
            Order::Rows => STRIP_ROWS,
            Order::Fragments => 128,
        }
    }

    /// The row and column, within a tile, of the code that is `index` codes up from the low end of `word`.
    pub(super) fn source(self, bits: usize, word: usize, index: usize) -> (usize, usize) {
        match self {
            Order::Rows => (word, index),
            Order::Fragments => {
                let (lane, pairs_per_word) = (word / 4, 16 / bits);
                let pair = word % 4 * pairs_per_word + index % pairs_per_word;
                (lane / 4 + pair % 2 * 8, pair / 2 * 8 + lane % 4 * 2 + index / pairs_per_word)
            }
        }
    }

    /// The row whose scale is in `place` of a group's 16.
    pub(super) fn scale_row(self, place: usize) -> usize {
        match self {
            Order::Rows => place,
            Order::Fragments => place / 2 + place % 2 * 8,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub order: Order,
    /// Bytes from one row of a dense weight, or one strip of codes, to the next.
    pub pitch: usize,
    pub groups: usize,
    pub scales: Range<usize>,
    pub zeros: Range<usize>,
}

impl Layout {
    pub(crate) fn dense_pitch(k: usize, element_bytes: usize) -> usize {
        (k * element_bytes).next_multiple_of(16)
    }

    pub(super) fn tile_columns(order: Order, bits: usize) -> usize {
        order.tile_words() * 32 / bits / STRIP_ROWS
    }

    pub(super) fn new(format: Format, n: usize, k: usize, order: Order) -> Self {
        let bits = format.element.bits();
        let Some(scale_type) = format.scale_type else {
            let pitch = Self::dense_pitch(k, bits / 8);
            return Self { order, pitch, groups: 0, scales: n * pitch..n * pitch, zeros: n * pitch..n * pitch };
        };
        let (strips, groups, tile_bytes) = (n.div_ceil(STRIP_ROWS), format.groups(k), order.tile_words() * 4);
        let pitch = k.div_ceil(Self::tile_columns(order, bits)) * tile_bytes;
        let plane = |after: usize, bytes_each: usize| {
            let start = after.next_multiple_of(PLANE_ALIGNMENT);
            start..start + strips * groups * STRIP_ROWS * bytes_each
        };
        let scales = plane(strips * pitch + SLACK_COLUMNS * STRIP_ROWS * bits / 8, scale_type.size());
        let zeros = if format.asymmetric { plane(scales.end, 1) } else { scales.end..scales.end };
        Self { order, pitch, groups, scales, zeros }
    }

    pub(super) fn bytes(&self) -> usize {
        self.zeros.end
    }
}
