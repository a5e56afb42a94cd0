//! What the tools need to time a call with a cold weight, and the read of that weight which is its floor.

use std::ops::Range;

use crate::error::{Result, ensure};
use crate::{Device, Stream, View, Weight};

/// A copy of a weight in new memory.
pub fn duplicate(weight: &Weight, device: Device) -> Result<Weight> {
    weight.copy_to(device.into())
}

/// All the memory of a weight.
pub fn bytes_of(weight: &Weight) -> View<'_> {
    weight.memory()
}

/// A way to read a weight and do nothing else. Processors differ in which is fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// One stream to a CPU thread. A GPU waits for the previous kernel before it starts, as PyTorch's kernels do.
    Plain,
    /// Eight streams to a CPU thread. A GPU starts while the previous kernel still runs.
    Overlapped,
}

/// Queues a kernel that reads some `bytes` of an operand of ours, down to a whole vector or cache line.
pub fn read_only(operand: &View<'_>, bytes: Range<usize>, reading: Reading, stream: &Stream) -> Result<()> {
    let (span, device) = (operand.span(), operand.device());
    let (start, end, bytes) = (span.start + bytes.start, span.start + bytes.end, bytes.len());
    ensure!(end <= span.end && start.is_multiple_of(16), InvalidArgument, "the operand has no {bytes} aligned bytes");
    ensure!(stream.device() == device, InvalidArgument, "the operand and the stream are on different devices");
    // SAFETY: the bytes lie within the operand.
    unsafe {
        match (device, reading) {
            (Device::Cpu, Reading::Plain) => crate::cpu::read_only::<1>(start, bytes),
            (Device::Cpu, Reading::Overlapped) => crate::cpu::read_only::<8>(start, bytes),
            _ => crate::gpu::read_only(start, bytes, reading == Reading::Overlapped, stream),
        }
    }
}

/// Captures what `queue` puts on a GPU's stream as a graph, and returns the seconds of each replay.
pub fn time_graph(stream: &Stream, replays: usize, queue: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
    stream.device().gpu_driver()?.time_graph(stream.as_raw(), replays, queue)
}
