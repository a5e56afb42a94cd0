//! The tensors of mapped safetensors files, by name.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use skinnygemm::DType;

use crate::{Error, Result};

pub(crate) struct Stored {
    shard: usize,
    bytes: Range<usize>,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Stored {
    pub(crate) fn float_type(&self) -> Option<DType> {
        match self.dtype {
            Dtype::F64 => Some(DType::F64),
            Dtype::F32 => Some(DType::F32),
            Dtype::F16 => Some(DType::F16),
            Dtype::BF16 => Some(DType::BF16),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Tensors {
    maps: Vec<Mmap>,
    pub by_name: BTreeMap<String, Stored>,
}

fn map(path: &Path) -> Result<Mmap> {
    // Opening a pipe would wait for a writer.
    if !path.metadata().map_err(|cause| Error::new(path, cause))?.is_file() {
        return Err(Error::new(path, "it is not a regular file"));
    }
    // SAFETY: as with every reader of checkpoints, the file must not shrink while it is in use.
    File::open(path).and_then(|file| unsafe { Mmap::map(&file) }).map_err(|cause| Error::new(path, cause))
}

fn diagnose(bytes: &[u8], cause: &SafeTensorError) -> String {
    match cause {
        _ if bytes.starts_with(b"version https://git-lfs") => "it is a Git LFS pointer; run `git lfs pull`".into(),
        _ if bytes.starts_with(b"GGUF") => "it is a GGUF file, and only safetensors can be read".into(),
        SafeTensorError::MetadataIncompleteBuffer => "its size is not what its header says; it may be cut short".into(),
        _ => format!("it is not a valid safetensors file: {cause}"),
    }
}

impl Tensors {
    pub(crate) fn open(shards: &[PathBuf]) -> Result<Self> {
        let mut tensors = Self::default();
        for (shard, path) in shards.iter().enumerate() {
            let map = map(path)?;
            let (header_bytes, metadata) =
                SafeTensors::read_metadata(&map).map_err(|cause| Error::new(path, diagnose(&map, &cause)))?;
            let start = size_of::<u64>() + header_bytes;
            for (name, info) in metadata.tensors() {
                let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
                if let Some(twin) = tensors
                    .by_name
                    .insert(name.clone(), Stored { shard, bytes, dtype: info.dtype, shape: info.shape.clone() })
                {
                    return Err(Error::new(
                        path,
                        format!("{name:?} is also in {:?}; name one file", shards[twin.shard]),
                    ));
                }
            }
            tensors.maps.push(map);
        }
        Ok(tensors)
    }

    pub(crate) fn bytes(&self, tensor: &Stored) -> &[u8] {
        &self.maps[tensor.shard][tensor.bytes.clone()]
    }
}
