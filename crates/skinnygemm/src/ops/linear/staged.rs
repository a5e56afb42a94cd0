//! The x that a prologue leaves in scratch memory, as the linear kernel sees it.

use super::call::{Call, CallWeight};
use super::matrix::{Matrix, MatrixClass};
use super::problem::Problem;
use super::prologue::Step;
use super::routed::{GPU_ROW_UNIT, Routed};
use super::scales::Factor;
use crate::dtype::DType;
use crate::error::Result;
use crate::limits::MOST_EXACT_TOKENS;
use crate::target::Target;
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
    pub(super) fn with_prologue(mut self, gain: Option<Matrix>, quantize: Option<Format>) -> Self {
        let (m, k, given) = (self.m, self.k, self.x.class());
        let is_plain = given.row_stride.is_some()
            && given.has_whole_vectors(k)
            && gain.iter().all(|gain| gain.class().has_whole_vectors(k));
        if let Some(gain) = gain {
            self.x = staged_matrix(self.x.dtype, m, k);
            self.prologue = self.prologue.with(Step::Normalize(gain.dtype));
        }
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
        self.prologue = self.prologue.with_plain_x(is_plain.then_some(given.dtype));
        self
    }

    /// A routed call on rows that are sorted by expert, as [`Problem::into_sorted`] has it. They have no address yet.
    pub(crate) fn into_sorted(mut self, x_is_sorted: bool, target: Target) -> Self {
        let problem = self.problem().into_sorted(target);
        let routed = self.routed.as_mut().expect("the call is routed");
        let rows = routed.class.routes.most_rows(problem.m, sorted_row_unit(target));
        (self.m, routed.class.is_sorted) = (rows, true);
        self.out = staged_matrix(problem.out.dtype, rows, problem.outputs());
        if routed.class.routes.summed {
            (self.bias, self.residual) = (None, None);
        }
        if !x_is_sorted {
            (self.x, self.prologue) = (staged_matrix(self.x.dtype, rows, self.k), problem.prologue);
            let groups = self.scales.x_group.map_or(1, |size| self.k.div_ceil(size));
            if let Some(Factor::Matrix(scales)) = &mut self.scales.x
                && (groups > 1 || scales.row_stride() != Some(0))
            {
                *scales = staged_matrix(DType::F32, rows.max(2), groups);
            }
        }
        self
    }
}

pub(crate) fn sorted_row_unit(target: Target) -> usize {
    if target.is_gpu() { GPU_ROW_UNIT } else { 1 }
}

impl Problem {
    /// A routed problem, for kernels that read and write rows that are sorted by expert. What belongs to a sum over the
    /// experts is then left to the launch that combines those.
    pub(crate) fn into_sorted(self, target: Target) -> Self {
        let routed @ Routed { routes, result, .. } = self.routed.expect("the problem is routed");
        let may_round = target.is_gpu() && self.m > MOST_EXACT_TOKENS && !self.invariant;
        let (rows, terms) = (
            routes.most_rows(self.m, sorted_row_unit(target)),
            if may_round || !routes.summed { result } else { DType::F32 },
        );
        Self {
            x: staged_matrix(self.x.dtype, rows, self.k).class(),
            bias: self.bias.filter(|_| !routes.summed),
            fused: self.fused && !routes.summed,
            routed: Some(Routed { is_sorted: true, ..routed }),
            prologue: self.prologue.with(Step::Sort),
            out: staged_matrix(terms, rows, self.outputs()).class(),
            ..self
        }
    }

    /// The rows that x and the result of a GPU kernel have room for.
    pub(crate) fn rows(&self) -> usize {
        self.routed.map_or(self.m, |it| it.routes.most_rows(self.m, GPU_ROW_UNIT))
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
