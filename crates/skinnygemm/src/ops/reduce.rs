//! Sums and extremes over some axes.

use super::Operation;
use super::common::{Output, check_axis, check_place, check_type};
use super::walk::{Axis, Walk, X};
use crate::dtype::DType::{self, *};
use crate::error::{Result, ensure};
use crate::limits::MOST_REDUCED;
use crate::tensor::{Dims, View};

const FLOATS: [DType; 8] = [F64, F32, F16, BF16, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ];
const INTEGERS: [DType; 4] = [I32, U32, I64, U64];

/// How values combine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fold {
    Sum,
    Max,
    Min,
    AbsMax,
}

impl Fold {
    /// The name of the operation.
    pub(crate) fn name(self, finish: Finish) -> &'static str {
        match (self, finish) {
            (Fold::Sum, Finish::Mean) => "reduce_mean",
            (Fold::Sum, _) => "reduce_sum",
            (Fold::Max, _) => "reduce_max",
            (Fold::Min, _) => "reduce_min",
            (Fold::AbsMax, _) => "reduce_absmax",
        }
    }
}

/// What becomes of the combined value before it is rounded to the output type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Finish {
    Nothing,
    /// It is divided by the number of values.
    Mean,
    /// It is divided by this, the largest code, in f32. 0 becomes 1, and the rounding to the output type goes up,
    /// as far as its largest value.
    Scale(u32),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ReduceProblem {
    pub fold: Fold,
    pub finish: Finish,
    pub x: DType,
    pub out: DType,
    /// From one output to the next.
    pub kept: Walk,
    /// Over the values of one output.
    pub reduced: Walk,
    /// Whether x starts at a multiple of 16 bytes.
    pub aligned: bool,
}

impl ReduceProblem {
    /// Whether floats are combined in f64, not f32.
    pub(crate) fn is_double(&self) -> bool {
        self.x == F64 || self.out == F64
    }

    /// Whether neighbours in memory belong to different outputs.
    pub(crate) fn runs_along_kept(&self) -> bool {
        let distance = |walk: &Walk| walk.inner().strides[X].unsigned_abs().wrapping_sub(1);
        distance(&self.kept) < distance(&self.reduced)
    }
}

impl Operation for ReduceProblem {
    /// The addresses of x and the result.
    type Call<'a> = [usize; 2];

    fn is_empty(&self) -> bool {
        self.kept.len() == 0
    }

    fn uses(&self, dtype: DType) -> bool {
        self.x == dtype || self.out == dtype
    }

    fn title(&self) -> String {
        let Self { fold, finish, x, out, kept, reduced, .. } = self;
        format!("{} {x} -> {out} outputs={} values={}", fold.name(*finish), kept.len(), reduced.len())
    }
}

/// A caller's operands, unchecked.
#[derive(Clone, Debug)]
pub(crate) struct ReduceOperands<'a> {
    pub fold: Fold,
    pub finish: Finish,
    pub x: View<'a>,
    /// `None` for all.
    pub axes: Option<Dims<isize>>,
    pub keep_dims: bool,
    pub out_dtype: Option<DType>,
}

impl ReduceOperands<'_> {
    /// For each dimension, whether it is reduced.
    fn marks(&self) -> Result<Dims<bool>> {
        let mut marks: Dims<bool> = self.x.shape.iter().map(|_| self.axes.is_none()).collect();
        for &given in self.axes.iter().flatten() {
            let axis = check_axis(given, &self.x.shape)?;
            ensure!(!marks[axis], InvalidArgument, "axis {axis} of x {:?} is named twice in axes", self.x.shape);
            marks[axis] = true;
        }
        Ok(marks)
    }

    pub(crate) fn output(&self, out: Option<DType>) -> Result<Output> {
        let x = self.x.dtype;
        check_type("x", x, FLOATS.into_iter().chain([E2M1, E8M0]).chain(INTEGERS))?;
        let dtype = Output::asked_type(self.out_dtype, out)?.unwrap_or(if x.size() == 1 { BF16 } else { x });
        let allowed = FLOATS.into_iter().chain(INTEGERS.into_iter().filter(|_| !x.is_float()));
        check_type(if out.is_some() { "out" } else { "out_dtype" }, dtype, allowed)?;
        let size = |(&size, reduced): (&usize, bool)| if reduced { self.keep_dims.then_some(1) } else { Some(size) };
        Ok(Output { shape: self.x.shape.iter().zip(self.marks()?).filter_map(size).collect(), dtype })
    }

    pub(crate) fn check(&self, out: Option<&View<'_>>) -> Result<(ReduceProblem, [usize; 2])> {
        let (x, output) = (&self.x, self.output(out.map(View::dtype))?);
        check_place("x", x, x.device)?;
        let out = output.view(out, x.device, &[("x", Some(x))])?;
        let (mut kept, mut reduced, mut out_strides) = (Dims::new(), Dims::new(), out.strides.iter().copied());
        for ((size, stride), is_reduced) in x.axes().zip(self.marks()?) {
            let out_stride =
                if is_reduced && !self.keep_dims { 0 } else { out_strides.next().expect("the shape fits") };
            match is_reduced {
                true => reduced.push(Axis { size, strides: [stride, 0, 0, 0] }),
                false => kept.push(Axis { size, strides: [stride, out_stride, 0, 0] }),
            }
        }
        check_count(x)?;
        let problem = ReduceProblem {
            fold: self.fold,
            finish: self.finish,
            x: x.dtype,
            out: out.dtype,
            kept: Walk::new(kept, X)?,
            reduced: Walk::new(reduced, X)?,
            aligned: x.address.is_multiple_of(16),
        };
        Ok((problem, [x.address, out.address]))
    }
}

/// A broadcast view can have more elements than could ever be visited.
pub(super) fn check_count(x: &View<'_>) -> Result<()> {
    let count = x.shape.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
    ensure!(
        count <= MOST_REDUCED,
        InvalidArgument,
        "x {:?} has more than the limit of {MOST_REDUCED} elements",
        x.shape
    );
    Ok(())
}
