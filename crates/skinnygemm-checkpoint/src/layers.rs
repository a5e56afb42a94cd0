//! Which tensors are linear layers, and which way round they are stored.

use std::path::Path;

use serde_json::Value;
use skinnygemm::View;

use crate::tensors::{Stored, Tensors};
use crate::{Error, Result, files, json};

/// The last parts of the names of tables that are looked up, not multiplied, beside those that say "embed".
const TABLES: [&str; 4] = ["wte", "wpe", "shared", "relative_attention_bias"];
/// The last parts of the names of the tables that can double as the output layer.
const TOKEN_TABLES: [&str; 5] = ["embed_tokens", "wte", "word_embeddings", "tok_embeddings", "shared"];
/// Models whose layers named `c_*` are `Conv1D`, which stores `[K, N]`.
const CONV1D_MODELS: [&str; 3] = ["gpt2", "openai-gpt", "imagegpt"];
/// The last parts of the names that only a quantized checkpoint has.
const QUANTIZED: [&str; 4] = ["qweight", "weight_packed", "weight_scale", "weight_scale_inv"];

/// One linear layer.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The tensor's name without `.weight`.
    pub name: String,
    /// `[N, K]`.
    pub shape: [usize; 2],
    tensor: String,
    transposed: bool,
}

/// A model whose weights are floats.
pub struct Checkpoint {
    tensors: Tensors,
    layers: Vec<Layer>,
}

fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

impl Checkpoint {
    /// Opens a safetensors file, an index of shards, a folder, or a model on the hub.
    pub fn open(model: &Path) -> Result<Self> {
        let files = files::find(model)?;
        let (tensors, config) =
            (Tensors::open(&files.shards)?, files.config.as_deref().map(json::read_object).transpose()?);
        let setting = |key: &str| config.as_ref().and_then(|config| config.get(key));
        let model_type = setting("model_type").and_then(Value::as_str).map(|it| it.trim().to_ascii_lowercase());
        let conv1d = model_type.as_deref().is_some_and(|it| CONV1D_MODELS.contains(&it));
        // Transformers ties by default, and then does not store the output layer.
        let has_head = tensors.by_name.keys().any(|name| name.ends_with("lm_head.weight"));
        let mut lacks_head = !has_head && setting("tie_word_embeddings").and_then(Value::as_bool).unwrap_or(conv1d);

        let mut layers = Vec::new();
        for (tensor, stored) in &tensors.by_name {
            let (name, is_weight) =
                tensor.strip_suffix(".weight").map_or((&**tensor, !tensor.contains('.')), |name| (name, true));
            let is_matrix = is_weight && stored.shape.len() == 2 && !stored.shape.contains(&0);
            if QUANTIZED.contains(&last_part(tensor)) || (is_matrix && name != tensor && stored.float_type().is_none())
            {
                return Err(Error::new(
                    model,
                    format!("{tensor:?} ({}) shows that it is quantized; only float weights can be read", stored.dtype),
                ));
            }
            let part = last_part(name);
            let is_table = TABLES.contains(&part) || (part.contains("embed") && part != "embed_out");
            let is_head = is_matrix && TOKEN_TABLES.contains(&part) && std::mem::take(&mut lacks_head);
            if is_matrix && stored.float_type().is_some() && (!is_table || is_head) {
                // Without a config, a bias that fits only the second dimension gives a `Conv1D` away.
                let bias = tensors.by_name.get(&format!("{name}.bias"));
                let by_bias =
                    bias.is_some_and(|bias| bias.shape[..] == stored.shape[1..] && stored.shape[0] != stored.shape[1]);
                let transposed = (conv1d && part.starts_with("c_")) || by_bias;
                let shape =
                    if transposed { [stored.shape[1], stored.shape[0]] } else { [stored.shape[0], stored.shape[1]] };
                layers.push(Layer {
                    name: if is_head { "lm_head" } else { name }.into(),
                    shape,
                    tensor: tensor.clone(),
                    transposed,
                });
            }
        }
        if layers.is_empty() {
            return Err(Error::new(
                model,
                format!("none of its {} tensors is a matrix of floats named *.weight", tensors.by_name.len()),
            ));
        }
        Ok(Self { tensors, layers })
    }

    /// In the order of their tensors' names. A tied output layer is among them; other embeddings are not.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The `[N, K]` weight of one of its layers.
    pub fn weight(&self, layer: &Layer) -> View<'_> {
        let stored: &Stored = &self.tensors.by_name[&layer.tensor];
        let dtype = stored.float_type().expect("a layer holds floats");
        let view = View::from_bytes(self.tensors.bytes(stored), dtype, &stored.shape).expect("the header was checked");
        if layer.transposed { view.transposed() } else { view }
    }
}
