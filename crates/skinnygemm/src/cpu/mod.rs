//! The CPU kernels: written once over eight-lane vectors, and built for each instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod dense;
mod floor;
mod generic;
mod launch;
mod packed;
mod portable;
mod simd;
mod work;

pub(crate) use floor::read_only;
use launch::Launch;

use crate::ops::{Problem, WeightClass};
use crate::plan::{Config, Kernel, Offer, Precision};
use crate::target::{Level, Processor, Target};

pub(crate) const KERNELS: &[&dyn Kernel] = &[&Streaming(Level::Avx2), &Streaming(Level::Portable), &Generic];

fn offer(cost: f64, launch: Launch) -> Vec<Offer> {
    vec![Offer {
        config: Config::default(),
        cost,
        precision: Precision::default(),
        copies: Vec::new(),
        method: Box::new(launch),
    }]
}

fn level_of(target: &Target) -> Level {
    if let Processor::Cpu(level) = target.0 { level } else { Level::Portable }
}

/// Decodes the weight in registers as it streams by.
struct Streaming(Level);

impl Kernel for Streaming {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn offers(&self, problem: &Problem, target: &Target) -> Result<Vec<Offer>, String> {
        if self.0 == Level::Avx2 && level_of(target) != Level::Avx2 {
            return Err("the processor lacks AVX2, FMA or F16C".into());
        }
        match problem.weight {
            WeightClass::Dense { matrix, .. } => matrix.require_contiguous_rows("the weight")?,
            WeightClass::Quantized { format, .. } => {
                let per_word = 32 / format.element().bits();
                if let Some(size) = format.group_size().filter(|size| !size.is_multiple_of(per_word)) {
                    return Err(format!("groups of {size} are not a multiple of {per_word} columns"));
                }
            }
        }
        Ok(offer(if self.0 == Level::Avx2 { 1.0 } else { 3.0 }, Launch { level: self.0, generic: false }))
    }
}

/// Decodes a few rows at a time to f32, element by element.
struct Generic;

impl Kernel for Generic {
    fn name(&self) -> &'static str {
        "generic"
    }

    fn is_fallback(&self) -> bool {
        true
    }

    fn offers(&self, _: &Problem, target: &Target) -> Result<Vec<Offer>, String> {
        Ok(offer(10.0, Launch { level: level_of(target), generic: true }))
    }
}
