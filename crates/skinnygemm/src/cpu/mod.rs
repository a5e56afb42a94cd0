//! The CPU kernels. Most are written once, and built for each instruction set.

mod ahead;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod convert;
mod decoder;
mod elements;
mod experts;
mod floor;
mod gather;
mod linear;
#[cfg(target_arch = "aarch64")]
mod neon;
mod norm;
mod portable;
mod reduce;
mod simd;
mod work;

pub(crate) use convert::CONVERT;
pub(crate) use decoder::{ROTARY, TOP_K};
pub(crate) use experts::{COMBINE, PERMUTE, SORT};
pub(crate) use floor::read_only;
pub(crate) use gather::GATHER;
pub(crate) use linear::LINEAR;
pub(crate) use norm::NORM;
pub(crate) use reduce::REDUCE;

use crate::error::Result;
use crate::ops::Operation;
use crate::plan::{Candidate, Kernel, Launcher, Method, Precision};
use crate::target::{Level, Processor, Target};
use crate::tensor::Device;

/// The kernels of an operation, for each family of processors.
pub(crate) struct Kernels<P: Operation> {
    x86: &'static [&'static dyn Kernel<P>],
    arm: &'static [&'static dyn Kernel<P>],
}

impl<P: Operation> Kernels<P> {
    pub(crate) fn on(&self, target: &Target) -> &'static [&'static dyn Kernel<P>] {
        match level_of(target) {
            Level::Neon => self.arm,
            Level::Portable if cfg!(target_arch = "aarch64") => self.arm,
            _ => self.x86,
        }
    }
}

/// A launcher that has nothing to load.
struct Builtin<L>(L);

impl<P: Operation, L: Launcher<P> + Clone + 'static> Method<P> for Builtin<L> {
    fn load(&self, _: Device) -> Result<Box<dyn Launcher<P>>> {
        Ok(Box::new(self.0.clone()))
    }
}

fn candidate<P: Operation>(
    cost: f64,
    precision: Precision,
    launcher: impl Launcher<P> + Clone + 'static,
) -> Vec<Candidate<P>> {
    vec![Candidate::new(&[], cost, precision, Builtin(launcher))]
}

fn level_of(target: &Target) -> Level {
    if let Processor::Cpu(level) = target.0 { level } else { Level::Portable }
}

/// Zen 5 reads memory fastest as one stream with prefetches, and Zen 3 as several: the level tells them apart. Ice
/// Lake has the level of the one, and the habit of the other.
fn reads_one_stream_best(target: &Target) -> bool {
    level_of(target).includes(Level::Avx512) && !ahead::prefers_streams()
}

fn require_level(level: Level, target: &Target) -> Result<(), String> {
    if level_of(target).includes(level) {
        return Ok(());
    }
    Err(format!("the target {target} lacks {}", level.needs()))
}

/// The time of a kernel that is written once, relative to its AVX2 build.
fn slowdown(level: Level) -> f64 {
    if level == Level::Portable { 3.0 } else { 1.0 }
}
