//! Fetches a model from the Hugging Face Hub into the cache that Hugging Face's own tools use.

mod cache;
mod client;
mod environment;

use std::path::PathBuf;
use std::sync::OnceLock;

use cache::Cache;
use client::{Answer, Client, Description, Failure};

use crate::error::{Error, Result};

pub(crate) struct Model {
    id: String,
    cache: Cache,
    /// `None` offline.
    client: Option<Client>,
    /// Why the hub could not be asked. It is not asked again, as each attempt may take long.
    outage: OnceLock<String>,
}

impl Model {
    pub(crate) fn new(id: &str) -> Result<Self> {
        let root = environment::cache();
        let root = root.ok_or_else(|| Error::new(id, "there is no home folder to download to; set HF_HOME"))?;
        let client = (!environment::is_offline()).then(Client::new);
        Ok(Self { id: id.into(), cache: Cache::new(&root, id), client, outage: OnceLock::new() })
    }

    fn failed(&self, name: &str, cause: Failure) -> Error {
        Error::new(
            &self.id,
            format_args!("no such file or folder, and {name:?} cannot be fetched from the hub: {cause}"),
        )
    }

    /// The client and what it has learnt of a file that is not in the cache. Every file comes from the commit of the
    /// first.
    fn describe(&self, name: &str) -> Result<Option<(&Client, Description)>, Failure> {
        let Some(client) = self.client.as_ref().filter(|_| !self.cache.is_absent(name)) else { return Ok(None) };
        if let Some(outage) = self.outage.get() {
            return Err(outage.clone().into());
        }
        let path = client::path_of(&self.id, self.cache.commit().as_deref().unwrap_or("main"), name);
        match client.describe(&path).inspect_err(|cause| drop(self.outage.set(cause.to_string())))? {
            Answer::File(file) => Ok(Some((client, file))),
            Answer::NoFile { commit } => {
                commit.iter().for_each(|commit| self.cache.mark_absent(commit, name));
                Ok(None)
            }
        }
    }

    fn download(&self, name: &str, (client, file): (&Client, Description)) -> Result<PathBuf> {
        let path = client::path_of(&self.id, &file.commit, name);
        let added = self.cache.add(name, &file, |part| client.download(&path, &file, part));
        added.map_err(|cause| self.failed(name, cause))
    }

    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        if let Some(found) = self.cache.find(name) {
            return Ok(Some(found));
        }
        let described =
            self.describe(name).or_else(|cause| if self.cache.has_mark(name) { Ok(None) } else { Err(cause) });
        described.map_err(|cause| self.failed(name, cause))?.map(|file| self.download(name, file)).transpose()
    }

    /// As `file`, but it counts as absent if the hub cannot be asked.
    pub(crate) fn rare_file(&self, name: &str) -> Result<Option<PathBuf>> {
        if let Some(found) = self.cache.find(name) {
            return Ok(Some(found));
        }
        self.describe(name).unwrap_or(None).map(|file| self.download(name, file)).transpose()
    }

    pub(crate) fn lacks(&self, what: &str) -> Error {
        let nowhere = match self.client {
            None => "the hub's cache lacks it (HF_HUB_OFFLINE is set)".into(),
            Some(_) => format!("the hub has no {what} of that id (write {}:FILE for a GGUF or ONNX file)", self.id),
        };
        Error::new(&self.id, format_args!("no such file or folder, and {nowhere}"))
    }
}
