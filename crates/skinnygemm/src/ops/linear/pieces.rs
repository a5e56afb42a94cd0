//! Cuts a call into batches of rows, so that the copies of x stay within the scratch memory.

use super::check::Operands;
use crate::ops::common::Scale;
use crate::tensor::View;

/// Cuts the axis that has `behind` others behind it, unless the view is broadcast along it.
fn narrow<'a>(view: &View<'a>, behind: usize, start: usize, len: usize) -> View<'a> {
    let mut view = view.clone();
    if let Some(axis) = view.shape.len().checked_sub(behind + 1).filter(|&axis| view.shape[axis] > 1) {
        (view.address, view.shape[axis]) = (view.address.wrapping_add_signed(start as isize * view.strides[axis]), len);
    }
    view
}

impl<'a> Operands<'a> {
    /// Hands `visit` pieces of at most `most_rows`, each with its part of the result, until it gives `false`.
    pub(crate) fn for_each_piece<E>(
        &self,
        out: Option<&View<'a>>,
        most_rows: usize,
        visit: &mut impl FnMut(&Self, Option<&View<'a>>) -> Result<bool, E>,
    ) -> Result<bool, E> {
        let leading = &self.x.shape[..self.x.shape.len() - 1];
        let rows = leading.iter().fold(1usize, |rows, &size| rows.saturating_mul(size));
        let Some(axis) = leading.iter().position(|&size| size > 1).filter(|_| rows > most_rows) else {
            return visit(self, out);
        };
        let (size, behind) = (leading[axis], leading.len() - axis);
        let pieces = size.div_ceil((most_rows / (rows / size)).max(1));
        for (start, end) in (0..pieces).map(|i| (i * size / pieces, (i + 1) * size / pieces)) {
            let cut = |view: &View<'a>| narrow(view, behind, start, end - start);
            let x_scale =
                self.x_scale.as_ref().map(|scale| scale.view().map_or(scale.clone(), |it| Scale::from(cut(it))));
            let (bias, residual) = (self.bias.as_ref().map(cut), self.residual.as_ref().map(cut));
            let piece = Self { x: cut(&self.x), bias, residual, x_scale, ..self.clone() };
            if !piece.for_each_piece(out.map(cut).as_ref(), most_rows, visit)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
