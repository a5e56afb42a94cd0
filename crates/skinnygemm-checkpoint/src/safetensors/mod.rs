//! Safetensors models: which tensors make a layer, and in which dialect.

mod compressed;
mod dense;
mod floats;
mod gptq;
mod header;
mod parts;
mod saved;
mod settings;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use skinnygemm::DType;

use self::parts::{Parts, Tensors};
use self::settings::{Method, Settings};
use crate::error::{Error, Result, quote, require};
use crate::files::{Home, Shards};
use crate::json::Object;
use crate::layer::Layer;
use crate::limits::MOST_TENSORS;
use crate::mapped::Mapped;
use crate::names::last_part;
use crate::tensor::{FLOATS, Kind, Tensor};

/// The last parts of the names that only a quantized weight has beside its codes.
const COMPANIONS: [&str; 7] = [
    "qzeros",
    "g_idx",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "weight_zero_point",
];

fn open(shards: &Shards) -> Result<Tensors> {
    let mut tensors = BTreeMap::new();
    for (path, listed) in shards {
        for tensor in header::read(&Mapped::open(path)?)? {
            require!(
                tensor,
                tensors.len() < MOST_TENSORS,
                "the model has more than the limit of {MOST_TENSORS} tensors"
            );
            if let Some(twin) = tensors.insert(tensor.name.clone(), tensor) {
                return Err(twin.error(format_args!("it is there a second time in {path:?}; name one file")));
            }
        }
        if let Some(name) = listed.iter().find(|&name| !tensors.contains_key(&**name)) {
            return Err(Error::in_tensor(path, name, "the index says that it is in this shard, but it is missing"));
        }
    }
    Ok(tensors)
}

/// Scales of activations and caches. Those are not quantized here, so the scales have no use.
fn is_for_activations(name: &str) -> bool {
    let part = last_part(name);
    let starts = ["input_", "output_", "activation_", "k_", "v_", "q_", "kv_", "prob_"];
    let rest = starts.iter().find_map(|start| part.strip_prefix(start));
    rest.is_some_and(|rest| ["scale", "global_scale", "zero_point", "scale_ub"].contains(&rest))
        || part.ends_with("_proj_input_scale")
}

type Dialect = fn(&Parts<'_>, &Settings) -> Result<Layer>;

/// If a tensor holds codes: the name of their layer, the rank of one matrix of them, and how to read it.
fn dialect(tensor: &Tensor) -> Option<(&str, usize, Dialect)> {
    let name = &*tensor.name;
    let (owner, part) = name.rsplit_once('.').unwrap_or((name, name));
    let blocks =
        name.strip_suffix("_blocks").or(name.strip_suffix(".blocks")).filter(|_| tensor.is_one_of(&[DType::U8]));
    let is_fp8 = matches!(tensor.kind, Kind::Plain(dtype) if dtype.is_fp8());
    Some(match part {
        _ if name.ends_with(saved::SUFFIX) => (name.strip_suffix(saved::SUFFIX)?, 1, saved::layer),
        "qweight" => (owner, 2, gptq::layer),
        "weight_packed" => (owner, 2, compressed::layer),
        _ if blocks.is_some() => (blocks?, 3, floats::mxfp4),
        _ if tensor.shape.len() < 2 || tensor.is_one_of(&FLOATS) => return None,
        "weight" => (owner, 2, unpacked),
        _ if is_fp8 && !part.contains("scale") => (name, 2, unpacked),
        _ => return None,
    })
}

/// Codes under the name that floats would have.
fn unpacked(parts: &Parts<'_>, settings: &Settings) -> Result<Layer> {
    if settings.method == Some(Method::CompressedTensors) {
        compressed::layer(parts, settings)
    } else {
        floats::layer(parts, settings)
    }
}

fn quantized_layers(tensors: &Tensors, settings: &Settings) -> Result<Vec<Layer>> {
    let mut layers = Vec::new();
    for (codes, (name, rank, read)) in tensors.values().filter_map(|tensor| Some((tensor, dialect(tensor)?))) {
        let first = layers.len();
        for parts in Parts::each(tensors, codes, name, rank, first)? {
            layers.push(read(&parts, settings)?.with_bias(parts.bias()?)?);
        }
        // Anything else beside the codes, such as a scale for the columns of x, would change the result.
        let (known, start) = (layers[first].source.tensors(), format!("{name}."));
        for other in tensors.range(Arc::from(&*start)..).map(|it| it.1).take_while(|it| it.name.starts_with(&start)) {
            let role = &other.name[start.len()..];
            let harmless = ["bias", "weight_shape", "g_idx", "weight_g_idx", "weight_zero_point"].contains(&role)
                || is_for_activations(role)
                || role.ends_with("_amax")
                || saved::is_placeholder(other, codes);
            let is_known = harmless || known.iter().any(|it| it.name == other.name);
            require!(other, is_known, "it lies beside {}, but is no part of a known layout", quote(&codes.name));
        }
    }
    Ok(layers)
}

/// The layers, and every tensor that is no part of a quantized weight.
pub(crate) fn read(shards: &Shards, home: &Home) -> Result<(Vec<Layer>, Vec<Tensor>)> {
    let tensors = open(shards)?;
    let config = home.file("config.json")?.map(|path| Object::read(&path)).transpose()?;
    let is_packed = |tensor: &&Tensor| tensor.shape.len() >= 2 && !tensor.is_one_of(&FLOATS);
    let witness =
        tensors.values().find(|tensor| dialect(tensor).is_some()).or_else(|| tensors.values().find(is_packed));
    let settings = Settings::find(config.as_ref(), home, witness, tensors.values().next())?;

    let mut layers = quantized_layers(&tensors, &settings)?;
    let used: HashSet<_> = layers.iter().flat_map(|layer| layer.source.tensors()).map(|it| it.name.clone()).collect();
    let owners: HashSet<_> = tensors.values().filter_map(dialect).map(|it| it.0).collect();
    let mut plain = Vec::new();
    for tensor in tensors.values().filter(|it| !used.contains(&it.name) && !is_for_activations(&it.name)) {
        let (owner, part) = tensor.name.rsplit_once('.').unwrap_or(("", &tensor.name));
        if part == "bias" || !(owners.contains(owner) || part.ends_with("_amax")) {
            require!(
                tensor,
                !COMPANIONS.contains(&part),
                "it belongs to a quantized weight, but the codes of that are missing"
            );
            plain.push(tensor.clone());
        }
    }
    layers.extend(dense::layers(&tensors, &plain, config.as_ref(), &layers)?);
    Ok((layers, plain))
}
