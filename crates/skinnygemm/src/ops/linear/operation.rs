//! What the planner asks of a linear problem.

use super::call::Call;
use super::problem::{Problem, WeightClass};
use super::prologue::Prologue;
use super::signature::Signature;
use crate::dtype::DType;
use crate::ops::Operation;

impl Operation for Problem {
    type Call<'a> = Call<'a>;

    fn is_empty(&self) -> bool {
        self.pairs() == 0 || self.n == 0
    }

    fn uses(&self, dtype: DType) -> bool {
        let of_weight = match self.weight {
            WeightClass::Dense { matrix, .. } => [Some(matrix.dtype), None],
            WeightClass::Quantized { format, .. } => {
                [format.element().tensor_type().filter(|codes| codes.is_float()), format.scale_type()]
            }
        };
        self.x.dtype == dtype || self.out.dtype == dtype || of_weight.contains(&Some(dtype))
    }

    fn title(&self) -> String {
        format!("linear {}", Signature::of(self))
    }

    fn prologue(&self) -> Prologue {
        self.prologue
    }

    fn signature(&self) -> Option<Signature> {
        Some(Signature::of(self))
    }
}
