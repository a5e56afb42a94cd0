//! The two stacks of a mixture-of-experts layer.

use super::stack::{Stack, grouped, shape_of};
use crate::error::{Result, quote, require};

/// The stacks that [`Experts`](skinnygemm::Experts) takes, before they are read. Both have the same experts.
#[derive(Clone, Debug)]
pub struct ExpertLayer {
    name: String,
    gate_up: Stack,
    down: Stack,
    /// Whether the model alternates the rows of gate and up, where one tensor has both.
    pub(crate) interleaves: bool,
}

impl ExpertLayer {
    pub(super) fn new(name: &str, gate_up: Stack, down: Stack) -> Result<Self> {
        gate_up.require_same_experts(&down)?;
        let layer = Self { name: name.into(), gate_up, down, interleaves: false };
        let parts = if layer.is_gated() { 2 } else { 1 };
        for (first, second) in layer.gate_up.layers().zip(layer.down.layers()) {
            let (before, shape @ [hidden, inner]) = (shape_of(first), shape_of(second));
            require!(
                second[0].main(),
                before == [parts * inner, hidden],
                "its weight is {shape:?}, which cannot follow the {before:?} of {}",
                quote(layer.gate_up.name())
            );
        }
        Ok(layer)
    }

    /// What the names of its stacks start with, such as `model.layers.0.mlp.experts`, or `blk.0` in GGUF.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `[E, 2I, H]`, or `[E, I, H]` without a gate. If the files have gate and up apart, the gate's rows come first.
    /// Otherwise rows keep the file's order.
    pub fn gate_up(&self) -> &Stack {
        &self.gate_up
    }

    /// `[E, H, I]`.
    pub fn down(&self) -> &Stack {
        &self.down
    }

    /// Whether it needs a gated activation.
    pub fn is_gated(&self) -> bool {
        self.gate_up.experts[0].len() == 2 || self.gate_up.shape()[0] != self.down.shape()[1]
    }

    /// Whether each row of the gate is followed by its partner, as in gpt-oss's safetensors.
    pub fn is_interleaved(&self) -> bool {
        self.interleaves && self.is_gated() && self.gate_up.experts[0].len() == 1
    }

    /// The experts with these numbers, in this order, such as the share of one device.
    pub fn select(&self, indices: &[usize]) -> Result<Self> {
        let (gate_up, down) = (self.gate_up.select(indices)?, self.down.select(indices)?);
        Ok(Self { name: self.name.clone(), gate_up, down, interleaves: self.interleaves })
    }

    /// Its experts, in as few layers as have one shape and format in each stack. Most models have one.
    ///
    /// The results of the groups, each called with its [`expert_map`](Stack::expert_map), add up to that of the layer.
    /// This reads the zero points, but no code.
    pub fn groups(&self) -> Result<Vec<Self>> {
        let makeups = self.gate_up.makeups()?.into_iter().zip(self.down.makeups()?);
        grouped(self.down.indices(), makeups).iter().map(|indices| self.select(indices)).collect()
    }
}
