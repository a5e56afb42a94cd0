//! What this project's own tools need. It is no part of the stable interface.

mod code;
mod weights;

pub use code::*;
pub use weights::*;

pub use crate::driver::set_site_folders;
pub use crate::observe::Observer;
pub use crate::ops::{Signature, Traits};
pub use crate::threads::adopt_openmp;
pub use crate::tuning::{Entry, Line, Listed, Table, Timing, decode_text, read_shapes, read_sheet};

use crate::api;
use crate::error::{Result, ensure};
use crate::plan::Request;
use crate::{DType, Device, Format, Plan, Stream, Target, View};

/// For the fronts, whose arguments are optional.
pub trait With: Sized {
    /// Calls a builder's setter if there is a value for it.
    fn with<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<T> With for T {}

/// Where a call without operands is planned, and with which options.
#[derive(Clone, Copy, Debug)]
pub struct Planner<'a> {
    /// What the plan is for.
    pub target: Target,
    /// What it is checked against.
    pub device: Option<Device>,
    /// The `kernel` option.
    pub kernel: Option<&'a str>,
    /// The `strict` option.
    pub strict: bool,
}

impl Planner<'_> {
    /// For a target that need not be present.
    pub fn new(target: Target) -> Self {
        Self { target, device: None, kernel: None, strict: false }
    }

    /// The plan of a call with contiguous operands.
    pub fn explain(&self, signature: &Signature) -> Result<Plan> {
        let request = Request { kernel: self.kernel.map(String::from), strict: self.strict };
        api::explain(&signature.problem()?, self.target, self.device, &request)
    }
}

/// The key of a linear call's plan in a tuning table.
pub fn signature(plan: &Plan) -> Option<Signature> {
    plan.signature
}

/// The full format of a weight that is quantized from an array of `dtype`.
pub fn format_for(format: Format, dtype: DType) -> Format {
    format.for_activations(dtype)
}

/// NVIDIA's usable GPUs and then AMD's, or why there is none.
pub fn gpus_by_maker() -> Vec<Result<Vec<Device>>> {
    Device::gpus_by_maker().collect()
}

/// The addresses from the lowest byte of a view to the highest.
pub fn span(view: &View<'_>) -> std::ops::Range<usize> {
    view.span()
}

/// The two as one view, if `next` goes on where `first` ends along the first axis.
pub fn followed_by<'a>(first: &View<'a>, next: &View<'a>) -> Option<View<'a>> {
    let ((rows, inner), (more, next_inner)) = (first.shape.split_first()?, next.shape.split_first()?);
    let follows = (first.dtype, first.device, inner, &first.strides)
        == (next.dtype, next.device, next_inner, &next.strides)
        && first.address.checked_add_signed(first.strides[0].checked_mul(*rows as isize)?) == Some(next.address);
    let mut joined = first.clone();
    joined.shape[0] += more;
    follows.then_some(joined)
}

/// Tells the system that a large result on the CPU, which was just allocated, is about to be written whole. Without
/// huge pages, its page faults take longer than most operations do.
pub fn ask_for_huge_pages(result: &View<'_>) {
    const PAGE: usize = 2 << 20;
    let span = if result.device == Device::Cpu { result.span() } else { 0..0 };
    let (start, end) = (span.start.next_multiple_of(PAGE), span.end / PAGE * PAGE);
    if cfg!(target_os = "linux") && start + PAGE < end {
        // SAFETY: the advice changes no byte, and may be turned down.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(start as *mut _, end - start, libc::MADV_HUGEPAGE)
        };
    }
}

/// Compiles or loads a plan's device code ahead of its first call.
pub fn preload(plan: &Plan, device: Device) -> Result<()> {
    plan.sources.iter().try_for_each(|source| device.gpu_driver()?.load(source).map(drop))
}

/// A way to read a weight and do nothing else. Processors differ in which is fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// One stream to a CPU thread. A GPU waits for the previous kernel before it starts, as PyTorch's kernels do.
    Plain,
    /// Eight streams to a CPU thread. A GPU starts while the previous kernel still runs.
    Overlapped,
}

/// Queues a kernel that reads the first `bytes` of an operand of ours, down to a whole vector or cache line.
pub fn read_only(operand: &View<'_>, bytes: usize, reading: Reading, stream: &Stream) -> Result<()> {
    let (span, device) = (operand.span(), operand.device());
    ensure!(
        bytes <= span.len() && span.start.is_multiple_of(16),
        InvalidArgument,
        "the operand has no {bytes} aligned bytes"
    );
    ensure!(stream.device() == device, InvalidArgument, "the operand and the stream are on different devices");
    // SAFETY: the bytes lie within the operand.
    unsafe {
        match (device, reading) {
            (Device::Cpu, Reading::Plain) => crate::cpu::read_only::<1>(span.start, bytes),
            (Device::Cpu, Reading::Overlapped) => crate::cpu::read_only::<8>(span.start, bytes),
            _ => crate::gpu::read_only(span.start, bytes, reading == Reading::Overlapped, stream),
        }
    }
}

/// Captures what `queue` puts on a GPU's stream as a graph, and returns the seconds of each replay.
pub fn time_graph(stream: &Stream, replays: usize, queue: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
    stream.device().gpu_driver()?.time_graph(stream.as_raw(), replays, queue)
}
