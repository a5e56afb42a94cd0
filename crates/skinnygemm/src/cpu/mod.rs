//! The CPU kernels. Most are written once over eight-lane vectors, and built for each instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod dense;
mod floor;
mod generic;
#[cfg(target_arch = "x86_64")]
mod integer;
mod packed;
mod panels;
mod portable;
mod simd;
mod streaming;
mod work;

pub(crate) use floor::read_only;
use streaming::Streaming;

use crate::error::Result;
use crate::plan::{Config, Kernel, Launcher, Method, Offer, Precision};
use crate::target::{Level, Processor, Target};
use crate::tensor::Device;
use crate::weight::Format;

pub(crate) const KERNELS: &[&dyn Kernel] = &[
    #[cfg(target_arch = "x86_64")]
    &integer::Integer(Level::Avx512),
    #[cfg(target_arch = "x86_64")]
    &integer::Integer(Level::Avx2),
    &Streaming(Level::Avx2),
    &Streaming(Level::Portable),
    &generic::Generic,
];

/// A launcher that has nothing to load.
struct Builtin<L>(L);

impl<L: Launcher + Copy + 'static> Method for Builtin<L> {
    fn load(&self, _: Device) -> Result<Box<dyn Launcher>> {
        Ok(Box::new(self.0))
    }
}

fn offer(cost: f64, launcher: impl Launcher + Copy + 'static) -> Vec<Offer> {
    let (config, precision) = (Config::default(), Precision::default());
    vec![Offer { config, cost, precision, copies: Vec::new(), method: Box::new(Builtin(launcher)) }]
}

fn level_of(target: &Target) -> Level {
    if let Processor::Cpu(level) = target.0 { level } else { Level::Portable }
}

fn require_level(level: Level, target: &Target) -> Result<(), String> {
    match level {
        _ if level <= level_of(target) => Ok(()),
        Level::Avx512 => Err("the processor lacks AVX-512 with VNNI".into()),
        _ => Err("the processor lacks AVX2, FMA or F16C".into()),
    }
}

/// A word of codes must lie in one group.
fn require_whole_words(format: Format) -> Result<(), String> {
    let per_word = 32 / format.element().bits();
    match format.group_size() {
        Some(size) if !size.is_multiple_of(per_word) => {
            Err(format!("groups of {size} are not a multiple of {per_word} columns"))
        }
        _ => Ok(()),
    }
}
