//! A file that a command writes at its end.

use std::fmt::Display;
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::outcome::{Failure, Outcome};

/// It is refused before the work if it cannot be written, and replaces an older file only once it is whole.
#[derive(PartialEq)]
pub struct Output(PathBuf);

/// The device and the inode of a regular file.
fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()))
}

impl Output {
    /// `inputs` gives the files that the command reads.
    pub fn new(path: &Option<PathBuf>, inputs: impl FnOnce() -> Outcome<Vec<PathBuf>>) -> Outcome<Option<Self>> {
        let Some(path) = path else { return Ok(None) };
        let refusal = |cause: &dyn Display| Failure::input(format!("cannot write {path:?}: {cause}"));
        if let Some(own) = identity(path)
            && inputs()?.iter().any(|input| identity(input) == Some(own))
        {
            return Err(refusal(&"the command reads that file; name another"));
        }
        let output = Self(path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(|cause| refusal(&cause))?);
        let problem = if path.is_dir() { Err(io::ErrorKind::IsADirectory.into()) } else { output.draft().map(drop) };
        problem.map(|()| Some(output)).map_err(|cause| refusal(&cause))
    }

    /// Whether writing one would undo the other.
    pub fn replaces(&self, other: &Self) -> bool {
        self == other && (self.0.is_file() || !self.0.exists())
    }

    /// `None` for a device or a pipe, which is written directly.
    fn draft(&self) -> io::Result<Option<NamedTempFile>> {
        let folder = self.0.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let is_special = self.0.exists() && !self.0.is_file();
        (!is_special)
            .then(|| tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder))
            .transpose()
    }

    pub fn write(&self, bytes: &[u8]) -> Outcome {
        let write = || match self.draft()? {
            Some(mut draft) => draft.write_all(bytes).and_then(|()| Ok(draft.persist(&self.0).map(drop)?)),
            None => std::fs::write(&self.0, bytes),
        };
        write().map_err(|cause: io::Error| Failure::Run(format!("cannot write {:?}: {cause}", self.0)))
    }
}
