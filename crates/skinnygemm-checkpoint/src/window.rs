//! A rectangle of a layer, and how to take one from a file without touching the rest.

use std::ops::Range;
use std::sync::Arc;

use crate::tensor::Tensor;

/// Some rows, and some columns.
pub(crate) type Window = [Range<usize>; 2];

/// The smallest window around `wanted` whose edges are at multiples of `units`, or at those of the matrix.
pub(crate) fn widened(wanted: &Window, units: [usize; 2], shape: [usize; 2]) -> Window {
    [0, 1].map(|i| wanted[i].start / units[i] * units[i]..wanted[i].end.next_multiple_of(units[i]).min(shape[i]))
}

/// The units that `range` touches.
pub(crate) fn in_units(range: &Range<usize>, unit: usize) -> Range<usize> {
    range.start / unit..range.end.div_ceil(unit)
}

/// Values of `width` to a row.
pub(crate) fn cut<T: Copy>(values: &[T], width: usize, [rows, columns]: &Window) -> Vec<T> {
    let runs: Vec<_> = rows.clone().map(|row| &values[row * width..][columns.clone()]).collect();
    runs.concat()
}

impl Tensor {
    /// A part of it, seen as a matrix of `height` rows whose values have `bits` each. The part must start at a byte.
    pub(crate) fn window(&self, height: usize, bits: usize, [rows, columns]: Window) -> Self {
        let (pitch, shape) = (self.range.len() / height, vec![rows.len(), columns.len()]);
        let bytes = in_units(&(columns.start * bits..columns.end * bits), 8);
        if bytes.len() == pitch {
            let start = self.range.start;
            return Self { shape, range: start + rows.start * pitch..start + rows.end * pitch, ..self.clone() };
        }
        let copy = cut(self.bytes(), pitch, &[rows, bytes]);
        Self { shape, range: 0..copy.len(), decoded: Some(Arc::new(copy)), ..self.clone() }
    }

    /// The bits of each of its values.
    pub(crate) fn bits(&self) -> usize {
        8 * (self.range.len() / self.len())
    }
}
