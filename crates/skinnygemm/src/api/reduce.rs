//! Reductions.

use super::options::{Options, during, option_setters, runners};
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::reduce::{Finish, Fold, ReduceOperands};
use crate::plan::Plan;
use crate::target::Target;
use crate::tensor::View;

/// Reduces a tensor of floats, i32, u32, i64 or u64 over some axes, by default all of them.
///
/// Floats are combined in f32, or in f64 if x or the result has that type, in a fixed tree. NaN propagates. Integers
/// are combined exactly.
///
/// ```
/// use skinnygemm::{DType, Reduce, View, f16};
///
/// let x = [2048.0, 1.0].map(f16::from_f32);
/// let sum = Reduce::sum(View::new(&x, &[1, 2])?).axes(&[-1]).out_dtype(DType::F32).run()?;
/// assert_eq!(sum.to_vec::<f32>()?, [2049.0]);
/// # Ok::<(), skinnygemm::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "call run, run_into or explain"]
pub struct Reduce<'a> {
    operands: ReduceOperands<'a>,
    options: Options<'a>,
}

impl<'a> Reduce<'a> {
    fn new(fold: Fold, finish: Finish, x: View<'a>) -> Self {
        let operands = ReduceOperands { fold, finish, x, axes: None, keep_dims: false, out_dtype: None };
        Self { operands, options: Options::default() }
    }

    /// The sum, which is 0 over nothing. One that an integer result cannot hold wraps around.
    pub fn sum(x: impl Into<View<'a>>) -> Self {
        Self::new(Fold::Sum, Finish::Nothing, x.into())
    }

    /// The mean, which is NaN over nothing. An integer result is rounded toward zero, and is 0 over nothing.
    pub fn mean(x: impl Into<View<'a>>) -> Self {
        Self::new(Fold::Sum, Finish::Mean, x.into())
    }

    /// The greatest value. Over nothing it is the lowest of the type of x, which for floats is -∞.
    pub fn max(x: impl Into<View<'a>>) -> Self {
        Self::new(Fold::Max, Finish::Nothing, x.into())
    }

    /// The least value. Over nothing it is the highest of the type of x, which for floats is ∞.
    pub fn min(x: impl Into<View<'a>>) -> Self {
        Self::new(Fold::Min, Finish::Nothing, x.into())
    }

    /// The greatest magnitude, which is 0 over nothing.
    pub fn absmax(x: impl Into<View<'a>>) -> Self {
        Self::new(Fold::AbsMax, Finish::Nothing, x.into())
    }

    /// The axes to reduce, where -1 is the last. An empty list reduces none.
    pub fn axes(mut self, axes: &[isize]) -> Self {
        self.operands.axes = Some(axes.into());
        self
    }

    /// Keeps each reduced axis with a size of 1.
    pub fn keep_dims(mut self, keep_dims: bool) -> Self {
        self.operands.keep_dims = keep_dims;
        self
    }

    /// The type of the result. By default it is that of `out`, or else that of x, and bf16 for an x of one byte.
    pub fn out_dtype(mut self, dtype: DType) -> Self {
        self.operands.out_dtype = Some(dtype);
        self
    }

    option_setters!();
    runners!();

    fn name(&self) -> &'static str {
        self.operands.fold.name(self.operands.finish)
    }

    fn plan(&self, out: Option<&View<'_>>, target: Option<Target>) -> Result<Plan> {
        self.options.explain(&self.operands.check(out)?.0, self.operands.x.device, target)
    }

    fn launch(&self, out: &View<'_>) -> Result<()> {
        let ((problem, addresses), device) = (self.operands.check(Some(out))?, self.operands.x.device);
        // SAFETY: the views vouch for the addresses.
        unsafe { self.options.launch(&self.options.load(problem, device)?, &addresses, device) }
    }
}
