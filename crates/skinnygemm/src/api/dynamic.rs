//! Quantizing activations with scales of their own.

use super::options::{Options, during, option_setters};
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::dynamic::DynamicOperands;
use crate::plan::{Dispatch, Plan};
use crate::target::Target;
use crate::tensor::{Tensor, View, ViewMut};
use crate::weight::Format;

const NAME: &str = "dynamic_quantize";

/// Gives codes and scales such that `x ≈ codes * scales`.
///
/// A scale is its values' greatest magnitude over the largest code, or 1 where they are all zero. For `x [..., K]` the
/// scales are a scalar for `tensor`, `[..., 1]` for `channel` and `[..., groups]` for groups. They are f32 unless the
/// format names a type, to which they are then rounded up.
///
/// ```
/// use skinnygemm::{DynamicQuantize, View};
///
/// let x = View::new(&[0f32, 0.0, 254.0, -6.0], &[2, 2])?;
/// let (codes, scales) = DynamicQuantize::new(x, "int8".parse()?).run()?;
/// assert_eq!((codes.to_vec::<i8>()?, scales.to_vec::<f32>()?), (vec![0, 0, 127, -3], vec![1.0, 2.0]));
/// # Ok::<(), skinnygemm::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "call run, run_into or explain"]
pub struct DynamicQuantize<'a> {
    operands: DynamicOperands<'a>,
    options: Options<'a>,
}

impl<'a> DynamicQuantize<'a> {
    /// x is f32, f16 or bf16, and the format's element is int4, int8, an FP8 type or e2m1.
    pub fn new(x: impl Into<View<'a>>, format: Format) -> Self {
        Self { operands: DynamicOperands { x: x.into(), format }, options: Options::default() }
    }

    option_setters!();

    /// The shapes and types of the codes and the scales, for a caller that allocates them.
    pub fn outputs(&self) -> Result<[(Vec<usize>, DType); 2]> {
        during(NAME, || Ok(self.operands.outputs()?.map(|output| (output.shape.to_vec(), output.dtype))))
    }

    /// Runs into new tensors of codes and scales.
    pub fn run(&self) -> Result<(Tensor, Tensor)> {
        let [codes, scales] =
            self.outputs()?.map(|(shape, dtype)| Tensor::for_output(dtype, &shape, self.operands.x.device));
        let (mut codes, mut scales) = during(NAME, || Ok((codes?, scales?)))?;
        self.run_into(&mut codes, &mut scales).map(|()| (codes, scales))
    }

    /// A call that is refused leaves both untouched.
    pub fn run_into<'b>(&self, codes: impl Into<ViewMut<'b>>, scales: impl Into<ViewMut<'b>>) -> Result<()> {
        during(NAME, || self.launch([&codes.into().0, &scales.into().0]))
    }

    /// The plan of the conversion, which the `kernel` option steers. The scales come from a reduction before it.
    pub fn explain(&self, target: Option<Target>) -> Result<Plan> {
        during(NAME, || self.plan(None, target))
    }

    /// How [`run_into`](Self::run_into) would go.
    pub fn explain_into(&self, codes: &View<'_>, scales: &View<'_>, target: Option<Target>) -> Result<Plan> {
        during(NAME, || self.plan(Some([codes, scales]), target))
    }

    fn plan(&self, outs: Option<[&View<'_>; 2]>, target: Option<Target>) -> Result<Plan> {
        self.options.explain(&self.operands.check(outs)?.codes.problem(), self.operands.x.device, target)
    }

    fn launch(&self, outs: [&View<'_>; 2]) -> Result<()> {
        let (call, device) = (self.operands.check(Some(outs))?, self.operands.x.device);
        let conversion = self.options.load(call.codes.problem(), device)?;
        // SAFETY: each plan is loaded for its own problem, and the views vouch for the addresses.
        unsafe {
            for (problem, addresses) in call.scales {
                self.options.dispatch(problem, &addresses, device)?;
            }
            self.options.launch(&conversion, &call.codes, device)
        }
    }
}
