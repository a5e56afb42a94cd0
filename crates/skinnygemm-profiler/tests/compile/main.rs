//! Compiles what the rules choose with the makers' real compilers, for each generation of card, and checks that
//! nothing spills.
//!
//! Without NVRTC, NVIDIA's tests are reported as ignored, unless `SKINNYGEMM_CUDA_LIBS` says where it should be. AMD's
//! need hipRTC, and LLVM's programs in the folder that `SKINNYGEMM_TEST_LLVM` names.
//!
//! `SKINNYGEMM_TEST_OLD_NVRTC` names the folder of an NVRTC from the start of CUDA 12. With that, kernels must only
//! compile.
//!
//! The core [set](sample) goes through every pair of a kernel's constants, and every constant on every main target. Each
//! other target has the instructions of a main one, and has one kernel of each family there.

mod amd;
mod amd_speed;
mod chosen;
mod main_loop;
mod pairwise;
#[path = "../sample/mod.rs"]
mod sample;

use std::collections::{BTreeMap, HashSet};
use std::env;
use std::process::Command;

use chosen::{KINDS, chosen, of_awkward_calls, of_experts, others};
use libtest_mimic::{Arguments, Failed, Trial};
use sample::Set;
use skinnygemm::internal::code::{self, Source};
use skinnygemm::{ErrorKind, Target};

const MAIN_NVIDIA_TARGETS: [&str; 4] = ["sm_80", "sm_89", "sm_90a", "sm_120"];
const MAIN_AMD_TARGETS: [&str; 6] = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"];
/// Outside the core set, this one builds all that a main target does.
const DATACENTER_BLACKWELL: &str = "sm_100";
/// The weights of the problems for the other targets.
const FEW_FORMATS: [&str; 3] = ["int4-g32-asym", "f16", "fp8-b128-sf32"];
const KERNELS_PER_TEST: usize = 10;
/// A commit has one in so many of a main target's core tests, and all of AMD's checks of speed.
const TURNS: usize = 4;
/// Names the target for which this program was started by [`in_own_process`].
const WORKER: &str = "SKINNYGEMM_TEST_WORKER";
const OLD_NVRTC: &str = "SKINNYGEMM_TEST_OLD_NVRTC";
/// Those that it knows, with instructions that came during CUDA 12 or just before.
const OLD_NVRTC_TARGETS: [&str; 2] = ["sm_89", "sm_90a"];

/// Also fails if the assembler had to hold back a `wgmma`.
fn compiles_cleanly(source: &Source, target: Target) -> Result<(), Failed> {
    let compiled = code::compile(source, target)?;
    let clean = compiled.log.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")
        && ["warning", "wgmma", "warpgroup"].iter().all(|complaint| !compiled.log.contains(complaint));
    if clean && compiled.binary.starts_with(b"\x7fELF") { Ok(()) } else { Err(compiled.log.into()) }
}

fn is_main(target: Target) -> bool {
    MAIN_NVIDIA_TARGETS.iter().chain(&MAIN_AMD_TARGETS).any(|name| *name == target.to_string())
}

/// What the rules choose for a target, in an order that is always the same.
fn kernels(target: Target) -> Vec<Source> {
    // Only its FP8 instructions set sm_89 apart from sm_80.
    let kinds = KINDS.into_iter().filter(|kind| target.to_string() != "sm_89" || kind.0.is_fp8());
    let sources: HashSet<_> = if is_main(target) || target.to_string() == DATACENTER_BLACKWELL {
        let plain = kinds.flat_map(|kind| chosen(target, kind)).chain(others(target).unwrap());
        plain.chain(of_experts(target)).chain(of_awkward_calls(target).unwrap()).collect()
    } else {
        kinds.filter(|kind| FEW_FORMATS.contains(&kind.1)).flat_map(|kind| chosen(target, kind)).collect()
    };
    let mut sources = Vec::from_iter(sources);
    sources.sort_by_cached_key(Source::text);
    sources
}

/// The target and each line of the stub that gives a constant, apart from the layout of shared memory, which follows
/// from those. Those of different kernel families never match. On a target that is no main one, any kernel stands for its
/// family.
fn settings(target: Target, source: &Source) -> Vec<String> {
    if !is_main(target) {
        return vec![format!("{} {target}", source.entry())];
    }
    let (entry, text, target) = (source.entry(), source.text(), target.to_string());
    let constants = text.lines().filter(|line| line.starts_with("  static constexpr"));
    constants.chain([&*target]).map(|setting| format!("{entry} {setting}")).collect()
}

fn check_all(target: Target, sources: &[Source]) -> Result<(), Failed> {
    let check = match target.to_string().starts_with("gfx") {
        true => |source: &Source, target| amd::built_cleanly(source, target).map(drop),
        false if env::var_os(WORKER).is_some() => {
            |source: &Source, target| Ok(code::compile(source, target).map(drop)?)
        }
        false => compiles_cleanly,
    };
    let failure = |source: &Source| {
        check(source, target).err().map(|cause| format!("{}{}\n", source.text(), cause.message().unwrap_or_default()))
    };
    let failures: String = sources.iter().filter_map(failure).collect();
    if failures.is_empty() { Ok(()) } else { Err(failures.into()) }
}

/// A process of hipRTC compiles one kernel at a time, whatever its threads, and a process has only one NVRTC.
/// `places` are among the target's kernels.
fn in_own_process(target: Target, places: &[usize]) -> Result<(), Failed> {
    let arguments = places.iter().map(usize::to_string);
    let old_nvrtc = env::var_os(OLD_NVRTC).map(|folder| ("SKINNYGEMM_CUDA_LIBS", folder));
    let output =
        Command::new(env::current_exe()?).env(WORKER, target.to_string()).envs(old_nvrtc).args(arguments).output()?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

fn work(target: Target) {
    let all = kernels(target);
    let sources: Vec<_> = env::args().skip(1).map(|place| all[place.parse::<usize>().unwrap()].clone()).collect();
    assert!(!sources.is_empty(), "{WORKER} is set, but no kernel is named");
    check_all(target, &sources).unwrap_or_else(|failure| panic!("{}", failure.message().unwrap_or_default()));
}

fn lacks_nvrtc(target: Target) -> bool {
    let attempt = || code::compile(chosen(target, KINDS[7]).iter().next().unwrap(), target);
    env::var_os("SKINNYGEMM_CUDA_LIBS").is_none()
        && attempt().is_err_and(|error| error.kind() == ErrorKind::Unavailable)
}

/// `is_core` is asked about each kernel in turn.
fn trials(target: Target, kernels: &[Source], is_core: &mut impl Iterator<Item = bool>) -> Vec<Trial> {
    let (is_amd, mut groups, mut trials) = (target.to_string().starts_with("gfx"), BTreeMap::new(), Vec::new());
    let missing = if is_amd { amd::tools().is_none() } else { lacks_nvrtc(target) };
    for ((place, source), is_core) in kernels.iter().enumerate().zip(is_core) {
        let group = if is_core { "core".into() } else { source.entry() };
        groups.entry(group).or_insert_with(Vec::new).push(place);
    }
    for (group, places) in groups {
        for (i, places) in places.chunks(KERNELS_PER_TEST).map(Vec::from).enumerate() {
            let sources: Vec<_> = places.iter().map(|&place| kernels[place].clone()).collect();
            let run = move || if is_amd { in_own_process(target, &places) } else { check_all(target, &sources) };
            trials.push(Trial::test(format!("{target}::{group}_{i:02}"), run).with_ignored_flag(missing));
        }
    }
    for kind in amd_speed::KINDS.into_iter().filter(|_| amd_speed::TARGETS.contains(&&*target.to_string())) {
        let trial = Trial::test(format!("{target}::core_speed_{}", kind.1), move || amd_speed::check(target, kind));
        trials.push(trial.with_ignored_flag(missing));
    }
    if OLD_NVRTC_TARGETS.contains(&&*target.to_string()) {
        // The core has each kernel family with each type of x.
        let mut seen = HashSet::new();
        let kind =
            |source: &Source| (source.entry(), source.text().lines().find(|it| it.contains(" kX ")).map(String::from));
        let (core, rest): (Vec<_>, _) = (0..kernels.len()).partition(|&place| seen.insert(kind(&kernels[place])));
        for (group, places) in [("core_old_nvrtc", core), ("old_nvrtc", rest)] {
            for (i, places) in places.chunks(KERNELS_PER_TEST).map(Vec::from).enumerate() {
                let trial = Trial::test(format!("{target}::{group}_{i:02}"), move || in_own_process(target, &places));
                trials.push(trial.with_ignored_flag(env::var_os(OLD_NVRTC).is_none()));
            }
        }
    }
    trials
}

fn main() {
    if let Ok(target) = env::var(WORKER) {
        return work(target.parse().unwrap());
    }
    let arguments = Arguments::from_args();
    let targets = Target::all().iter().copied().filter(Target::is_gpu);
    let all: Vec<_> = targets.map(|target| (target, kernels(target))).collect();
    let settings = all.iter().flat_map(|(target, kernels)| kernels.iter().map(|source| settings(*target, source)));
    let mut is_core = pairwise::needed(&settings.collect::<Vec<_>>()).into_iter();
    let of_target = |(target, kernels): &(Target, Vec<Source>)| {
        let is_due = |name: &str, turn: usize| {
            name.contains("::core_") && (!is_main(*target) || name.contains("speed") || turn.is_multiple_of(TURNS))
        };
        Set::chosen(&arguments).select(trials(*target, kernels, &mut is_core), *target, is_due)
    };
    let planted = Trial::test("planted_faults_in_a_main_loop", || Ok(main_loop::catches_planted_faults()?));
    libtest_mimic::run(&arguments, all.iter().flat_map(of_target).chain([planted]).collect()).exit();
}
