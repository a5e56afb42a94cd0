//! Fetches a model from the Hugging Face Hub into the cache that Hugging Face's own tools use.

use std::env;
use std::io::IsTerminal;
use std::path::PathBuf;

use hf_hub::Cache;
use hf_hub::api::sync::{ApiBuilder, ApiError};

use crate::files::{CONFIG, Files, INDEX, SINGLE, shard_names};
use crate::{Error, Result};

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn cache() -> Option<Cache> {
    let home = setting("HF_HOME")
        .or_else(|| Some(setting("XDG_CACHE_HOME")? + "/huggingface"))
        .or_else(|| Some(setting("HOME")? + "/.cache/huggingface"));
    Some(Cache::new(setting("HF_HUB_CACHE").or_else(|| Some(home? + "/hub"))?.into()))
}

/// The hub answers 401 for a model that does not exist, as well as for a private one.
fn is_absent(error: &ApiError) -> bool {
    matches!(error, ApiError::RequestError(error) if matches!(**error, ureq::Error::Status(401 | 403 | 404, _)))
}

pub(crate) fn fetch(id: &str) -> Result<Files> {
    let cache = cache().ok_or_else(|| Error::new(id, "there is no home folder to download to; set HF_HOME"))?;
    let (cached, token) = (cache.model(id.into()), setting("HF_TOKEN").or_else(|| cache.token()));
    let mut builder = ApiBuilder::from_cache(cache).with_token(token).with_progress(std::io::stderr().is_terminal());
    if let Some(endpoint) = setting("HF_ENDPOINT") {
        builder = builder.with_endpoint(endpoint);
    }
    let remote = builder.build().map_err(|cause| Error::new(id, cause))?.model(id.into());
    let offline = setting("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_ascii_lowercase()));
    let get = |name: &str| -> Result<Option<PathBuf>> {
        if offline {
            return Ok(cached.get(name));
        }
        match remote.get(name) {
            Err(cause) if is_absent(&cause) => Ok(None),
            fetched => fetched.map(Some).map_err(|cause| {
                Error::new(id, format!("no such file or folder, and {name} cannot be fetched from the hub: {cause}"))
            }),
        }
    };

    let single = if cached.get(INDEX).is_some() { None } else { get(SINGLE)? };
    let shards = match single {
        Some(single) => vec![single],
        None => {
            let nowhere = if offline {
                "the hub's cache lacks it (HF_HUB_OFFLINE is set)"
            } else {
                "the hub has no safetensors model of that id (a gated one needs HF_TOKEN)"
            };
            let index = get(INDEX)?.ok_or_else(|| Error::new(id, format!("no such file or folder, and {nowhere}")))?;
            let shard =
                |name: &String| get(name)?.ok_or_else(|| Error::new(id, format!("the shard {name:?} is missing")));
            shard_names(&index)?.iter().map(shard).collect::<Result<_>>()?
        }
    };
    Ok(Files { shards, config: get(CONFIG)? })
}
