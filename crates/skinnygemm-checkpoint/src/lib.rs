//! Finds the linear layers of a model in safetensors files, which are mapped and not read until used.
//!
//! It serves the command line, and is no stable interface.

mod files;
#[cfg(feature = "hub")]
mod hub;
mod json;
mod layers;
mod tensors;

pub use layers::{Checkpoint, Layer};

/// Why a model cannot be used: the file or id, and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{place:?}: {cause}")]
pub struct Error {
    place: String,
    cause: String,
}

impl Error {
    fn new(place: impl AsRef<std::path::Path>, cause: impl ToString) -> Self {
        Self { place: place.as_ref().display().to_string(), cause: cause.to_string() }
    }
}

type Result<T> = std::result::Result<T, Error>;
