//! The conformance suite, on the CPU, on the host model of two GPU targets, and on every GPU present.
//!
//! Without a GPU its tests are reported as ignored. Slow devices get the large shapes with fewer rows, unless
//! `SKINNYGEMM_TEST_FULL` is set, which also runs the tests of offsets past 2³¹ on the CPU.

mod behaviour;

use libtest_mimic::{Arguments, Trial};
use skinnygemm::Device;
use skinnygemm_profiler::conformance::{self, Case, Coverage, catalog};

/// The configurations of a kernel are dealt out to this many tests, which compile side by side.
const CONFIGURATION_SHARES: usize = 7;

/// A device, and how much it is asked to do.
#[derive(Clone, Copy)]
struct Subject {
    device: Device,
    present: bool,
    /// The multiply-adds of one case.
    products: usize,
    /// It runs one in this many of the peers' shapes, and of the configurations.
    thinning: usize,
    random_cases: u64,
}

fn subjects(full: bool) -> Vec<Subject> {
    let real = |device, present| Subject { device, present, products: usize::MAX, thinning: 1, random_cases: 400 };
    let model = |name: &str, random_cases| {
        let device = Device::HostModel(name.parse().unwrap());
        Subject { device, present: true, products: 3_000_000, thinning: 7, random_cases }
    };
    let cpu =
        Subject { products: if full { usize::MAX } else { 30_000_000 }, random_cases: 2000, ..real(Device::Cpu, true) };
    let gpus = Device::gpus()
        .map_or(vec![real(Device::Cuda(0), false)], |gpus| gpus.into_iter().map(|gpu| real(gpu, true)).collect());
    [vec![cpu, model("sm_90a", 100), model("sm_89", 20)], gpus].concat()
}

fn trial(subject: Subject, name: &str, cases: Vec<Case>, coverage: Coverage) -> Trial {
    assert!(!cases.is_empty(), "{name} has no cases");
    let run = move || {
        let failures: Vec<_> =
            cases.iter().filter_map(|case| conformance::run(case, subject.device, coverage).err()).collect();
        match failures.len() {
            0 => Ok(()),
            count => {
                Err(format!("{count} of {} cases failed:\n{}", cases.len(), failures[..count.min(5)].join("\n")).into())
            }
        }
    };
    Trial::test(format!("{}::{name}", subject.device), run).with_ignored_flag(!subject.present)
}

fn trials(subject: Subject, full: bool) -> Vec<Trial> {
    let Subject { device, products, thinning, .. } = subject;
    let mut trials = Vec::new();
    let mut add = |name: &str, cases: Vec<Case>, per_trial: usize| {
        let cases: Vec<_> = cases.into_iter().map(|case| case.within(products)).collect();
        for (i, cases) in cases.chunks(per_trial).enumerate() {
            trials.push(trial(subject, &format!("{name}_{i:02}"), cases.into(), Coverage::Kernels));
        }
    };
    let faults = catalog::BATCHES.map(catalog::known_faults);
    add("known_faults", faults.concat(), faults[0].len());
    add("empty", catalog::empty(), 50);
    add("magnitudes", catalog::magnitudes(), 50);
    add("formats", catalog::formats(), 15);
    add("peer_shapes", catalog::peer_shapes().into_iter().step_by(thinning).collect(), 10);
    add(
        "random",
        (0..subject.random_cases).map(catalog::random).collect(),
        if device == Device::Cpu { 200 } else { 20 },
    );

    // The host model multiplies these at the speed of BLAS only, so it runs no other kernel on them.
    let coverage = if thinning == 1 { Coverage::Kernels } else { Coverage::Only("blas") };
    trials.push(trial(subject, "pieces", catalog::pieces(), coverage));
    for (i, case) in catalog::ragged().into_iter().enumerate() {
        for seed in 0..CONFIGURATION_SHARES.div_ceil(thinning) {
            let (cases, share) = (vec![Case { seed: seed as u64, ..case.clone() }], CONFIGURATION_SHARES);
            trials.push(trial(subject, &format!("configurations_{i}_{seed}"), cases, Coverage::Configurations(share)));
        }
    }
    for (name, test, large) in behaviour::TESTS {
        let affordable = !large || (full && device == Device::Cpu) || matches!(device, Device::Cuda(_));
        let run = move || test(device).map_err(|error| error.to_string().into());
        if affordable || device == Device::Cpu {
            trials
                .push(Trial::test(format!("{device}::{name}"), run).with_ignored_flag(!subject.present || !affordable));
        }
    }
    trials
}

fn main() {
    let full = std::env::var_os("SKINNYGEMM_TEST_FULL").is_some();
    libtest_mimic::run(
        &Arguments::from_args(),
        subjects(full).into_iter().flat_map(|subject| trials(subject, full)).collect(),
    )
    .exit();
}
