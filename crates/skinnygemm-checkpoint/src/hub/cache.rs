//! One model's folder in the cache that Hugging Face's own tools use.
//!
//! `blobs/TAG` holds a file's bytes, `snapshots/COMMIT/NAME` links to it, and `refs/main` names a commit.
//! `.no_exist/COMMIT/NAME` says that a commit lacks a file.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use super::client::{Description, Failure, is_digest};

/// What our marks hold. Hugging Face's tools look only at whether a mark is there, and leave it empty. So did a release
/// of ours that also marked the files of a gated model, so an empty one is asked about again.
const CONFIRMED: &[u8] = b"EntryNotFound\n";

pub(super) struct Cache(PathBuf);

impl Cache {
    pub(super) fn new(root: &Path, id: &str) -> Self {
        Self(root.join(format!("models--{}", id.replace('/', "--"))))
    }

    /// The commit that an earlier download was of.
    pub(super) fn commit(&self) -> Option<String> {
        let text = fs::read_to_string(self.0.join("refs/main")).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_digest(commit))
    }

    fn snapshot(&self, commit: &str, name: &str) -> PathBuf {
        self.0.join("snapshots").join(commit).join(name)
    }

    pub(super) fn find(&self, name: &str) -> Option<PathBuf> {
        Some(self.snapshot(&self.commit()?, name)).filter(|path| path.is_file())
    }

    fn mark(&self, commit: &str, name: &str) -> PathBuf {
        self.0.join(".no_exist").join(commit).join(name)
    }

    /// Whether anyone has said that the model lacks a file.
    pub(super) fn has_mark(&self, name: &str) -> bool {
        self.commit().is_some_and(|commit| self.mark(&commit, name).is_file())
    }

    /// Whether the hub itself has told us so.
    pub(super) fn is_absent(&self, name: &str) -> bool {
        self.commit().is_some_and(|commit| fs::read(self.mark(&commit, name)).is_ok_and(|text| text == CONFIRMED))
    }

    /// If that fails, the hub is only asked again.
    pub(super) fn mark_absent(&self, commit: &str, name: &str) {
        let mark = self.mark(commit, name);
        let _ =
            fs::create_dir_all(mark.parent().expect("it is in a folder")).and_then(|()| fs::write(&mark, CONFIRMED));
    }

    /// Adds a file, unless its bytes are there. `complete` gets what an earlier attempt left.
    pub(super) fn add(
        &self,
        name: &str,
        file: &Description,
        complete: impl FnOnce(&mut File) -> Result<(), Failure>,
    ) -> Result<PathBuf, Failure> {
        let (blobs, refs, link) = (self.0.join("blobs"), self.0.join("refs"), self.snapshot(&file.commit, name));
        let in_cache = |cause: io::Error| format!("cannot write to {:?}: {cause}", self.0);
        let folders = [&blobs, &refs, link.parent().expect("a snapshot is a folder")];
        folders.into_iter().try_for_each(fs::create_dir_all).map_err(in_cache)?;
        // Processes that want the same model take turns.
        let lock = File::create(self.0.join(".skinnygemm.lock")).map_err(in_cache)?;
        lock.lock().map_err(in_cache)?;

        let (blob, part) = (blobs.join(&file.tag), blobs.join(format!("{}.part", file.tag)));
        if !blob.is_file() {
            complete(
                &mut File::options()
                    .create(true)
                    .read(true)
                    .write(true)
                    .truncate(false)
                    .open(&part)
                    .map_err(in_cache)?,
            )?;
            fs::rename(&part, &blob).map_err(in_cache)?;
        }
        if !link.is_file() {
            let depth = Path::new(name).components().filter(|part| matches!(part, Component::Normal(_))).count();
            let _may_be_absent = fs::remove_file(&link);
            symlink(format!("{}blobs/{}", "../".repeat(depth + 1), file.tag), &link).map_err(in_cache)?;
        }
        let _may_be_absent = fs::remove_file(self.mark(&file.commit, name));
        if self.commit().is_none() {
            fs::write(refs.join("main"), &file.commit).map_err(in_cache)?;
        }
        Ok(link)
    }
}
