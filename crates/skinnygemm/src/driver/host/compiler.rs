//! Builds a kernel for the host model with the system's C++ compiler.
//!
//! A test run builds thousands of kernels from a few headers, so each header is precompiled once for each target, and
//! so is the scheduler that all of them have.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, Once};
use std::{fs, io};

use tempfile::TempDir;

use crate::jit::{HEADERS, Source};
use crate::target::Isa;

/// Compiling a kernel takes far longer than running it, so these spare the compiler what they can.
/// Fortified `longjmp` refuses to change stacks, and so does a shadow stack. Ubuntu protects the stack except
/// with `-nostdlib`, so by default a precompiled header would not fit the kernel.
const FLAGS: [&str; 13] = [
    "-std=c++17",
    "-Og",
    "-fno-exceptions",
    "-fno-asynchronous-unwind-tables",
    "-pipe",
    "-Werror=invalid-pch",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-U_FORTIFY_SOURCE",
    "-fno-stack-protector",
    "-DSG_HOST_MODEL",
];

/// A header, and the flags that it was precompiled with.
type Precompiled = (&'static str, Vec<String>);

/// Each folder has all the headers, the precompiled form of one, and `scheduler.o`.
static FOLDERS: Mutex<BTreeMap<Precompiled, Arc<TempDir>>> = Mutex::new(BTreeMap::new());

pub(super) fn flags(isa: Option<Isa>) -> Vec<String> {
    FLAGS.map(String::from).into_iter().chain(isa.map(Isa::define)).collect()
}

fn run_compiler(headers: &Path, flags: &[String], more: impl FnOnce(&mut Command) -> &mut Command) -> io::Result<()> {
    let run = more(Command::new("c++").args(flags).arg("-I").arg(headers)).output()?;
    if run.status.success() { Ok(()) } else { Err(io::Error::other(String::from_utf8_lossy(&run.stderr))) }
}

/// Statics are never dropped, so the folders would otherwise outlive the process.
extern "C" fn remove_folders() {
    FOLDERS.try_lock().into_iter().for_each(|mut folders| folders.clear());
}

fn folder_for(header: &'static str, flags: &[String]) -> io::Result<Arc<TempDir>> {
    static CLEAN_UP: Once = Once::new();
    // SAFETY: the function only removes files, and does not unwind.
    CLEAN_UP.call_once(|| _ = unsafe { libc::atexit(remove_folders) });

    let (mut folders, key) = (FOLDERS.lock().expect("no holder panics"), (header, flags.to_vec()));
    if let Some(folder) = folders.get(&key) {
        return Ok(folder.clone());
    }
    let folder = tempfile::tempdir()?;
    for (name, text) in HEADERS {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().expect("it is in the folder"))?;
        fs::write(path, text)?;
    }
    // The compiler writes NAME.gch beside the header, and later takes that in its place.
    run_compiler(folder.path(), flags, |it| it.args(["-x", "c++-header"]).arg(folder.path().join(header)))?;
    let scheduler = ["-O2", "-c", "-x", "c++", "arch/host/scheduler.h", "-o", "scheduler.o"];
    run_compiler(folder.path(), flags, |it| it.args(scheduler).current_dir(&folder))?;
    Ok(folders.entry(key).or_insert(Arc::new(folder)).clone())
}

/// The kernel as a shared library.
pub(super) fn compile(source: &Source, flags: &[String]) -> io::Result<Vec<u8>> {
    let (headers, work) = (folder_for(source.header(), flags)?, tempfile::tempdir()?);
    fs::write(work.path().join("stub.cpp"), source.text())?;
    let files = ["-nostdlib", "-shared", "stub.cpp", "-o", "stub.so", "-lm", "-lgcc"];
    run_compiler(headers.path(), flags, |it| {
        it.arg(headers.path().join("scheduler.o")).args(files).current_dir(&work)
    })?;
    fs::read(work.path().join("stub.so"))
}
