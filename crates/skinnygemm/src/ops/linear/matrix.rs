//! A tensor seen as rows and columns.

use smallvec::SmallVec;

use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::limits::MOST_ROW_AXES;
use crate::tensor::View;

/// The last dimension of a tensor as columns, and all the others as rows. Strides are in bytes.
#[derive(Clone, Debug)]
pub(crate) struct Matrix {
    pub address: usize,
    pub dtype: DType,
    pub column_stride: isize,
    /// The size and stride of each leading dimension, innermost first, merged where possible. One row has none.
    pub row_axes: SmallVec<[(usize, isize); 2]>,
}

impl Matrix {
    /// `view` has at least one dimension, and at most `MOST_SIZE` rows.
    pub(crate) fn new(name: &str, view: &View<'_>) -> Result<Self> {
        let mut axes = view.axes().rev();
        let (columns, stride) = axes.next().expect("the rank was checked");
        let column_stride = if columns > 1 && !view.is_empty() { stride } else { view.dtype.size() as isize };
        let mut row_axes: SmallVec<[(usize, isize); 2]> = SmallVec::new();
        for (size, stride) in axes.filter(|&(size, _)| size > 1 && !view.is_empty()) {
            match row_axes.last_mut() {
                Some((inner, step)) if step.checked_mul(*inner as isize) == Some(stride) => *inner *= size,
                _ => row_axes.push((size, stride)),
            }
        }
        ensure!(
            row_axes.len() <= MOST_ROW_AXES,
            InvalidArgument,
            "{name} has {} leading dimensions that cannot be merged, and the limit is {MOST_ROW_AXES}; make it contiguous",
            row_axes.len()
        );
        Ok(Self { address: if view.is_empty() { 0 } else { view.address }, dtype: view.dtype, column_stride, row_axes })
    }

    pub(crate) fn row_major(address: usize, dtype: DType, rows: usize, pitch: usize) -> Self {
        let row_axes = (rows > 1).then_some((rows, pitch as isize)).into_iter().collect();
        Self { address, dtype, column_stride: dtype.size() as isize, row_axes }
    }

    /// The distance between rows, where it is always the same.
    pub(crate) fn row_stride(&self) -> Option<isize> {
        match self.row_axes[..] {
            [] => Some(0),
            [(_, stride)] => Some(stride),
            _ => None,
        }
    }

    /// The address of an element.
    pub(crate) fn at(&self, mut row: usize, column: usize) -> usize {
        let mut offset = column as isize * self.column_stride;
        if let Some(stride) = self.row_stride() {
            return self.address.wrapping_add_signed(offset + row as isize * stride);
        }
        for &(size, stride) in &self.row_axes {
            offset += (row % size) as isize * stride;
            row /= size;
        }
        self.address.wrapping_add_signed(offset)
    }

    pub(crate) fn class(&self) -> MatrixClass {
        let alignment = |bits: usize| 1 << (bits | MatrixClass::FULL_ALIGNMENT).trailing_zeros();
        let row_bits = self.row_axes.iter().fold(self.address, |bits, &(_, stride)| bits | stride as usize);
        MatrixClass {
            dtype: self.dtype,
            row_stride: self.row_stride(),
            column_stride: self.column_stride,
            row_alignment: alignment(row_bits),
            alignment: alignment(self.address),
        }
    }
}

/// A matrix without its address. Strides and alignments are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MatrixClass {
    pub dtype: DType,
    /// `None` where no single stride leads from row to row. 0 for one row.
    pub row_stride: Option<isize>,
    pub column_stride: isize,
    /// Of the first element.
    pub alignment: usize,
    /// Of the first element of every row.
    pub row_alignment: usize,
}

impl MatrixClass {
    /// No kernel gains from more.
    pub(crate) const FULL_ALIGNMENT: usize = 16;

    /// What also holds for the same matrix any multiple of `stride` further on.
    pub(crate) fn repeated(self, stride: isize) -> Self {
        let [alignment, row_alignment] =
            [self.alignment, self.row_alignment].map(|it| 1 << (it | stride as usize).trailing_zeros());
        Self { alignment, row_alignment, ..self }
    }

    pub(crate) fn has_contiguous_rows(&self) -> bool {
        self.column_stride == self.dtype.size() as isize
    }

    pub(crate) fn has_full_alignment(&self) -> bool {
        self.row_alignment == Self::FULL_ALIGNMENT
    }

    /// Whether rows can be read 16 bytes at a time.
    pub(crate) fn has_vector_rows(&self) -> bool {
        self.has_contiguous_rows() && self.has_full_alignment()
    }

    /// Whether rows of this many columns also end with a whole vector.
    pub(crate) fn has_whole_vectors(&self, columns: usize) -> bool {
        self.has_vector_rows() && (columns * self.dtype.size()).is_multiple_of(Self::FULL_ALIGNMENT)
    }

    /// The reason to give where rows must be contiguous.
    pub(crate) fn require_contiguous_rows(&self, name: &str) -> Result<(), String> {
        if self.has_contiguous_rows() {
            return Ok(());
        }
        Err(format!("the elements of a row of {name} are {} bytes apart, not side by side", self.column_stride))
    }
}
