//! The x that a prologue leaves in scratch memory, as the linear kernel sees it.

use super::call::{Call, CallWeight};
use super::matrix::{Matrix, MatrixClass};
use super::prologue::Step;
use super::scales::Factor;
use crate::dtype::DType;
use crate::error::Result;
use crate::tensor::{Device, Dims, View};
use crate::weight::{Format, Scaling};

/// The bytes from one row of a staged tensor to the next. Each row is fully aligned.
fn pitch(dtype: DType, columns: usize) -> usize {
    (columns * dtype.size()).next_multiple_of(MatrixClass::FULL_ALIGNMENT)
}

/// A tensor for a step to write, which has no address yet, and the bytes that it needs.
pub(crate) fn staged_view(dtype: DType, shape: &[usize], device: Device) -> Result<(View<'static>, usize)> {
    let mut padded = Dims::from(shape);
    padded.last_mut().into_iter().for_each(|columns| *columns = pitch(dtype, *columns) / dtype.size());
    let mut view = View::unplaced(dtype, device, &padded)?;
    let bytes = view.span().len().max(1);
    view.shape = shape.into();
    Ok((view, bytes))
}

/// The [`staged_view`] of a matrix.
fn staged_matrix(dtype: DType, rows: usize, columns: usize) -> Matrix {
    Matrix::row_major(0, dtype, if columns == 0 { 0 } else { rows }, pitch(dtype, columns))
}

impl Call<'_> {
    /// Works out the prologue of a call that has the caller's x, and puts in its place the x that the steps will leave.
    pub(super) fn with_prologue(mut self, quantize: Option<Format>) -> Self {
        let Self { m, k, .. } = self;
        if let Some(format) = quantize {
            let (rows, groups) = (if format.scaling() == Some(Scaling::Tensor) { 1 } else { m }, format.groups(k));
            let scales = staged_matrix(format.scale_type().unwrap_or(DType::F32), rows, groups);
            self.x = staged_matrix(format.element().tensor_type().expect("quantize_x was checked"), m, k);
            self.scales.x = (rows * groups > 0).then_some(Factor::Matrix(scales));
            self.scales.x_group = format.group_size().filter(|&size| size < k);
            self.prologue = self.prologue.with(Step::Quantize(format));
        }
        if let CallWeight::Quantized(weight) = self.weight
            && weight.format().is_act_order()
        {
            self.prologue = self.prologue.with(Step::Gather);
            if let Some(group) = self.scales.x_group.take() {
                self.prologue = self.prologue.with(Step::ApplyScales(group));
                (self.x.dtype, self.scales.x) = (DType::F32, None);
            }
            self.k = weight.stored_k();
            self.x = staged_matrix(self.x.dtype, m, self.k);
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Kernels are planned for the matrix, and then read what a step wrote through the view.
    #[test]
    fn the_matrix_that_is_planned_for_is_the_view_that_is_written() -> Result<()> {
        for dtype in [DType::I8, DType::BF16, DType::F32] {
            for leading in [&[][..], &[0], &[1], &[5], &[2, 1, 3], &[3, 0]] {
                for columns in [0, 1, 4, 16, 37] {
                    let (view, _) = staged_view(dtype, &[leading, &[columns]].concat(), Device::Cpu)?;
                    let planned = staged_matrix(dtype, leading.iter().product(), columns).class();
                    assert_eq!(planned, Matrix::new("x", &view)?.class(), "{dtype} {leading:?} {columns}");
                    assert!(planned.has_vector_rows());
                }
            }
        }
        Ok(())
    }
}
