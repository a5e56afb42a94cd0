//! Refuses what cannot fit, before anything is allocated.

use std::fmt::Display;

use skinnygemm::internal::planning::Signature;
use skinnygemm::{Device, Error, ErrorKind, Result};

use crate::timing::rotation_bytes;

/// The bytes of a run, which may be more than an integer holds.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    /// The source values, the reference and the results.
    pub on_host: f64,
    /// The operands.
    pub on_device: f64,
}

impl Need {
    /// To verify a linear call.
    pub fn linear(call: &Signature) -> Self {
        let [m, n, k] = call.sizes.map(|size| size as f64);
        let [top_k, experts] =
            call.traits.routes.map_or([1, 1], |routes| [routes.top_k, routes.experts]).map(f64::from);
        let (rows, weights) = (m * top_k, n * k * experts);
        Self {
            on_host: 12.0 * weights + 16.0 * rows * k + 64.0 * rows * n,
            on_device: 8.0 * weights + 8.0 * rows * (n + k),
        }
    }

    /// To verify a cast or a reduction.
    pub fn elements(sizes: [usize; 2]) -> Self {
        let count = sizes[0] as f64 * sizes[1] as f64;
        Self { on_host: 128.0 * count, on_device: 32.0 * count }
    }

    /// To time it as well.
    #[must_use]
    pub fn timed(self, device: Device) -> Self {
        Self { on_device: self.on_device + rotation_bytes(device) as f64, ..self }
    }
}

/// What is free on the host and on one device.
pub struct Room([(Device, f64); 2]);

impl Room {
    /// As it is now.
    pub fn of(device: Device) -> Result<Self> {
        let free = |device: Device| Ok((device, device.info()?.free_bytes.map_or(f64::INFINITY, |bytes| bytes as f64)));
        Ok(Self([free(Device::Cpu)?, free(device)?]))
    }

    /// The error names `what`, and both sizes.
    pub fn check(&self, what: impl Display, Need { on_host, on_device }: Need) -> Result<()> {
        let needs = [on_host + if self.0[1].0 == Device::Cpu { on_device } else { 0.0 }, on_device];
        let lacking = self.0.into_iter().zip(needs).find(|((_, free), needed)| needed > free);
        lacking.map_or(Ok(()), |((device, free), needed)| {
            let [needed, free] = [needed, free].map(|bytes| bytes / f64::from(1 << 30));
            let message = format!("{what} needs about {needed:.1} GiB on {device}, which has {free:.1} GiB free");
            Err(Error::new(ErrorKind::OutOfMemory, message))
        })
    }
}
