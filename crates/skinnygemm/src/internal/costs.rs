//! What the tools need to fit the cost models of the GPU kernels.

use super::code::gpu_of;
use super::planning::Planner;
use crate::error::Result;
use crate::gpu::{self, cost};
use crate::ops::Signature;
pub use crate::plan::CostModel;
use crate::target::{Card, Gpu, Processor, Target};

/// The cards of a target that have costs of their own, by name. A target that has none is its own only card.
pub fn cards(target: Target) -> Vec<(String, Target)> {
    let Some(gpu) = target.gpu().filter(|gpu| gpu.capability() == Card::CAPABILITY) else {
        return vec![(target.to_string(), target)];
    };
    Card::ALL.map(|card| (format!("{card:?}").to_lowercase(), Target(Processor::Gpu(Gpu { card, ..gpu })))).into()
}

/// The values of the table that a card's plans use.
pub fn table(target: Target) -> Result<Vec<f64>> {
    gpu_of(target).map(|gpu| cost::of(&gpu).values().to_vec())
}

/// The values as the Rust expression in a card's file, on one line.
pub fn table_text(values: &[f64]) -> String {
    format!("{:?}", cost::Costs::from_values(values))
}

/// Each candidate for a call with contiguous operands, as a value of the `kernel` option, with its cost model.
pub fn models(signature: &Signature, target: Target) -> Result<Vec<(String, CostModel)>> {
    let (problem, mut models) = (gpu_of(target).and_then(|_| Planner::new(target).problem(signature))?, Vec::new());
    for kernel in gpu::LINEAR {
        for candidate in kernel.candidates(&problem, &target).unwrap_or_default() {
            let name = format!("{}:{}", kernel.name(), candidate.config);
            models.extend(candidate.model.map(|model| (name, model)));
        }
    }
    Ok(models)
}
