//! Finds and opens NVIDIA's shared libraries: those of the system, and those that pip installs.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, fs};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::error::{Result, error, list};

/// Declares a table of C functions that are looked up by name, and that return a status.
macro_rules! function_table {
    ($table:ident { $(fn $name:ident($($argument:ty),* $(,)?);)* }) => {
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> std::ffi::c_int,)*
        }

        impl $table {
            pub(super) fn bind(library: &'static libloading::os::unix::Library) -> crate::Result<Self> {
                // SAFETY: the signatures are those of the library's header.
                Ok(unsafe { Self { $($name: super::libraries::symbol(library, stringify!($name))?,)* } })
            }
        }
    };
}
pub(super) use function_table;

/// # Safety
/// `F` must be the type of the function.
pub(super) unsafe fn symbol<F: Copy>(library: &'static Library, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type, and the library is never closed.
    let found = unsafe { library.get::<F>(name) };
    found
        .map(|function| *function)
        .map_err(|_| error!(Unavailable, "the CUDA library lacks {name}; CUDA 12 or 13 is needed"))
}

static SITE_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Names the `site-packages` folders of the running Python, where NVIDIA's wheels are looked for first.
pub fn set_site_folders(folders: Vec<PathBuf>) {
    *SITE_FOLDERS.lock().unwrap_or_else(|poisoned| poisoned.into_inner()) = folders;
}

/// Opens a library for the life of the process.
pub(super) fn open(path: impl AsRef<OsStr>, flags: i32) -> Option<&'static Library> {
    // SAFETY: these are NVIDIA's libraries, whose initializers are safe to run at any time.
    let library = unsafe { Library::open(Some(path.as_ref()), RTLD_NOW | RTLD_LOCAL | flags) }.ok()?;
    Some(Box::leak(Box::new(library)))
}

/// The entries of `folder` whose names start with `prefix`.
fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> =
        all.filter(|e| e.file_name().to_string_lossy().starts_with(prefix)).map(|e| e.path()).collect();
    found.sort();
    found
}

/// Folders that may hold a component, best first. The empty path stands for the system's own search.
fn folders(wheel: &str) -> Vec<PathBuf> {
    let paths = |name| env::var_os(name).map_or(Vec::new(), |value| env::split_paths(&value).collect());
    let in_site = |site: &PathBuf| ["cu13", wheel].map(|name| site.join("nvidia").join(name).join("lib"));
    let sites = SITE_FOLDERS.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).clone();
    let toolkits = [paths("CUDA_HOME"), paths("CUDA_PATH"), vec!["/usr/local/cuda".into()]].concat();
    let on_path =
        paths("PATH").into_iter().filter(|bin| bin.is_absolute()).filter_map(|bin| Some(bin.parent()?.to_owned()));
    let prefixes = paths("VIRTUAL_ENV").into_iter().chain(paths("CONDA_PREFIX")).chain(on_path);
    let user = paths("HOME").into_iter().map(|home| home.join(".local"));

    let mut folders: Vec<_> = sites.iter().flat_map(in_site).chain([PathBuf::new()]).collect();
    folders.extend(toolkits.iter().map(|toolkit| toolkit.join("lib64")));
    for lib in prefixes.chain(user).map(|prefix| prefix.join("lib")) {
        for python in entries(&lib, "python3") {
            folders.extend(["site-packages", "dist-packages"].iter().flat_map(|site| in_site(&python.join(site))));
        }
        folders.push(lib);
    }
    folders
}

/// A library of the CUDA toolkit.
pub(super) struct Component {
    pub title: &'static str,
    /// The file name before `.so`.
    pub stem: &'static str,
    /// Its folder in a CUDA 12 wheel, and the name of the CUDA 13 package.
    pub wheel: &'static str,
    /// A library beside it that it opens by name, and so must be loaded first.
    pub companion: Option<&'static str>,
}

impl Component {
    /// Opens the newest version that a driver for CUDA `newest` can serve.
    /// `SKINNYGEMM_CUDA_LIBS`, a list of folders, replaces the search.
    pub(super) fn open(&self, newest: u32) -> Result<&'static Library> {
        let names: Vec<_> =
            [13, 12].iter().filter(|&&major| major <= newest).map(|m| format!("{}.so.{m}", self.stem)).collect();
        let setting = env::var_os("SKINNYGEMM_CUDA_LIBS").filter(|value| !value.is_empty());
        // A copy that is in the process already, such as PyTorch's, must not get a twin.
        if setting.is_none()
            && let Some(library) = names.iter().find_map(|name| open(name, libc::RTLD_NOLOAD))
        {
            return Ok(library);
        }
        let folders = setting.as_ref().map_or_else(|| folders(self.wheel), |value| env::split_paths(value).collect());
        let found = folders.iter().flat_map(|folder| names.iter().map(move |name| (folder, name))).find_map(
            |(folder, name)| {
                let library = open(folder.join(name), 0)?;
                for companion in self.companion.map_or(Vec::new(), |prefix| entries(folder, prefix)) {
                    open(companion, 0);
                }
                Some(library)
            },
        );
        found.ok_or_else(|| {
            let package = format!("nvidia-{}{}", self.wheel.replace('_', "-"), if newest < 13 { "-cu12" } else { "" });
            let place =
                setting.map_or(String::new(), |value| format!(" in SKINNYGEMM_CUDA_LIBS ({})", value.display()));
            error!(
                Unavailable,
                "{} ({}) was not found{place}; run `pip install {package}`, or name its folder in SKINNYGEMM_CUDA_LIBS",
                self.title,
                list(&names)
            )
        })
    }
}
