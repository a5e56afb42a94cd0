//! What names say about experts: which layers make a stack, and which stacks an expert layer.

use std::collections::BTreeMap;

use super::{ExpertLayer, Stack};
use crate::error::{Result, quote};
use crate::json::Object;
use crate::layer::Layer;
use crate::limits::MOST_LAYERS;
use crate::names::natural_key;

/// The last parts of the names of an expert layer's stacks, in one family of models.
struct Family {
    /// The gate and up projections, where they are stored apart.
    apart: Option<[&'static str; 2]>,
    /// The first projection as one stack, which may have no gate. The first name is also that of gate and up joined.
    together: &'static [&'static str],
    down: &'static str,
}

const FAMILIES: [Family; 6] = [
    Family { apart: Some(["gate_proj", "up_proj"]), together: &["gate_up_proj", "up_proj"], down: "down_proj" },
    // Mixtral.
    Family { apart: Some(["w1", "w3"]), together: &["gate_up_proj", "w1"], down: "w2" },
    Family { apart: Some(["fc1", "fc3"]), together: &["gate_up_proj", "fc1"], down: "fc2" },
    // Granite.
    Family { apart: None, together: &["input_linear"], down: "output_linear" },
    // GGUF, and its older form with a tensor for each expert.
    Family {
        apart: Some(["ffn_gate_exps", "ffn_up_exps"]),
        together: &["ffn_gate_up_exps", "ffn_up_exps"],
        down: "ffn_down_exps",
    },
    Family { apart: Some(["ffn_gate", "ffn_up"]), together: &["ffn_gate_up", "ffn_up"], down: "ffn_down" },
];

/// What configs call the number of experts that each token uses.
const TOP_K_KEYS: [&str; 5] = ["num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk", "moe_k"];

/// No layer depends on it, so a value of another kind, such as a list, counts as absent.
pub(crate) fn top_k_of(config: &Object) -> Option<usize> {
    let within = ["text_config", "ffn_config"].into_iter().filter_map(|key| config.object(key));
    let mut all = [config.clone()].into_iter().chain(within);
    let stated = all.find_map(|it| TOP_K_KEYS.iter().find_map(|key| it.integer(key).ok()?));
    usize::try_from(stated?).ok().filter(|&top_k| top_k > 0)
}

/// Whether each row of the gate is followed by its partner. No tensor says so, only the kind of model.
pub(crate) fn interleaves(config: &Object) -> bool {
    config.word("model_type").is_some_and(|it| it == "gpt_oss")
}

/// Only the plain way to write a number counts, so that no two layers are the same expert.
fn number(part: &str) -> Option<usize> {
    part.parse().ok().filter(|&number: &usize| number < MOST_LAYERS && number.to_string() == part)
}

/// The stack and the number of a layer such as `experts.down_proj.3`.
fn numbered_last(layer: &Layer) -> Option<(String, usize)> {
    let (stack, last) = layer.name.rsplit_once('.')?;
    let (owner, role) = stack.rsplit_once('.').unwrap_or(("", stack));
    let is_expert = layer.is_from_stack || is_list(owner) || ["ffn_gate", "ffn_up", "ffn_down"].contains(&role);
    Some((stack.into(), number(last).filter(|_| is_expert)?))
}

/// The stack and the number of a layer such as `experts.3.down_proj`.
fn numbered_within(layer: &Layer) -> Option<(String, usize)> {
    layer.name.rmatch_indices('.').find_map(|(dot, _)| {
        let (list, rest) = (&layer.name[..dot], &layer.name[dot + 1..]);
        let (index, role) = rest.split_once('.').filter(|_| is_list(list))?;
        // Exporters to ONNX add the name of the operator.
        Some((format!("{list}.{}", role.strip_suffix(".MatMul").unwrap_or(role)), number(index)?))
    })
}

/// Whether a module holds the experts that a router chooses from. Shared experts serve every token.
fn is_list(module: &str) -> bool {
    module.ends_with("experts") && !module.ends_with("shared_experts")
}

/// The stacks and the expert layers of a model.
pub(crate) struct Found {
    /// In the order of their names, with numbers by value.
    pub stacks: Vec<Stack>,
    /// The names of the expert layers, in the same order.
    pub expert_layers: Vec<String>,
}

impl Found {
    pub(crate) fn among(layers: &[Layer]) -> Self {
        let mut members: BTreeMap<String, BTreeMap<usize, &Layer>> = BTreeMap::new();
        for layer in layers {
            if let Some((stack, index)) = numbered_last(layer).or_else(|| numbered_within(layer)) {
                // If a model has the same expert in both spellings, the second stays a layer by itself.
                members.entry(stack).or_default().entry(index).or_insert(layer);
            }
        }
        let mut stacks = Vec::from_iter(members.into_iter().map(|(name, layers)| Stack::new(name, layers)));
        stacks.sort_by_cached_key(|stack| natural_key(stack.name()));

        let is_down = |role| FAMILIES.iter().any(|family| family.down == role);
        let owners = stacks.iter().filter_map(|stack| stack.name().rsplit_once('.').filter(|it| is_down(it.1)));
        // JetMoE has stacks with these names on both sides of its attention.
        let mut expert_layers: Vec<String> =
            owners.filter(|(owner, _)| !owner.contains("self_attention")).map(|(owner, _)| owner.into()).collect();
        expert_layers.sort_by_cached_key(|name| natural_key(name));
        expert_layers.dedup();
        Self { stacks, expert_layers }
    }

    pub(crate) fn stack(&self, name: &str) -> Option<&Stack> {
        let found = self.stacks.binary_search_by_key(&natural_key(name), |stack| natural_key(stack.name()));
        found.ok().map(|place| &self.stacks[place])
    }

    pub(crate) fn expert_layer(&self, name: &str) -> Option<Result<ExpertLayer>> {
        self.expert_layers.binary_search_by_key(&natural_key(name), |it| natural_key(it)).ok()?;
        let stack = |role: &str| self.stack(&format!("{name}.{role}"));
        let (family, down) = FAMILIES.iter().find_map(|family| Some((family, stack(family.down)?)))?;
        let apart = family.apart.and_then(|[gate, up]| Some([stack(gate)?, stack(up)?]));
        let first = match (apart, family.together.iter().find_map(|role| stack(role))) {
            (Some([gate, up]), _) => Stack::joined(format!("{name}.{}", family.together[0]), gate, up),
            (None, Some(whole)) => Ok(whole.clone()),
            (None, None) => {
                let roles = family.together.join(" or ");
                Err(down.error(format_args!("the experts of {} have no {roles} before it", quote(name))))
            }
        };
        Some(first.and_then(|first| ExpertLayer::new(name, first, down.clone())))
    }
}
