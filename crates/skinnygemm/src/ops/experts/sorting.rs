//! The three small operations around projections of many tokens: sorting the pairs by expert, copying x into that
//! order, and bringing the results back.

use crate::dtype::DType;
use crate::ops::{Matrix, Operation, Routing, Sorted};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SortProblem;

/// Writes all that [`Sorted`] names, with a table for each of two sizes of tile. There is at least one pair.
pub(crate) struct SortCall {
    pub routing: Routing,
    pub to: [Sorted; 2],
    pub tile_rows: [u32; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PermuteProblem {
    /// The bytes of an element.
    pub size: usize,
    /// Whether the rows of x are whole, aligned vectors of 16 bytes, which keep their order.
    pub has_vectors: bool,
    /// Whether each expert takes the columns in an order of its own.
    pub reorders: bool,
}

/// `out[rows[pair], i] = x[pair / pairs_per_row, columns[expert, i]]`, or zero where that is no column.
pub(crate) struct PermuteCall {
    pub routing: Routing,
    pub rows: usize,
    pub pairs_per_row: usize,
    /// The columns of `out`.
    pub k: usize,
    pub x: Matrix,
    pub out: Matrix,
    /// The address of `[experts, k]` u32 in an act-order stack.
    pub columns: Option<usize>,
    /// The scales of x, their f32 copy, and how many a row has.
    pub scales: Option<(Matrix, Matrix, usize)>,
}

impl PermuteCall {
    pub(crate) fn problem(&self) -> PermuteProblem {
        let (size, reorders) = (self.x.dtype.size(), self.columns.is_some());
        let has_vectors = !reorders && self.x.class().has_vector_rows() && (self.k * size).is_multiple_of(16);
        PermuteProblem { size, has_vectors, reorders }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CombineProblem {
    pub terms: DType,
    pub out: DType,
}

/// Each row of `out` is the sum of `terms[rows[pair]] + weight · bias[expert]` over its pairs, and of its residual.
pub(crate) struct CombineCall {
    pub routing: Routing,
    pub rows: usize,
    pub pairs_per_row: usize,
    /// The rows and columns of `out`.
    pub shape: [usize; 2],
    /// Its rows are whole, aligned vectors of 16 bytes.
    pub terms: Matrix,
    pub bias: Option<Matrix>,
    pub residual: Option<Matrix>,
    pub out: Matrix,
}

impl CombineCall {
    pub(crate) fn problem(&self) -> CombineProblem {
        CombineProblem { terms: self.terms.dtype, out: self.out.dtype }
    }
}

macro_rules! small_operation {
    ($($problem:ty: $call:ty, $title:literal;)*) => {$(
        impl Operation for $problem {
            type Call<'a> = $call;

            fn is_empty(&self) -> bool {
                false
            }

            fn uses(&self, _: DType) -> bool {
                false
            }

            fn title(&self) -> String {
                $title.into()
            }

            fn extent(call: &$call) -> String {
                format!(" M={} top_k={}", call.routing.tokens, call.routing.top_k)
            }
        }
    )*};
}

small_operation! {
    SortProblem: SortCall, "sort tokens by expert";
    PermuteProblem: PermuteCall, "copy x into the order of its experts";
    CombineProblem: CombineCall, "combine the results of experts";
}
