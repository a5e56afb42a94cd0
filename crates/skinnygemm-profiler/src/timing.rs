//! Times calls on cold operands.

use std::time::{Duration, Instant};

use skinnygemm::internal::timing::{self, Reading};
use skinnygemm::{Device, Result, Stream, Tensor, View, Weight, WeightRef};

/// Calls of one graph, or of one CPU sample.
const LEAST_CALLS: usize = 32;
/// A layer of a few kilobytes would need more copies than is worth it, and stays warm in any real use too.
const MOST_COPIES: usize = 4096;
/// What the kernel between two separated calls reads.
const SEPARATOR_BYTES: usize = 1024;

/// The bytes to rotate over so that no cache still holds a weight when its turn comes again.
pub fn rotation_bytes(device: Device) -> usize {
    if device == Device::Cpu { 512 << 20 } else { 300 << 20 }
}

/// The middle value.
pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The operand that makes most of a call's traffic.
#[allow(missing_docs, reason = "the types say it")]
pub enum Operand {
    Packed(Weight),
    Plain(Tensor),
}

impl Operand {
    fn copy_to(&self, device: Device) -> Result<Self> {
        match self {
            Operand::Packed(weight) => timing::duplicate(weight, device).map(Operand::Packed),
            Operand::Plain(it) => {
                Tensor::from_bytes(&it.to_bytes()?, it.dtype(), it.shape(), device).map(Operand::Plain)
            }
        }
    }

    /// A tensor, or the bytes of a weight.
    pub fn view(&self) -> View<'_> {
        match self {
            Operand::Packed(weight) => timing::bytes_of(weight),
            Operand::Plain(tensor) => tensor.view(),
        }
    }

    /// Its size in memory.
    pub fn bytes(&self) -> usize {
        let view = self.view();
        view.shape().iter().product::<usize>() * view.dtype().size()
    }

    /// As the weight of a call.
    pub fn weight(&self) -> WeightRef<'_> {
        match self {
            Operand::Packed(weight) => weight.into(),
            Operand::Plain(tensor) => tensor.into(),
        }
    }
}

/// How long a measurement goes on.
#[derive(Clone, Copy)]
pub struct Effort {
    /// The replays of a graph on a GPU, and the least samples on a CPU.
    samples: usize,
    /// The least time on a CPU.
    duration: Duration,
    /// The most calls of a graph.
    most_calls: usize,
}

impl Effort {
    /// For a figure that is reported.
    pub const FULL: Self = Self { samples: 9, duration: Duration::from_millis(250), most_calls: usize::MAX };
    /// For one of many.
    pub const BRIEF: Self = Self { samples: 3, duration: Duration::from_millis(40), most_calls: usize::MAX };

    /// For one of tens of thousands, whose calls take about `us` each. The smallest weights then stay in L2.
    pub fn for_calls_of(us: f64) -> Self {
        Self { most_calls: ((2000.0 / us) as usize).clamp(6, 64), ..Self::BRIEF }
    }
}

/// Copies of one operand, used in turn.
pub struct Rotation {
    copies: Vec<Operand>,
    stream: Stream,
    next: usize,
}

/// Queues one call that uses the given copy.
pub type Work<'a> = &'a mut dyn FnMut(&Operand, &Stream) -> Result<()>;

/// The microseconds of a call.
#[derive(Clone, Copy, Debug)]
pub struct Times {
    /// With calls that follow one another.
    pub chained: f64,
    /// On a GPU: with a small kernel behind each, as in a model.
    pub separated: Option<f64>,
}

impl Times {
    /// What the rules and the tuner make least.
    pub fn mean(self) -> f64 {
        self.separated.map_or(self.chained, |separated| self.chained.midpoint(separated))
    }
}

impl Rotation {
    /// Makes the copies on `device`.
    pub fn new(operand: &Operand, device: Device) -> Result<Self> {
        let first = operand.copy_to(device)?;
        let count = rotation_bytes(device).div_ceil(first.bytes().max(1)).clamp(2, MOST_COPIES);
        let mut copies: Vec<_> = (1..count).map(|_| first.copy_to(device)).collect::<Result<_>>()?;
        copies.push(first);
        Ok(Self { copies, stream: Stream::new(device)?, next: 0 })
    }

    /// One of the copies.
    pub fn first(&self) -> &Operand {
        &self.copies[0]
    }

    /// Where they are.
    pub fn device(&self) -> Device {
        self.stream.device()
    }

    /// The microseconds that the host waits for a single call.
    pub fn once(&self, work: Work<'_>) -> Result<f64> {
        let start = Instant::now();
        work(self.first(), &self.stream).and_then(|()| self.stream.synchronize())?;
        Ok(start.elapsed().as_secs_f64() * 1e6)
    }

    /// The copies in turn, without end.
    pub(crate) fn copies(&self) -> impl Iterator<Item = &Operand> {
        self.copies.iter().cycle()
    }

    /// The microseconds of each call in a graph of them.
    pub(crate) fn in_graph(&self, effort: Effort, work: Work<'_>) -> Result<f64> {
        let calls = LEAST_CALLS.next_multiple_of(self.copies.len()).min(effort.most_calls);
        let mut queue = || self.copies().take(calls).try_for_each(|copy| work(copy, &self.stream));
        Ok(median(timing::time_graph(&self.stream, effort.samples, &mut queue)?) / calls as f64 * 1e6)
    }

    fn on_gpu(&self, effort: Effort, work: Work<'_>) -> Result<Times> {
        let first = self.first();
        let separate = |stream: &Stream| {
            timing::read_only(&first.view(), 0..SEPARATOR_BYTES.min(first.bytes()), Reading::Plain, stream)
        };
        let chained = self.in_graph(effort, work)?;
        let both = self.in_graph(effort, &mut |copy, stream| work(copy, stream).and_then(|()| separate(stream)))?;
        Ok(Times { chained, separated: Some(both - self.in_graph(effort, &mut |_, stream| separate(stream))?) })
    }

    /// The median for each of `works`. On a GPU the calls are replayed from a graph. On a CPU the works take turns, so
    /// that a change in the machine's load meets all of them.
    pub fn time<const COUNT: usize>(&mut self, effort: Effort, mut works: [Work<'_>; COUNT]) -> Result<[Times; COUNT]> {
        if self.device() != Device::Cpu {
            let times: Vec<_> = works.into_iter().map(|work| self.on_gpu(effort, work)).collect::<Result<_>>()?;
            return Ok(std::array::from_fn(|i| times[i]));
        }
        let (mut samples, start) = ([const { Vec::new() }; COUNT], Instant::now());
        while samples[0].len() < effort.samples.min(5) || start.elapsed() < effort.duration {
            for (work, samples) in works.iter_mut().zip(&mut samples) {
                self.next = (self.next + 1) % self.copies.len();
                let call = Instant::now();
                work(&self.copies[self.next], &self.stream)?;
                samples.push(call.elapsed().as_secs_f64());
            }
        }
        Ok(samples.map(|seconds| Times { chained: median(seconds) * 1e6, separated: None }))
    }

    /// Also gives the microseconds that it takes only to read `bytes` of the operand.
    pub fn time_beside_floor(&mut self, bytes: usize, work: Work<'_>) -> Result<(Times, f64)> {
        let floor = |reading| {
            // Where a call reads only some experts of a stack, the next reads others.
            let (parts, mut turn) = ((self.first().bytes() / bytes.next_multiple_of(64).max(1)).max(1), 0);
            move |copy: &Operand, stream: &Stream| {
                turn = (turn + 1) % (2 * parts);
                let start = turn / 2 * bytes.next_multiple_of(64);
                timing::read_only(&copy.view(), start..start + bytes, reading, stream)
            }
        };
        let [mut plain, mut overlapped] = [Reading::Plain, Reading::Overlapped].map(floor);
        let [times, plain, overlapped] = self.time(Effort::FULL, [work, &mut plain, &mut overlapped])?;
        Ok((times, plain.chained.min(overlapped.chained)))
    }
}
