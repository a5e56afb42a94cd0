//! A file of a model, mapped into memory.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use memmap2::{Mmap, UncheckedAdvice};

use crate::error::{Error, Result};

/// A fault can map the pages around the one that is read, up to a huge page of them.
const NEIGHBOURHOOD: usize = 2 << 20;

/// How to ask about a file later.
enum Watch {
    /// This follows the file wherever it is moved.
    Handle(File),
    Path(PathBuf),
}

struct Opened {
    map: Mmap,
    watch: Watch,
    modified: SystemTime,
}

pub(crate) struct Mapped {
    /// As it was given, for messages.
    pub path: PathBuf,
    /// `None` for tensors that come from memory, and hold their own bytes.
    file: Option<Opened>,
}

impl Mapped {
    pub(crate) fn open(path: &Path) -> Result<Arc<Self>> {
        Self::watching(path, |file| Ok(Watch::Handle(file)))
    }

    /// For a model with more files than a process may keep open.
    pub(crate) fn open_and_close(path: &Path) -> Result<Arc<Self>> {
        Self::watching(path, |_| path.canonicalize().map(Watch::Path))
    }

    fn watching(path: &Path, watch: impl FnOnce(File) -> io::Result<Watch>) -> Result<Arc<Self>> {
        // Opening a pipe would wait for a writer.
        if !path.metadata().map_err(|cause| Error::new(path, cause))?.is_file() {
            return Err(Error::new(path, "it is not a regular file"));
        }
        let open = || {
            let file = File::open(path)?;
            let modified = file.metadata()?.modified()?;
            // SAFETY: as with every reader of checkpoints, the file must not shrink while a layer is being read.
            io::Result::Ok(Opened { map: unsafe { Mmap::map(&file) }?, watch: watch(file)?, modified })
        };
        let file = open().map_err(|cause| Error::new(path, cause))?;
        if file.map.starts_with(b"version https://git-lfs") {
            return Err(Error::new(path, "it is a Git LFS pointer; run `git lfs pull`"));
        }
        Ok(Arc::new(Self { path: path.into(), file: Some(file) }))
    }

    /// No file. Messages call it `label`.
    pub(crate) fn nowhere(label: &str) -> Arc<Self> {
        Arc::new(Self { path: label.into(), file: None })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.file.as_ref().map_or(&[], |file| &file.map)
    }

    /// What has happened to the file since it was opened. Its header then no longer says what its bytes are, and
    /// reading past a new end would kill the process.
    pub(crate) fn change(&self) -> Option<&'static str> {
        let Opened { map, watch, modified } = self.file.as_ref()?;
        let now: io::Result<Metadata> = match watch {
            Watch::Handle(file) => file.metadata(),
            Watch::Path(path) => path.metadata(),
        };
        match now {
            Err(_) => Some("moved or deleted"),
            Ok(now) if now.len() < map.len() as u64 => Some("cut short"),
            Ok(now) if now.len() > map.len() as u64 || now.modified().ok() != Some(*modified) => Some("written"),
            Ok(_) => None,
        }
    }

    /// Lets go of the pages of `range`, so that the process holds no more of a file than it is reading.
    pub(crate) fn release(&self, range: Range<usize>) {
        let Some(Opened { map, .. }) = &self.file else { return };
        let (start, end) = (range.start.saturating_sub(NEIGHBOURHOOD), map.len().min(range.end + NEIGHBOURHOOD));
        // SAFETY: the map is read-only, so its pages come back from the file as they were.
        let _only_a_hint = unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, end - start) };
    }
}
