//! Fetches a model from the Hugging Face Hub into the cache that Hugging Face's own tools use.

mod cache;
mod client;

use std::path::PathBuf;
use std::{env, fs};

use cache::Cache;
use client::{Client, Failure};

use crate::files::{CONFIG, Files, INDEX, SINGLE, shard_names};
use crate::{Error, Result};

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Option<PathBuf> {
    let home = setting("HF_HOME")
        .or_else(|| Some(setting("XDG_CACHE_HOME")? + "/huggingface"))
        .or_else(|| Some(setting("HOME")? + "/.cache/huggingface"));
    home.map(PathBuf::from)
}

fn client() -> Client {
    let token = setting("HF_TOKEN").or_else(|| fs::read_to_string(home()?.join("token")).ok());
    let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
    Client::new(setting("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co"), token)
}

/// Every file comes from the commit of the first.
fn download(client: &Client, cache: &Cache, id: &str, name: &str) -> std::result::Result<Option<PathBuf>, Failure> {
    let path = client::path_of(id, cache.commit().as_deref().unwrap_or("main"), name);
    let Some(file) = client.describe(&path)? else { return Ok(None) };
    let path = client::path_of(id, &file.commit, name);
    cache.add(name, &file, |part| client.download(&path, file.bytes, part)).map(Some)
}

pub(crate) fn fetch(id: &str) -> Result<Files> {
    let root = setting("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
    let root = root.ok_or_else(|| Error::new(id, "there is no home folder to download to; set HF_HOME"))?;
    let (cache, client) = (Cache::new(&root, id), client());
    let offline = setting("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_ascii_lowercase()));
    let get = |name: &str| match cache.find(name) {
        None if !offline => download(&client, &cache, id, name).map_err(|cause| {
            Error::new(id, format!("no such file or folder, and {name:?} cannot be fetched from the hub: {cause}"))
        }),
        found => Ok(found),
    };

    let single = if cache.find(INDEX).is_some() { None } else { get(SINGLE)? };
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
