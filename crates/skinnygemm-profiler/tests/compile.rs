//! Compiles what the rules choose with the real NVRTC, for each generation of card, and checks that nothing spills.
//!
//! Without NVRTC the tests are reported as ignored, unless `SKINNYGEMM_CUDA_LIBS` says where it should be.

use std::collections::HashSet;

use libtest_mimic::{Arguments, Failed, Trial};
use skinnygemm::DType::{self, BF16, F16, F32};
use skinnygemm::internal::{self, Sketch, Source};
use skinnygemm::{ErrorKind, Target};
use skinnygemm_profiler::bench::LAYER_SHAPES;

/// Beside the benchmark's layers: small models, an output head, a router, and a K that leaves rows unaligned.
const OTHER_SHAPES: [[usize; 2]; 6] = [[576, 576], [1536, 576], [18944, 3584], [128256, 4096], [32, 8192], [2304, 771]];
const KINDS: [(DType, &str, bool); 8] = [
    (BF16, "int4", false),
    (F16, "int4-g32-asym", false),
    (BF16, "int4-g16-asym-sf32", false),
    (BF16, "int8", false),
    (F16, "int8-g128-asym-sf32", false),
    (BF16, "bf16", true),
    (F16, "f16", false),
    (F32, "int4", false),
];

fn chosen(target: Target, (dtype, format, borrowed): (DType, &str, bool)) -> HashSet<Source> {
    let mut sources = HashSet::new();
    for [n, k] in LAYER_SHAPES.into_iter().chain(OTHER_SHAPES) {
        for (m, out_dtype, kernel) in [
            (1, dtype, None),
            (8, dtype, None),
            (16, dtype, None),
            (32, dtype, None),
            (2048, F16, None),
            (4, dtype, Some("generic")),
        ] {
            let (format, kernel) = (format.parse().unwrap(), kernel.map(String::from));
            let sketch = Sketch { sizes: [m, n, k], dtype, out_dtype, format, borrowed, kernel, strict: false };
            sources.extend(internal::sources(&sketch.explain(target, None).unwrap()).iter().cloned());
        }
    }
    sources
}

fn compiles_cleanly(target: Target, kind: (DType, &str, bool)) -> Result<(), Failed> {
    for source in chosen(target, kind) {
        let compiled = internal::compile(&source, target)?;
        let clean = compiled.log.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")
            && !compiled.log.contains("warning");
        if !clean || !compiled.binary.starts_with(b"\x7fELF") {
            return Err(format!("{}\n{}", source.text(), compiled.log).into());
        }
    }
    Ok(())
}

fn main() {
    let probe = "sm_80".parse().unwrap();
    let attempt = internal::compile(chosen(probe, KINDS[7]).iter().next().unwrap(), probe);
    let missing = attempt.is_err_and(|error| error.kind() == ErrorKind::Unavailable)
        && std::env::var_os("SKINNYGEMM_CUDA_LIBS").is_none();
    let mut trials = Vec::new();
    for target in ["sm_80", "sm_89", "sm_90a", "sm_120"] {
        for kind @ (dtype, format, _) in KINDS {
            let run = move || compiles_cleanly(target.parse().unwrap(), kind);
            trials.push(Trial::test(format!("{target}::{dtype}::{format}"), run).with_ignored_flag(missing));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
