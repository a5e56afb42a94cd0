//! From a file, a folder or a hub id to the files of a model.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use crate::{Error, Result, json};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE: &str = "model.safetensors";
pub(crate) const CONFIG: &str = "config.json";

pub(crate) struct Files {
    pub shards: Vec<PathBuf>,
    pub config: Option<PathBuf>,
}

/// The shards that an index names, relative to its folder.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let object = json::read_object(index)?;
    let map = object
        .get("weight_map")
        .and_then(|map| map.as_object())
        .ok_or_else(|| Error::new(index, "it has no weight_map"))?;
    let name = |(tensor, shard): (&String, &serde_json::Value)| {
        let inside = |name: &&str| {
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        let name = shard.as_str().filter(inside).map(String::from);
        name.ok_or_else(|| {
            Error::new(index, format!("the shard of {tensor:?} is {shard}, which is no file in the model's folder"))
        })
    };
    map.iter().map(name).collect()
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

fn indexed(index: &Path) -> Result<Vec<PathBuf>> {
    Ok(shard_names(index)?.iter().map(|name| index.with_file_name(name)).collect())
}

fn in_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(INDEX).exists() {
        return indexed(&folder.join(INDEX));
    }
    if folder.join(SINGLE).exists() {
        return Ok(vec![folder.join(SINGLE)]);
    }
    let entries = folder.read_dir().map_err(|cause| Error::new(folder, cause))?.flatten();
    // macOS leaves a hidden "._" twin beside each file that it copies.
    let visible =
        entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.')).map(|entry| entry.path());
    let shards: BTreeSet<_> = visible.filter(|path| has_extension(path, "safetensors")).collect();
    if shards.is_empty() {
        Err(Error::new(folder, "the folder has no .safetensors file"))
    } else {
        Ok(shards.into_iter().collect())
    }
}

/// `owner/name`, unless it reads like a mistyped path.
fn as_hub_id(model: &Path) -> Option<&str> {
    let id = model.to_str()?;
    let (owner, name) = id.split_once('/')?;
    let plain = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let is_file =
        ["safetensors", "json", "gguf", "onnx", "bin"].iter().any(|extension| has_extension(model, extension));
    (plain(owner) && plain(name) && !is_file).then_some(id)
}

pub(crate) fn find(model: &Path) -> Result<Files> {
    let (shards, config) = match model.metadata() {
        Ok(it) if it.is_dir() => (in_folder(model)?, model.join(CONFIG)),
        Ok(_) if has_extension(model, "json") => (indexed(model)?, model.with_file_name(CONFIG)),
        Ok(_) => (vec![model.into()], model.with_file_name(CONFIG)),
        Err(cause) => {
            return match as_hub_id(model) {
                #[cfg(feature = "hub")]
                Some(id) => crate::hub::fetch(id),
                #[cfg(not(feature = "hub"))]
                Some(id) => Err(Error::new(id, format!("{cause}, and this build cannot fetch from the hub"))),
                None => Err(Error::new(
                    model,
                    format!("{cause}; give a safetensors file, a folder, or a hub id such as owner/name"),
                )),
            };
        }
    };
    Ok(Files { shards, config: config.is_file().then_some(config) })
}
