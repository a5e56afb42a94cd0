//! One projection of a layer's experts, before it is read.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Display};
use std::hash::Hash;
use std::sync::Arc;

use skinnygemm::Format;

use crate::error::{Error, Result, quote, require};
use crate::layer::Layer;

/// The shape and the format of each layer of an expert. Experts can share a stack if these are equal.
pub(super) type Makeup = Vec<([usize; 2], Format)>;

/// Sorts `indices` into groups whose `keys` are equal, in the order of their first members.
pub(super) fn grouped<Key: Eq + Hash>(indices: &[usize], keys: impl IntoIterator<Item = Key>) -> Vec<Vec<usize>> {
    let (mut groups, mut places) = (Vec::<Vec<usize>>::new(), HashMap::new());
    for (&index, key) in indices.iter().zip(keys) {
        let place = *places.entry(key).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(index);
    }
    groups
}

/// One projection of a layer's experts. Its values stay in the file until [`weight`](Self::weight) is called.
#[derive(Clone)]
pub struct Stack {
    name: String,
    /// The number that the model gives each expert. There is at least one.
    indices: Vec<usize>,
    /// For each expert, the layers whose rows make its matrix.
    pub(super) experts: Vec<Arc<[Layer]>>,
    /// One more than the highest number, also of the experts that have not been selected.
    choices: usize,
}

impl Stack {
    pub(super) fn new(name: String, layers: BTreeMap<usize, &Layer>) -> Self {
        let (indices, experts): (Vec<_>, _) = layers.into_iter().map(|(i, it)| (i, Arc::from([it.clone()]))).unzip();
        Self { name, choices: indices[indices.len() - 1] + 1, indices, experts }
    }

    /// Each expert has the rows of `gate`, and then those of `up`.
    pub(super) fn joined(name: String, gate: &Self, up: &Self) -> Result<Self> {
        gate.require_same_experts(up)?;
        let join = |(gate, up): (&Arc<[Layer]>, &Arc<[Layer]>)| {
            let (shape, wanted, other) = (up[0].shape, gate[0].shape, quote(&gate[0].name));
            require!(up[0].main(), shape == wanted, "its weight is {shape:?}, but its gate {other} is {wanted:?}");
            Ok(Arc::from([gate[0].clone(), up[0].clone()]))
        };
        let experts = gate.experts.iter().zip(&up.experts).map(join).collect::<Result<_>>()?;
        Ok(Self { name, experts, indices: gate.indices.clone(), choices: gate.choices })
    }

    /// Both are as the files have them, so their indices are in order.
    pub(super) fn require_same_experts(&self, other: &Self) -> Result<()> {
        for (has, lacks) in [(self, other), (other, self)] {
            if let Some(index) = has.indices.iter().find(|index| lacks.indices.binary_search(index).is_err()) {
                return Err(lacks.error(format_args!("expert {index} is missing, which {} has", quote(&has.name))));
            }
        }
        Ok(())
    }

    pub(super) fn error(&self, cause: impl Display) -> Error {
        Error::in_tensor(&self.experts[0][0].main().file.path, &self.name, cause)
    }

    /// The name of its layers without the expert's number, such as `mlp.experts.down_proj`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number that the model gives each of its experts, in the stack's order.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }

    /// For each of the model's numbers, its place in this stack, or -1. It is the `expert_map` of a call.
    pub fn expert_map(&self) -> Vec<i32> {
        let mut map = vec![-1; self.choices];
        self.indices.iter().zip(0..).for_each(|(&index, place)| map[index] = place);
        map
    }

    /// For each expert, the layers whose rows make its matrix: one, or the gate and then up.
    pub fn layers(&self) -> impl ExactSizeIterator<Item = &[Layer]> {
        self.experts.iter().map(|layers| &**layers)
    }

    /// `[N, K]` of its first expert.
    pub fn shape(&self) -> [usize; 2] {
        shape_of(&self.experts[0])
    }

    /// What its codes, scales and the like take in the files. The bias is not counted.
    pub fn stored_bytes(&self) -> usize {
        self.layers().flatten().map(Layer::stored_bytes).sum()
    }

    /// The experts with these numbers, in this order, such as the share of one device.
    pub fn select(&self, indices: &[usize]) -> Result<Self> {
        if indices.is_empty() {
            return Err(self.error("no expert is selected; give at least one"));
        }
        let mut left: HashMap<_, _> = self.indices.iter().zip(&self.experts).collect();
        let take = |index| match left.remove(index) {
            Some(layers) => Ok(layers.clone()),
            None if self.indices.contains(index) => Err(self.error(format_args!("expert {index} is selected twice"))),
            None => Err(self.error(format_args!("it has no expert {index} among its {}", self.indices.len()))),
        };
        let experts = indices.iter().map(take).collect::<Result<_>>()?;
        Ok(Self { name: self.name.clone(), indices: indices.into(), experts, choices: self.choices })
    }

    pub(super) fn makeups(&self) -> Result<Vec<Makeup>> {
        self.layers().map(|layers| layers.iter().map(|it| Ok((it.shape, it.format()?))).collect()).collect()
    }

    /// Its experts, in as few stacks as have one shape and format each. This reads the zero points, but no code.
    pub fn groups(&self) -> Result<Vec<Self>> {
        grouped(&self.indices, self.makeups()?).iter().map(|indices| self.select(indices)).collect()
    }
}

/// Of the matrix that has the rows of all `layers`.
pub(super) fn shape_of(layers: &[Layer]) -> [usize; 2] {
    [layers.iter().map(|layer| layer.shape[0]).sum(), layers[0].shape[1]]
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [n, k] = self.shape();
        write!(f, "Stack({:?} {:?})", self.name, [self.experts.len(), n, k])
    }
}
