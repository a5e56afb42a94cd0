//! Times calls on cold weights.

use std::time::{Duration, Instant};

use skinnygemm::{Device, Result, Stream, Weight, internal};

/// Calls of one graph, or of one CPU sample.
const LEAST_CALLS: usize = 32;
/// A layer of a few kilobytes would need more copies than is worth it, and stays warm in any real use too.
const MOST_COPIES: usize = 4096;
const REPLAYS: usize = 9;
/// Sampling on a CPU goes on for this long, and for at least five calls.
const CPU_TIME: Duration = Duration::from_millis(250);

/// The bytes to rotate over so that no cache still holds a weight when its turn comes again.
pub fn rotation_bytes(device: Device) -> usize {
    if device == Device::Cpu { 512 << 20 } else { 300 << 20 }
}

/// The middle value.
pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Copies of one weight, used in turn.
pub struct Rotation {
    copies: Vec<Weight>,
    stream: Stream,
    next: usize,
}

/// Queues one call that uses the given copy.
pub type Work<'a> = &'a mut dyn FnMut(&Weight, &Stream) -> Result<()>;

impl Rotation {
    /// Makes the copies on `device`.
    pub fn new(weight: &Weight, device: Device) -> Result<Self> {
        let first = weight.to_device(device)?;
        let count = rotation_bytes(device).div_ceil(first.nbytes().max(1)).clamp(2, MOST_COPIES);
        let mut copies: Vec<_> = (1..count).map(|_| internal::duplicate(&first, device)).collect::<Result<_>>()?;
        copies.push(first);
        Ok(Self { copies, stream: Stream::new(device)?, next: 0 })
    }

    /// One of the copies.
    pub fn weight(&self) -> &Weight {
        &self.copies[0]
    }

    /// The median microseconds of a call, for each of `works`. On a GPU the calls are replayed from a graph. On a
    /// CPU the works take turns, so that a change in the machine's load meets all of them.
    pub fn time<const COUNT: usize>(&mut self, mut works: [Work<'_>; COUNT]) -> Result<[f64; COUNT]> {
        let mut samples = [const { Vec::new() }; COUNT];
        if self.stream.device() == Device::Cpu {
            let start = Instant::now();
            while samples[0].len() < 5 || start.elapsed() < CPU_TIME {
                for (work, samples) in works.iter_mut().zip(&mut samples) {
                    self.next = (self.next + 1) % self.copies.len();
                    let call = Instant::now();
                    work(&self.copies[self.next], &self.stream)?;
                    samples.push(call.elapsed().as_secs_f64());
                }
            }
        } else {
            let calls = LEAST_CALLS.next_multiple_of(self.copies.len());
            for (work, samples) in works.iter_mut().zip(&mut samples) {
                let mut queue = || self.copies.iter().cycle().take(calls).try_for_each(|copy| work(copy, &self.stream));
                samples.extend(
                    internal::time_graph(&self.stream, REPLAYS, &mut queue)?.iter().map(|time| time / calls as f64),
                );
            }
        }
        Ok(samples.map(|seconds| median(seconds) * 1e6))
    }
}
