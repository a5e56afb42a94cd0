//! Builds code objects for AMD's targets, and reads them with LLVM's tools.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Failed;
use skinnygemm::internal::code::{self, Source};
use skinnygemm::{ErrorKind, Target};

use super::main_loop::MainLoop;

const KERNELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../skinnygemm/kernels");

/// The folder with clang, lld and LLVM's tools.
pub fn tools() -> Option<PathBuf> {
    std::env::var_os("SKINNYGEMM_TEST_LLVM").map(PathBuf::from)
}

/// What a tool prints. It must have no complaint.
fn output(tool: &str, arguments: impl FnOnce(&mut Command) -> &mut Command) -> Result<String, Failed> {
    let output = arguments(&mut Command::new(tools().ok_or("no tools")?.join(tool))).output()?;
    if !output.status.success() || !output.stderr.is_empty() {
        return Err(format!("{tool}: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// With hipRTC, or with clang for a target that is newer than it.
fn build(source: &Source, target: Target, file: &Path) -> Result<(), Failed> {
    match code::compile(source, target) {
        Ok(compiled) if compiled.log.is_empty() => Ok(fs::write(file, compiled.binary)?),
        Ok(compiled) => Err(compiled.log.into()),
        Err(error) if error.kind() == ErrorKind::Unavailable && error.to_string().contains("cannot compile for") => {
            let (stub, options) = (file.with_extension("hip"), code::compiler_options(target)?);
            fs::write(&stub, source.text())?;
            let bare =
                ["--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", "-c", "-I", KERNELS];
            output("clang", |clang| clang.args(bare).args(options).arg(&stub).arg("-o").arg(file)).map(drop)
        }
        Err(error) => Err(error.into()),
    }
}

/// The value of one of the stub's constants.
pub fn constant(source: &Source, name: &str) -> String {
    let text = source.text();
    let value = text.split_once(&format!(" {name} = ")).and_then(|it| it.1.split_once(';'));
    value.map_or("", |it| it.0.trim_start_matches("sg::Type::")).into()
}

/// The start of the name of the matrix instruction that a kernel is meant to have.
fn matrix_instruction(source: &Source, target: &str) -> String {
    let (x, half, bytes) = (constant(source, "kX"), constant(source, "kHalf"), constant(source, "kBytes") == "true");
    let (fp8, depth) = (if x.starts_with("e4m3") { "fp8" } else { "bf8" }, constant(source, "kSlice"));
    match (target, target.starts_with("gfx9"), bytes.then_some(x == "i8")) {
        ("gfx90a", _, None) => "v_mfma_f32_16x16x4f32".into(),
        ("gfx90a", _, _) => "v_mfma_i32_16x16x16i8".into(),
        (_, true, None) => format!("v_mfma_f32_16x16x{depth}_{half}"),
        (_, true, Some(true)) => format!("v_mfma_i32_16x16x{depth}_i8"),
        (_, true, Some(false)) => format!("v_mfma_f32_16x16x32_{fp8}"),
        (_, false, None) => format!("v_wmma_f32_16x16x16_{half}"),
        (_, false, Some(true)) => "v_wmma_i32_16x16x16_iu8".into(),
        (_, false, Some(false)) => format!("v_wmma_f32_16x16x16_{fp8}"),
    }
}

pub fn has_matrix_instructions(source: &Source) -> bool {
    ["skinnygemm_skinny", "skinnygemm_double_buffered"].contains(&&*source.entry())
}

fn check_instructions(source: &Source, target: &str, code: &str) -> Result<(), Failed> {
    let has = |words: &[&str]| match code.lines().any(|line| words.iter().all(|word| line.contains(word))) {
        true => Ok(()),
        false => Err(Failed::from(format!("no instruction has {words:?}"))),
    };
    let wide = if target.starts_with("gfx9") { "global_load_dwordx4" } else { "global_load_b128" };
    let streaming = match target {
        "gfx942" | "gfx950" => " nt",
        "gfx1200" | "gfx1201" => "TH_LOAD_NT",
        _ => " slc",
    };
    let (multiplies, is_dense) =
        (has_matrix_instructions(source), constant(source, "kElement") == "sg::Element::dense");
    if multiplies {
        has(&[&matrix_instruction(source, target)])?;
    }
    if multiplies || source.entry() == "skinnygemm_simt" {
        MainLoop::of(code)?.check(multiplies && constant(source, "kXGroup") != "0")?;
    }
    if constant(source, "kWeightVectors") == "true" {
        // A weight that is read once goes past the caches. Outside the matrix kernels, only a `Weight` does.
        let is_direct = source.entry() == "skinnygemm_skinny" && (!is_dense || constant(source, "kFold") != "1");
        let streams = if multiplies { is_direct } else { constant(source, "kOwned") == "true" };
        // A lane's share of codes of two or three bits has that many words.
        let load = match (&*constant(source, "kBits"), target.starts_with("gfx9")) {
            (bits @ ("2" | "3"), true) => format!("global_load_dwordx{bits}"),
            ("2", false) => "global_load_b64".into(),
            ("3", false) => "global_load_b96".into(),
            _ => wide.into(),
        };
        // The kernels around another read no weight, or gather a dense one element by element.
        if multiplies || !is_dense || source.entry() == "skinnygemm_simt" {
            has(&[&load, if streams { streaming } else { "" }])?;
        }
    }
    let size = constant(source, "kIn").parse().map_or(0, |dtype: skinnygemm::DType| dtype.size());
    if size * constant(source, "kWidth").parse().unwrap_or(0) == 16 {
        has(&[wide])?;
    }
    has(&["s_endpgm"])
}

/// A kernel that has passed every check.
pub struct Built {
    pub disassembly: String,
    pub registers: u32,
}

pub fn built_cleanly(source: &Source, target: Target) -> Result<Built, Failed> {
    let (folder, name) = (tempfile::tempdir()?, target.to_string());
    let file = folder.path().join("kernel.hsaco");
    build(source, target, &file)?;
    let notes = output("llvm-readelf", |tool| tool.arg("--notes").arg(&file))?;
    let note = |key: &str| {
        let line = notes.lines().find_map(|line| line.split_once(&format!(".{key}:")));
        line.and_then(|it| it.1.trim().parse::<u32>().ok()).ok_or_else(|| format!("no {key} in {notes}"))
    };
    let wave = if name.starts_with("gfx9") { 64 } else { 32 };
    for (key, allowed) in [
        ("private_segment_fixed_size", 0..=0),
        ("vgpr_spill_count", 0..=0),
        ("sgpr_spill_count", 0..=0),
        ("group_segment_fixed_size", 0..=0),
        ("wavefront_size", wave..=wave),
    ] {
        if !allowed.contains(&note(key)?) {
            return Err(format!("{key} is {}, with {} registers", note(key)?, note("vgpr_count")?).into());
        }
    }
    let disassembly = output("llvm-objdump", |tool| tool.arg("-d").arg(&file))?;
    check_instructions(source, &name, &disassembly)?;
    Ok(Built { disassembly, registers: note("vgpr_count")? })
}
