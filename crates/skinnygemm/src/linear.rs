//! The linear operation: operands → checked problem → plan → launch.

use std::rc::Rc;

use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::{Call, Operands, Output, Problem, WeightRef};
use crate::plan::{self, Kernel, Launcher, Plan, Queue, Request};
use crate::target::Target;
use crate::tensor::{Allocator, Device, Stream, Tensor, View, ViewMut};
use crate::{cpu, gpu};

fn kernels(target: &Target) -> &'static [&'static dyn Kernel] {
    if target.is_gpu() { gpu::KERNELS } else { cpu::KERNELS }
}

pub(crate) fn explain(problem: &Problem, target: Target, device: Option<Device>, request: &Request) -> Result<Plan> {
    Ok(plan::select(kernels(&target), problem, target, device, request)?.explain())
}

/// `y = x · Wᵀ + bias`, summed in f32 and rounded once. `x` is `[..., K]`, the weight `[N, K]` and `y` `[..., N]`.
///
/// ```
/// use skinnygemm::{Linear, View, Weight};
///
/// let dense = [1f32, 2.0, 7.0, -8.0, 0.0, 4.0];
/// let weight = Weight::quantize(View::new(&dense, &[2, 3])?, "int4".parse()?)?;
/// let y = Linear::input(View::new(&[1f32, 1.0, 2.0], &[1, 3])?).weight(&weight).run()?;
/// assert_eq!(y.to_vec::<f32>()?, [17.0, 0.0]);
/// # Ok::<(), skinnygemm::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "call run, run_into or explain"]
pub struct Linear<'a> {
    operands: Operands<'a>,
    request: Request,
    stream: Option<&'a Stream>,
    allocator: Option<&'a dyn Allocator>,
}

/// A [`Linear`] that has its input, and needs its weight.
#[must_use = "call weight"]
pub struct LinearInput<'a>(View<'a>);

impl<'a> LinearInput<'a> {
    /// A [`Weight`](crate::Weight), or a dense `[N, K]` tensor with any strides.
    pub fn weight(self, weight: impl Into<WeightRef<'a>>) -> Linear<'a> {
        let operands = Operands { x: self.0, weight: weight.into(), bias: None, out_dtype: None };
        Linear { operands, request: Request::default(), stream: None, allocator: None }
    }
}

impl<'a> Linear<'a> {
    /// Starts a call from its activations: f32, f16 or bf16.
    pub fn input(x: impl Into<View<'a>>) -> LinearInput<'a> {
        LinearInput(x.into())
    }

    /// Adds a tensor that is `[N]` or broadcasts to `[..., N]`.
    pub fn bias(mut self, bias: impl Into<View<'a>>) -> Self {
        self.operands.bias = Some(bias.into());
        self
    }

    /// The type of the result. By default it is that of `out`, or else that of `x`.
    pub fn out_dtype(mut self, dtype: DType) -> Self {
        self.operands.out_dtype = Some(dtype);
        self
    }

    /// Forbids emulation, operand copies and the generic kernel. A call that needs one of them fails.
    pub fn strict(mut self, strict: bool) -> Self {
        self.request.strict = strict;
        self
    }

    /// Overrides the rule with `NAME` or `NAME:PARAMETER=VALUE,...`, as in [`Plan::candidates`].
    pub fn kernel(mut self, kernel: impl Into<String>) -> Self {
        self.request.kernel = Some(kernel.into());
        self
    }

    /// Queues the work on `stream` instead of the device's default stream.
    pub fn stream(mut self, stream: &'a Stream) -> Self {
        self.stream = Some(stream);
        self
    }

    /// Takes scratch memory on a GPU from `allocator` instead of the driver's stream-ordered pool.
    pub fn allocator(mut self, allocator: &'a dyn Allocator) -> Self {
        self.allocator = Some(allocator);
        self
    }

    /// The shape and type of the result, for a caller that allocates it.
    pub fn output(&self) -> Result<(Vec<usize>, DType)> {
        during_linear(|| self.operands.output(None).map(|Output { shape, dtype }| (shape.to_vec(), dtype)))
    }

    /// Runs into a new tensor. On a GPU, allocating and freeing it may synchronize: use [`run_into`](Self::run_into)
    /// in a loop.
    pub fn run(&self) -> Result<Tensor> {
        during_linear(|| {
            let (mut call, Output { shape, dtype }) = (self.check(None)?, self.operands.output(None)?);
            let launcher = self.launcher(&call)?;
            let mut out = Tensor::for_output(dtype, &shape, call.device)?;
            call.out.address = out.view_mut().0.address;
            self.launch(launcher, &call).map(|()| out)
        })
    }

    /// Runs into `out`, which may have any strides but must overlap neither itself nor an operand.
    /// A call that is refused leaves it untouched.
    pub fn run_into<'b>(&self, out: impl Into<ViewMut<'b>>) -> Result<()> {
        during_linear(|| {
            let call = self.check(Some(&out.into().0))?;
            self.launch(self.launcher(&call)?, &call)
        })
    }

    /// How [`run`](Self::run) would go: on the operands' device, or on a `target` that need not be present.
    pub fn explain(&self, target: Option<Target>) -> Result<Plan> {
        self.plan(None, target)
    }

    /// How [`run_into`](Self::run_into) would go.
    pub fn explain_into(&self, out: &View<'_>, target: Option<Target>) -> Result<Plan> {
        self.plan(Some(out), target)
    }

    fn plan(&self, out: Option<&View<'_>>, target: Option<Target>) -> Result<Plan> {
        during_linear(|| {
            let call = self.check(out)?;
            match target {
                Some(target) => explain(&call.problem(), target, None, &self.request),
                None => explain(&call.problem(), call.device.target()?, Some(call.device), &self.request),
            }
        })
    }

    fn check(&self, out: Option<&View<'_>>) -> Result<Call<'a>> {
        let call = self.operands.check(out)?;
        let device = self.stream.map_or(call.device, Stream::device);
        ensure!(device == call.device, InvalidArgument, "x is on {} but the stream is on {device}", call.device);
        Ok(call)
    }

    /// `None` where there is nothing to write. The options are checked even then.
    fn launcher(&self, call: &Call<'_>) -> Result<Option<Rc<dyn Launcher>>> {
        let select = |problem: &Problem| {
            let target = call.device.target()?;
            plan::select(kernels(&target), problem, target, Some(call.device), &self.request)
        };
        let problem = call.problem();
        if problem.is_empty() {
            return select(&problem).map(|_| None);
        }
        plan::launcher((problem, call.device, self.request.clone()), |key| {
            select(&key.0)?.winner().method.load(call.device)
        })
        .map(Some)
    }

    fn launch(&self, launcher: Option<Rc<dyn Launcher>>, call: &Call<'_>) -> Result<()> {
        let default = Stream::default_on(call.device);
        let queue = Queue { stream: self.stream.unwrap_or(&default), allocator: self.allocator };
        // SAFETY: the launcher was loaded for this call's problem, and the views vouch for the addresses.
        launcher.map_or(Ok(()), |launcher| unsafe { launcher.launch(call, &queue) })
    }
}

fn during_linear<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|cause| cause.during("linear"))
}
