//! The layers of a model, sorted into kinds that make the same call.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use skinnygemm::Format;
use skinnygemm::internal::planning::{Routes, Traits};
use skinnygemm_checkpoint::{Checkpoint, ExpertLayer, Layer, Stack};

use crate::outcome::{Outcome, note};

/// What decides a layer's call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    pub shape: [usize; 2],
    pub format: Format,
    /// Only a stack of experts has any.
    pub traits: Traits,
}

/// The layers of one kind.
#[derive(Clone, Default)]
pub struct Layers {
    pub names: Vec<String>,
    /// It supplies the values. Stacks get random ones, as a model's take gigabytes.
    pub first: Option<Layer>,
}

/// Also prints its warnings.
pub fn open(model: &Path) -> Outcome<Checkpoint> {
    let checkpoint = skinnygemm_checkpoint::load(model)?;
    checkpoint.warnings().iter().for_each(|warning| note(format_args!("warning: {warning}")));
    Ok(checkpoint)
}

/// The routing of a stack's first projection.
pub fn routes(stack: &Stack, top_k: usize) -> Routes {
    let choices = stack.expert_map().len();
    let [experts, choices, top_k] = [stack.indices().len(), choices, top_k.min(choices)].map(|it| it as u32);
    Routes { experts, choices, top_k, x_per_pair: false, summed: false }
}

/// Both stacks of experts that have one format, each with its name.
fn projections(layer: &ExpertLayer, top_k: usize) -> Outcome<[(Kind, &str); 2]> {
    let (gate_up, down, routes) = (layer.gate_up(), layer.down(), routes(layer.down(), top_k));
    let (gated, interleaved) = (layer.is_gated(), layer.is_interleaved());
    let first = Traits { gated, interleaved, fused: !gated, routes: Some(routes), ..Traits::default() };
    let second = Traits { routes: Some(Routes { x_per_pair: true, summed: true, ..routes }), ..Traits::default() };
    let kind = |stack: &Stack, traits| -> Outcome<Kind> {
        let traits = Traits { bias: stack.bias()?.is_some(), ..traits };
        Ok(Kind { shape: stack.shape(), format: stack.format()?, traits })
    };
    Ok([(kind(gate_up, first)?, gate_up.name()), (kind(down, second)?, down.name())])
}

/// In the order of their first layers, with the experts last.
pub fn kinds(model: &Path) -> Outcome<Vec<(Kind, Layers)>> {
    let checkpoint = open(model)?;
    let mut experts = Vec::new();
    for name in checkpoint.expert_layer_names() {
        experts.extend(checkpoint.expert_layer(name)?.map_or(Ok(Vec::new()), |layer| layer.groups())?);
    }
    let stacks = experts.iter().flat_map(|layer| [layer.gate_up(), layer.down()]);
    let stacked: HashSet<_> = stacks.flat_map(Stack::layers).flatten().map(Layer::name).collect();

    let (mut found, mut places) = (Vec::new(), HashMap::new());
    let mut add = |kind: Kind, name: &str, first: Option<&Layer>| {
        let place = *places.entry(kind).or_insert(found.len());
        if place == found.len() {
            found.push((kind, Layers { names: Vec::new(), first: first.cloned() }));
        }
        found[place].1.names.push(name.into());
    };
    for layer in checkpoint.layers().iter().filter(|layer| !stacked.contains(layer.name())) {
        add(
            Kind { shape: layer.shape(), format: layer.format()?, traits: Traits::default() },
            layer.name(),
            Some(layer),
        );
    }
    for layer in &experts {
        let top_k = checkpoint.top_k().unwrap_or(1);
        projections(layer, top_k)?.into_iter().for_each(|(kind, name)| add(kind, name, None));
    }
    if checkpoint.top_k().is_none() && !experts.is_empty() {
        note("warning: the model does not say how many experts a token uses, so each uses one");
    }
    Ok(found)
}
