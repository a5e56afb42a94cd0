//! What needs NVIDIA's driver or profiler, with small C libraries in their place.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::{folder_with, json_of, rows, run};

pub fn build(name: &str, library: &Path) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/commands").join(name);
    assert!(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([library, &source]).status().unwrap().success());
}

/// With `SKINNYGEMM_CUDA_LIBS` set, it must be there.
pub fn has_nvrtc() -> bool {
    let attempt =
        || run("compile --m 1 --n 16 --k 64 --target sm_80", folder_with(&[]).path(), &[("SKINNYGEMM_CACHE_DIR", ".")]);
    let has_it = std::env::var_os("SKINNYGEMM_CUDA_LIBS").is_some() || attempt().status.success();
    if !has_it {
        eprintln!("skipped: NVRTC is not installed");
    }
    has_it
}

#[test]
fn a_filled_cache_needs_no_compiler() {
    if !has_nvrtc() {
        return;
    }
    let folder = folder_with(&[]);
    let (cache, layer) = (("SKINNYGEMM_CACHE_DIR", "cache"), "--n 64 --k 256 --format int4");
    let compile = || run(&format!("compile {layer} --m 1 --target sm_90a --json"), folder.path(), &[cache]);
    for (output, compiled) in [(compile(), true), (compile(), false)] {
        let is_there = |row: &serde_json::Value| folder.path().join(row["file"].as_str().unwrap()).is_file();
        assert!(rows(&json_of(&output)).all(|row| row["compiled"] == compiled && is_there(row)));
    }

    let text = run(&format!("compile {layer} --m 1 --target sm_90a"), folder.path(), &[cache]).stdout;
    let text = String::from_utf8(text).unwrap();
    assert!(text.contains(" kernels for 1 call on sm_90a.\n0 compiled, and "), "{text}");

    build("idle_driver.c", &folder.path().join("libcuda.so.1"));
    let here = folder.path().to_str().unwrap();
    let launches = |m: usize, cache| {
        let arguments = format!("bench {layer} --m {m} --device cuda");
        let output =
            run(&arguments, folder.path(), &[cache, ("LD_LIBRARY_PATH", here), ("SKINNYGEMM_CUDA_LIBS", here)]);
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(launches(1, cache).starts_with("launched skinnygemm_skinny\n"));
    // The rule's choice for this M was never compiled.
    assert!(launches(300, cache).starts_with("launched skinnygemm_"));
    assert!(launches(1, ("SKINNYGEMM_CACHE_DIR", "empty")).starts_with("error: NVRTC"));
    fs::write(folder.path().join("file"), "").unwrap();
    let output =
        run(&format!("compile {layer} --m 1 --target sm_90a"), folder.path(), &[("SKINNYGEMM_CACHE_DIR", "file/x")]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write to the kernel cache \"file/x\""));
}

#[test]
fn an_nvtx_tool_gets_a_range_for_each_launch() {
    let folder = folder_with(&[]);
    let tool = folder.path().join("tool.so");
    build("nvtx_tool.c", &tool);
    let ranges = |arguments: &str| {
        let arguments = format!(
            "verify {arguments} --m 2 --k 64 --dtype f16 --out-dtype f32 --strides padded --kernel portable --configs 1"
        );
        let output = run(
            &format!("{arguments} --device cpu"),
            folder.path(),
            &[("NVTX_INJECTION64_PATH", tool.to_str().unwrap())],
        );
        String::from_utf8(output.stderr).unwrap()
    };
    for (arguments, label) in [
        ("--n 16 --format int4 --options bias --data normal", "linear M=2 N=16 K=64 f16 x int4-g128-sf16 -> f32 bias"),
        ("--op cast", "cast f16 -> f32 [2, 64]"),
        ("--op reduce_mean --axis 1 --data normal", "reduce_mean f16 -> f32 outputs=2 values=64"),
    ] {
        assert_eq!(ranges(arguments), format!("push skinnygemm {label} [portable]\npop\n"));
    }
}
