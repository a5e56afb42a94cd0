//! Cuts a call into batches of tokens, so that what grows with them stays within the scratch memory.

use crate::tensor::View;

/// Cuts the axis that has `behind` others behind it, unless the view is broadcast along it.
pub(super) fn narrow<'a>(view: &View<'a>, behind: usize, start: usize, len: usize) -> View<'a> {
    let mut view = view.clone();
    if let Some(axis) = view.shape.len().checked_sub(behind + 1).filter(|&axis| view.shape[axis] > 1) {
        (view.address, view.shape[axis]) = (view.address.wrapping_add_signed(start as isize * view.strides[axis]), len);
    }
    view
}

/// Operands whose leading dimensions are tokens.
pub(crate) trait Batch: Sized {
    fn leading(&self) -> &[usize];

    /// Some of the tokens. `behind` counts the axes behind the one that is cut, in a tensor with a row for each token.
    fn cut(&self, behind: usize, start: usize, len: usize) -> Self;

    /// Hands `visit` pieces of at most `most_tokens`, each with its part of the result, until it gives `false`.
    fn for_each_piece<'a, E>(
        &self,
        out: Option<&View<'a>>,
        most_tokens: usize,
        visit: &mut impl FnMut(&Self, Option<&View<'a>>) -> Result<bool, E>,
    ) -> Result<bool, E> {
        let leading = self.leading();
        let tokens = leading.iter().fold(1usize, |tokens, &size| tokens.saturating_mul(size));
        let Some(axis) = leading.iter().position(|&size| size > 1).filter(|_| tokens > most_tokens) else {
            return visit(self, out);
        };
        let size = leading[axis];
        let pieces = size.div_ceil((most_tokens / (tokens / size)).max(1));
        for (start, end) in (0..pieces).map(|i| (i * size / pieces, (i + 1) * size / pieces)) {
            let out = out.map(|out| narrow(out, out.shape.len() - axis - 1, start, end - start));
            if !self.cut(leading.len() - axis, start, end - start).for_each_piece(out.as_ref(), most_tokens, visit)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
