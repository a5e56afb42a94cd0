//! The conformance suite, on the CPU, on the host model of several GPU targets, and on every GPU present.
//!
//! Without a GPU its tests are reported as ignored, and the host models and qemu run a [set](sample). Slow devices get
//! the large shapes with fewer rows, unless `SKINNYGEMM_TEST_FULL` is set, which also runs the tests of offsets past
//! 2³¹ on the CPU.

mod behaviour;
mod decoder;
mod exactness;
mod experts;
mod invariance;
mod packing;
#[path = "../sample/mod.rs"]
mod sample;

use libtest_mimic::{Arguments, Trial};
use sample::Set;
use skinnygemm::internal::code::resized;
use skinnygemm::{DType, Device, Target};
use skinnygemm_profiler::conformance::experts::ExpertCase;
use skinnygemm_profiler::conformance::{
    self, Arrangement, Case, Coverage, Exam, FUSED, Failure, SPECIALIZED, catalog, conversions, fusions, layers,
    matrix, prologues, reductions,
};

/// The configurations of a kernel are dealt out to this many tests, which compile side by side.
const CONFIGURATION_SHARES: usize = 7;

const AMD_MODELS: [&str; 6] = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"];
/// In the core set, one model with waves of 64 lanes and one with waves of 32 run every kind of test.
const WHOLE_AMD_MODELS: [&str; 2] = ["gfx942", "gfx1100"];
/// The others run half of these, which reach what sets them apart: their matrix instructions and banks, and their flavour
/// of FP8.
const AMD_DIFFERENCES: [&str; 6] =
    ["instructions", "residents", "magnitudes", "casts_from_f32", "casts_from_e4m3", "casts_from_e5m2"];
/// These come in long series that reach the same code in other combinations. Of each, the core set has one test in so
/// many on the model of sm_90a, and on the others. The commit decides which.
const SERIES: [(&str, [usize; 2]); 22] = [
    ("formats", [1, 5]),
    ("floats", [1, 4]),
    ("activations", [2, 4]),
    ("folded", [2, 4]),
    ("teams", [4, 4]),
    ("instructions", [1, 2]),
    ("narrow_codes", [3, 4]),
    ("narrow_faults", [3, 5]),
    ("prologues", [2, 4]),
    ("dynamic_quantize", [2, 4]),
    ("configurations", [7, 13]),
    ("pairs", [5, 11]),
    ("known_faults", [5, 10]),
    ("specialized", [6, 6]),
    ("peer_shapes", [9, 9]),
    ("narrow_shapes", [3, 6]),
    ("random", [4, 6]),
    ("casts", [3, 7]),
    ("packing", [2, 2]),
    ("expert_formats", [5, 18]),
    ("expert_random", [5, 5]),
    ("expert_configurations", [5, 5]),
];
/// The core set under qemu: each kernel with each format and type, and one test of each other operation.
const UNDER_QEMU: [&str; 10] = [
    "known_faults",
    "magnitudes",
    "formats",
    "pairs",
    "activations",
    "invariance_00",
    "casts_from_bf16",
    "dynamic_quantize_0",
    "reductions_0",
    "decoder",
];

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
    /// Whether it also runs what does not differ between the host models.
    is_main: bool,
}

fn subjects(full: bool) -> Vec<Subject> {
    let real = |device, present| Subject {
        device,
        present,
        products: usize::MAX,
        thinning: 1,
        random_cases: 400,
        is_main: true,
    };
    let model = |name: &str, random_cases| {
        let device = Device::HostModel(name.parse().unwrap());
        Subject { device, present: true, products: 3_000_000, thinning: 7, random_cases, is_main: name != "sm_89" }
    };
    let amd = AMD_MODELS.map(|name| model(name, 40));
    let cpu =
        Subject { products: if full { usize::MAX } else { 30_000_000 }, random_cases: 2000, ..real(Device::Cpu, true) };
    let gpus = Device::gpus()
        .map_or(vec![real(Device::Cuda(0), false)], |gpus| gpus.into_iter().map(|gpu| real(gpu, true)).collect());
    [vec![cpu, model("sm_90a", 100), model("sm_89", 20)], amd.into(), gpus].concat()
}

fn trial(subject: Subject, name: &str, cases: Vec<Case>, coverage: Coverage) -> Trial {
    assert!(!cases.is_empty(), "{name} has no cases");
    let run = move || {
        let failures: Vec<_> =
            cases.iter().filter_map(|case| conformance::run(case, subject.device, coverage.clone()).err()).collect();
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
    if device == Device::Cpu {
        add("formats_wide", catalog::wide_rows(), 24);
    }
    let sparseness = if subject.is_main { thinning } else { 5 * thinning };
    add("peer_shapes", catalog::peer_shapes().into_iter().step_by(sparseness).collect(), 10);
    add(
        "random",
        (0..subject.random_cases).map(catalog::random).collect(),
        if device == Device::Cpu { 200 } else { 20 },
    );
    add("narrow_faults", catalog::BATCHES.map(matrix::known_faults).concat(), 8);
    add("narrow_shapes", matrix::peer_shapes(), 1);
    // The second host model adds the multistage kernel with FP8 instructions.
    let differs = |case: &Case| subject.is_main || case.dtype == DType::E4M3FN;
    let is_amd_model = device.to_string().contains("gfx");
    add("pairs", matrix::pairs().into_iter().filter(differs).collect(), 8);
    if subject.is_main {
        add(
            "narrow_codes",
            matrix::narrow_codes().into_iter().take(if is_amd_model { 12 } else { usize::MAX }).collect(),
            3,
        );
    }
    if is_amd_model {
        add("instructions", matrix::instructions(), 8);
    }
    add(
        "random_options",
        (0..subject.random_cases / 4).map(matrix::random).collect(),
        if device == Device::Cpu { 100 } else { 10 },
    );
    if subject.is_main {
        add("activations", fusions::activations(), 6);
        let per_trial = if device == Device::Cpu { 100 } else { 10 };
        add("random_fusions", (0..subject.random_cases / 3).map(fusions::random).collect(), per_trial);
    }
    if subject.is_main {
        add("folded", fusions::folded(), 6);
        add("norms", prologues::norms(), 4);
        add(
            "random_norms",
            (0..subject.random_cases / 10).map(prologues::random).collect(),
            if device == Device::Cpu { 100 } else { 5 },
        );
        if device != Device::Cpu {
            trials.push(trial(
                subject,
                "usual",
                fusions::usual(),
                Coverage::Having("skinny", if thinning == 1 { 20 } else { 2 }),
            ));
            trials.extend(gang_trials(subject));
        }
        let fused = Coverage::Having(FUSED, if thinning == 1 { 12 } else { 2 });
        for (i, case) in prologues::fused().into_iter().enumerate() {
            let coverage = if device == Device::Cpu { Coverage::Kernels } else { fused.clone() };
            trials.push(trial(subject, &format!("prologues_{i:02}"), vec![case], coverage));
        }
    }
    if thinning == 1 {
        trials.push(trial(subject, "norm_in_pieces", vec![prologues::in_pieces()], Coverage::Few(1)));
    }
    // On AMD's targets a block takes one work tile.
    if subject.is_main && device != Device::Cpu && !is_amd_model {
        trials.push(trial(subject, "many_tiles", fusions::many_tiles(), Coverage::Only("tile")));
    }
    trials.extend(specialized_trials(subject));
    if is_amd_model || matches!(device, Device::Hip(_)) {
        trials.extend(conformance::amd::cases().map(|(name, cases, coverage)| trial(subject, name, cases, coverage)));
        for (i, case) in fusions::ragged_floats().into_iter().enumerate() {
            trials.push(trial(subject, &format!("floats_{i}"), vec![case], Coverage::Configurations(1)));
        }
    }
    let is_due = |i: usize, dtype| thinning == 1 || i < 2 || (is_amd_model && dtype == DType::F32);
    for (i, kind) in invariance::KINDS.into_iter().enumerate().filter(|(i, kind)| is_due(*i, kind.0)) {
        let run = move || Ok(invariance::rows_keep_their_bits(device, kind)?);
        trials.push(Trial::test(format!("{device}::invariance_{i:02}"), run).with_ignored_flag(!subject.present));
    }

    if device != Device::Cpu && subject.is_main {
        let mut add = |name: String, test: Box<dyn FnOnce() -> skinnygemm::Result<()> + Send>| {
            trials.push(
                Trial::test(format!("{device}::packing_{name}"), || Ok(test()?)).with_ignored_flag(!subject.present),
            );
        };
        for (i, kind) in packing::KINDS.into_iter().enumerate().take(if is_amd_model { 4 } else { usize::MAX }) {
            add(format!("{i:02}"), Box::new(move || packing::quantizing_agrees(device, kind, false)));
        }
        for (i, kind) in packing::SEARCHED_KINDS.into_iter().enumerate().take(if is_amd_model { 1 } else { usize::MAX })
        {
            add(format!("search_{i}"), Box::new(move || packing::quantizing_agrees(device, kind, true)));
        }
        add("codes".into(), Box::new(move || packing::codes_and_errors_agree(device)));
    }

    // The host model multiplies these at the speed of BLAS only, so it runs no other kernel on them.
    let coverage = if thinning == 1 { Coverage::Kernels } else { Coverage::Only("blas") };
    trials.extend((!is_amd_model).then(|| trial(subject, "pieces", catalog::pieces(), coverage)));
    if is_amd_model && device.target().is_ok_and(|target| target.is_native(DType::E4M3FNUZ)) {
        // What hipBLASLt gets of a `Weight`: its rows as they are, its FP8 codes, and those dequantized.
        let fp8 = Case::new([20, 48, 208], DType::E4M3FNUZ, "e4m3fnuz-tensor-sf32");
        let cases = [Case::new([20, 48, 200], DType::BF16, "bf16"), fp8, Case::new([20, 48, 200], DType::BF16, "fp8")];
        let biased = |case| Case { out_dtype: DType::BF16, ..case }.with_bias(DType::F32, &[48]);
        trials.push(trial(subject, "blas", cases.map(biased).into(), Coverage::Only("blas")));
    }
    let sparse = [matrix::ragged(), fusions::ragged()].concat().into_iter().map(|case| (case, 3));
    let ragged = catalog::ragged().into_iter().map(|case| (case, 1)).chain(sparse);
    for (i, (case, sparseness)) in ragged.enumerate() {
        for seed in 0..CONFIGURATION_SHARES.div_ceil(thinning) {
            let (cases, share) = (vec![Case { seed: seed as u64, ..case.clone() }], CONFIGURATION_SHARES * sparseness);
            trials.push(trial(subject, &format!("configurations_{i}_{seed}"), cases, Coverage::Configurations(share)));
        }
    }
    for (name, test) in exactness::TESTS.into_iter().filter(|_| device == Device::Cpu) {
        trials.push(Trial::test(format!("{device}::{name}"), move || Ok(test()?)));
    }
    for (name, test, large) in behaviour::TESTS.into_iter().chain(experts::TESTS).chain(decoder::TESTS) {
        let affordable =
            !large || (full && device == Device::Cpu) || matches!(device, Device::Cuda(_) | Device::Hip(_));
        let run = move || test(device).map_err(|error| error.to_string().into());
        if affordable || device == Device::Cpu {
            trials
                .push(Trial::test(format!("{device}::{name}"), run).with_ignored_flag(!subject.present || !affordable));
        }
    }
    trials
}

/// A model has a card with two multiprocessors for these, and a real card a wide layer.
fn gang_trials(subject: Subject) -> impl Iterator<Item = Trial> {
    let (device, n, count) = match subject.device {
        Device::HostModel(target) => (Device::HostModel(resized(target, 2).unwrap()), 160, 2),
        card => (card, 20_000, 12),
    };
    prologues::in_gangs(n).into_iter().enumerate().map(move |(i, case)| {
        let run = move || Ok(conformance::run(&case, device, Coverage::Having("resident=1", count)).map(drop)?);
        Trial::test(format!("{}::gangs_{i}", subject.device), run).with_ignored_flag(!subject.present)
    })
}

/// Each block has several work tiles: on a model because its card is small, and on a real one because the layer is
/// wide.
fn specialized_trials(subject: Subject) -> Vec<Trial> {
    let Some(target) = subject.device.target().ok().filter(|it| it.to_string() == "sm_90a") else { return Vec::new() };
    let (devices, sizes, count) = match subject.device {
        Device::HostModel(_) => ([Device::HostModel(resized(target, 2).unwrap()), subject.device], [544, 288], 3),
        card => ([card; 2], [40_000, 288], 8),
    };
    let of_size = |(device, n): (Device, usize)| {
        fusions::specialized(n).into_iter().enumerate().map(move |(i, case)| {
            let run = move || Ok(conformance::run(&case, device, Coverage::Having(SPECIALIZED, count)).map(drop)?);
            Trial::test(format!("{}::specialized_{n}_{i:02}", subject.device), run)
        })
    };
    let in_teams = fusions::in_teams().into_iter().zip(["teams=2", "teams=4", "teams=2", "teams=3"]).enumerate();
    let in_teams = in_teams.map(|(i, (case, teams))| {
        trial(subject, &format!("teams_{i}"), vec![case], Coverage::Having(teams, 2 * count))
    });
    devices.into_iter().zip(sizes).flat_map(of_size).chain(in_teams).collect()
}

fn expert_trials(Subject { device, present, random_cases, thinning, is_main, .. }: Subject) -> Vec<Trial> {
    let mut trials = Vec::new();
    let mut add = |name: &str, cases: Vec<ExpertCase>, per_trial: usize, coverage: Coverage| {
        for (i, cases) in cases.chunks(per_trial).map(<[_]>::to_vec).enumerate() {
            let coverage = coverage.clone();
            let run = move || {
                Ok(cases.iter().try_for_each(|it| conformance::experts::run(it, device, coverage.clone()).map(drop))?)
            };
            trials.push(Trial::test(format!("{device}::expert_{name}_{i:02}"), run).with_ignored_flag(!present));
        }
    };
    add("configurations", layers::ragged(), 1, Coverage::Few(if thinning == 1 { 40 } else { 4 }));
    if is_main {
        add("formats", layers::formats(), 2, Coverage::Kernels);
        add("empty", layers::empty(), 50, Coverage::Kernels);
        let per_trial = if device == Device::Cpu { 100 } else { 4 };
        add("random", (0..random_cases / 5).map(layers::random).collect(), per_trial, Coverage::Kernels);
    }
    trials
}

/// Casts, quantizers and reductions.
fn element_trials(Subject { device, present, random_cases, thinning, .. }: Subject) -> Vec<Trial> {
    type Check = fn(u64, &mut Exam) -> Result<(), Failure>;
    let (mut trials, candidates) = (Vec::new(), if thinning == 1 { 2 } else { 1 });
    let mut add = |name: String, run: Box<dyn FnOnce() -> Result<(), String> + Send>| {
        trials.push(Trial::test(format!("{device}::{name}"), || Ok(run()?)).with_ignored_flag(!present));
    };
    for from in DType::all() {
        let sparseness = if from.size() > 2 && from != DType::F32 { thinning.min(3) } else { 1 };
        let targets: Vec<_> = DType::all().skip(from as usize % sparseness).step_by(sparseness).collect();
        let candidates = if device == Device::Cpu { 2 } else { 1 };
        let cast = move |to: DType| {
            let exam = Exam::new(device, Coverage::Few(candidates));
            exam.pass(|exam| conversions::cast([from, to], None, Arrangement::default(), to as u64, exam)).map(drop)
        };
        add(format!("casts_from_{from}"), Box::new(move || targets.into_iter().try_for_each(cast)));
    }
    let suites: [(&str, Check, u64); 5] = [
        ("near_ties", conversions::near_ties, 2),
        ("conversions", conversions::random, random_cases / 2),
        ("dynamic_quantize", conversions::random_dynamic, random_cases / 5),
        ("reductions", reductions::random, (random_cases / 2).max(70)),
        ("long_reductions", reductions::long, if thinning == 1 { 21 } else { 5 }),
    ];
    for (name, check, count) in suites {
        // A second candidate has long chains of additions.
        let (trials, candidates) = (count.min(7), if name == "long_reductions" { 2 } else { candidates });
        for first in 0..trials {
            let one = move |seed| Exam::new(device, Coverage::Few(candidates)).pass(|exam| check(seed, exam)).map(drop);
            let run = move || (first..count).step_by(trials as usize).try_for_each(one);
            add(format!("{name}_{first}"), Box::new(run));
        }
    }
    trials
}

fn is_core(target: Target, name: &str, turn: usize) -> bool {
    let test = name.rsplit("::").next().unwrap_or(name);
    let is_among = |starts: &[&str]| starts.iter().any(|start| test.starts_with(start));
    match &*target.to_string() {
        _ if !target.is_gpu() => is_among(&UNDER_QEMU),
        model if model.starts_with("gfx") && !WHOLE_AMD_MODELS.contains(&model) => {
            is_among(&AMD_DIFFERENCES) && turn.is_multiple_of(2)
        }
        model => {
            let series = SERIES.iter().find(|series| test.starts_with(series.0));
            series.is_none_or(|(_, one_in)| turn.is_multiple_of(one_in[usize::from(model != "sm_90a")]))
        }
    }
}

fn main() {
    let (arguments, full) = (Arguments::from_args(), std::env::var_os("SKINNYGEMM_TEST_FULL").is_some());
    let (set, is_under_qemu) = (Set::chosen(&arguments), std::env::var_os("QEMU_CPU").is_some());
    let all = |subject: Subject| {
        let elements = subject.is_main.then(|| element_trials(subject)).into_iter().flatten();
        let all = trials(subject, full).into_iter().chain(expert_trials(subject)).chain(elements).collect();
        let target = match subject.device {
            Device::HostModel(target) => target,
            Device::Cpu if is_under_qemu => "cpu".parse().unwrap(),
            _ => return all,
        };
        set.select(all, target, |name, turn| is_core(target, name, turn))
    };
    let subjects = subjects(full).into_iter().filter(|subject| !is_under_qemu || subject.device == Device::Cpu);
    libtest_mimic::run(&arguments, subjects.flat_map(all).collect()).exit();
}
