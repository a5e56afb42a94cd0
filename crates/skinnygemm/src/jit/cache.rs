//! Compiled binaries on disk, keyed on everything that they were made from.
//!
//! An entry is the binary, its SHA-256 and then `MAGIC`, so that loaders and disassemblers take the file as it is. It
//! is written under a temporary name and renamed.
//! The cache is only ever a shortcut: an entry that is damaged or cannot be written costs a compilation, no more.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, fs, io};

use sha2::{Digest, Sha256};

use super::{HEADERS, Source};
use crate::error::{Result, error};

/// The last byte is the version of the entry format.
const MAGIC: &[u8] = b"skinnygemm-kernel\0\x02";

pub(crate) struct Cache {
    folder: Option<PathBuf>,
}

impl Cache {
    pub(crate) fn from_env() -> Self {
        let setting = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let folder = setting("SKINNYGEMM_CACHE_DIR")
            .or_else(|| Some(setting("XDG_CACHE_HOME")?.join("skinnygemm")))
            .or_else(|| Some(setting("HOME")?.join(".cache/skinnygemm")));
        Self { folder }
    }

    /// Loads the cached binary, or else compiles, stores and loads a new one.
    ///
    /// `options` must name the target and all else that shapes the binary. The compiler's version is left out on
    /// purpose, so that a hit needs no compiler; a binary that the driver rejects is replaced.
    pub(crate) fn load<T>(
        &self,
        source: &Source,
        options: &[String],
        compile: impl FnOnce() -> Result<Vec<u8>>,
        load: impl Fn(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let name = file_name(source, options);
        if let Some(loaded) = self.read(&name).and_then(|binary| load(&binary).ok()) {
            return Ok(loaded);
        }
        tracing::debug!(name, "compiling");
        let binary = compile()?;
        if let Err(error) = self.write(&name, &binary) {
            tracing::warn!(folder = ?self.folder, %error, "cannot write to the kernel cache");
        }
        load(&binary)
    }

    pub(crate) fn has(&self, source: &Source, options: &[String]) -> bool {
        self.read(&file_name(source, options)).is_some()
    }

    /// Gives the file of an entry, and whether it had to be compiled. Here a failure to write it is an error.
    pub(crate) fn fill(
        &self,
        source: &Source,
        options: &[String],
        compile: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<(PathBuf, bool)> {
        let no_folder = || error!(InvalidArgument, "the kernel cache has no folder; set SKINNYGEMM_CACHE_DIR");
        let (folder, name) = (self.folder.as_ref().ok_or_else(no_folder)?, file_name(source, options));
        let is_missing = self.read(&name).is_none();
        if is_missing {
            let failure = |cause| error!(Unavailable, "cannot write to the kernel cache {folder:?}: {cause}");
            self.write(&name, &compile()?).map_err(failure)?;
        }
        Ok((folder.join(name), is_missing))
    }

    fn read(&self, name: &str) -> Option<Vec<u8>> {
        let entry = fs::read(self.folder.as_ref()?.join(name)).ok()?;
        let (binary, digest) = entry.strip_suffix(MAGIC)?.split_last_chunk::<32>()?;
        (Sha256::digest(binary)[..] == *digest).then(|| binary.to_vec())
    }

    fn write(&self, name: &str, binary: &[u8]) -> io::Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        fs::create_dir_all(folder)?;
        // Readable by others as far as the umask allows, so that one account can fill a cache for another.
        let mut file = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o644)).tempfile_in(folder)?;
        file.write_all(&[binary, &Sha256::digest(binary), MAGIC].concat())?;
        file.persist(folder.join(name))?;
        Ok(())
    }
}

fn file_name(source: &Source, options: &[String]) -> String {
    let add = |hash: Sha256, part: &str| hash.chain_update(part).chain_update([0]);
    static OF_HEADERS: OnceLock<Sha256> = OnceLock::new();
    let headers = OF_HEADERS.get_or_init(|| HEADERS.iter().map(|(_, text)| *text).fold(Sha256::new(), add));
    let hash = add(options.iter().map(String::as_str).fold(headers.clone(), add), &source.text());
    let digits: String = hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{}-{digits}.bin", source.entry())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn source(warps: u32) -> Source {
        Source::new("measure/read.h", "read_only", "ReadArgs", warps)
    }

    /// What a load gives if the compiler would produce `fresh`. The driver rejects `b"too new"`.
    fn load(folder: &Path, source: &Source, option: &str, fresh: &[u8]) -> Result<Vec<u8>> {
        let driver =
            |binary: &[u8]| if binary == b"too new" { Err(error!(Driver, "rejected")) } else { Ok(binary.to_vec()) };
        Cache { folder: Some(folder.into()) }.load(source, &[option.into()], || Ok(fresh.to_vec()), driver)
    }

    #[test]
    fn a_hit_needs_the_same_source_and_options() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(load(folder.path(), &source(4), "a", b"first").unwrap(), b"first");
        assert_eq!(load(folder.path(), &source(4), "a", b"second").unwrap(), b"first");
        assert_eq!(load(folder.path(), &source(8), "a", b"third").unwrap(), b"third");
        assert_eq!(load(folder.path(), &source(4), "b", b"fourth").unwrap(), b"fourth");
    }

    #[test]
    fn a_damaged_entry_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        load(folder.path(), &source(4), "a", b"first").unwrap();
        let path = folder.path().join(file_name(&source(4), &["a".into()]));
        let whole = fs::read(&path).unwrap();
        let flipped = [b"?", &whole[1..]].concat();
        for damaged in (0..whole.len()).map(|len| &whole[..len]).chain([&flipped[..]]) {
            fs::write(&path, damaged).unwrap();
            assert_eq!(load(folder.path(), &source(4), "a", b"second").unwrap(), b"second");
            assert_eq!(load(folder.path(), &source(4), "a", b"third").unwrap(), b"second");
        }
    }

    #[test]
    fn an_entry_that_the_driver_rejects_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        assert!(load(folder.path(), &source(4), "a", b"too new").is_err());
        assert_eq!(load(folder.path(), &source(4), "a", b"older").unwrap(), b"older");
    }

    #[test]
    fn a_folder_that_cannot_be_written_costs_only_time() {
        // Not even root can make a folder under a file.
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(load(&file.path().join("cache"), &source(4), "a", b"first").unwrap(), b"first");
    }
}
