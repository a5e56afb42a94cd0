//! `skinnygemm verify`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use skinnygemm::Device;
use skinnygemm_profiler::conformance::{Coverage, Exam, Status, Verdict};
use skinnygemm_profiler::memory::Room;
use skinnygemm_profiler::report::{self, Checked};
use skinnygemm_profiler::verify::{Data, Layout, Op, Problem, Sweep};

use crate::outcome::{Failure, Outcome, print};
use crate::output::Output;
use crate::problems::{Kernels, Operations, Problems};
use crate::progress::Progress;
use crate::sizes::flatten;

const MOST_PROBLEMS: usize = 100_000;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    problems: Problems,
    #[command(flatten)]
    operations: Operations,
    #[command(flatten)]
    kernels: Kernels,
    /// How the operands lie: contiguous, padded, unaligned, transposed, sliced, reversed or broadcast
    #[arg(long, value_delimiter = ',')]
    strides: Vec<Layout>,
    /// Their values: normal, codes, integers, tiny, huge or nan
    #[arg(long, value_delimiter = ',')]
    data: Vec<Data>,
    /// Other random values. With --op quantize, the one call that this number stands for
    #[arg(long)]
    seed: Option<u64>,
    /// Also write the rows as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

/// A problem, its seed, and the model's layer that it has the shape of.
type Task = (Problem, u64, Option<String>);

fn tasks(Options { problems, operations, strides, data, seed, .. }: &Options) -> Outcome<Vec<Task>> {
    let sweep = Sweep {
        m: flatten(&problems.m),
        n: flatten(&problems.n),
        k: flatten(&problems.k),
        formats: problems.format.clone(),
        dtypes: problems.dtype.clone(),
        out_dtypes: problems.out_dtype.clone(),
        options: problems.options.clone(),
        layouts: strides.clone(),
        data: data.clone(),
        axes: operations.axis.clone(),
        seed: *seed,
        limit: MOST_PROBLEMS,
    };
    // The quantizers have no use for any list.
    let lengths =
        [&sweep.m.len(), &sweep.k.len(), &sweep.dtypes.len(), &sweep.out_dtypes.len(), &strides.len(), &data.len()];
    let is_narrowed = lengths.into_iter().any(|&len| len > 0);
    let all: Vec<_> = Op::ALL[..4].iter().copied().filter(|&op| op != Op::Quantize || !is_narrowed).collect();
    let (ops, mut tasks) = (operations.list(problems, &all)?, Vec::new());
    if (ops == [Op::Quantize] && is_narrowed) || (ops == [Op::Cast] && !data.is_empty()) {
        return Err(Failure::input("quantize takes only --seed, and cast takes no --data: it has every pattern"));
    }
    for op in ops {
        if op != Op::Linear || !problems.has_source() {
            tasks.extend(sweep.problems(op)?.into_iter().map(|(problem, seed)| (problem, seed, None)));
            continue;
        }
        for group in problems.groups("1,8,16", MOST_PROBLEMS / (strides.len().max(1) * data.len().max(1)))? {
            let task = |(problem, seed)| (problem, seed, group.name().map(String::from));
            tasks.extend(sweep.of_signatures(&group.calls)?.into_iter().map(task));
        }
    }
    Ok(tasks)
}

fn row((problem, seed, layer): &Task, verdict: Verdict, device: Device) -> Checked {
    let mut words = problem.words();
    words.extend((*seed > 0 || matches!(problem, Problem::Quantize)).then(|| ("seed", seed.to_string())));
    let op = words[0].1.clone();
    let problem = words[1..].iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ");
    words.extend(
        [("device", device.to_string())].into_iter().chain(verdict.kernel.clone().map(|kernel| ("kernel", kernel))),
    );
    // No word has a character that a shell would take for its own.
    let command: String = words.iter().map(|(name, value)| format!(" --{name} {value}")).collect();
    Checked { op, problem, layer: layer.clone(), verdict, command: format!("skinnygemm verify{command}") }
}

fn line(Checked { op, problem, verdict, command, .. }: &Checked) -> String {
    let (status, kernel) = (format!("{:?}", verdict.status).to_lowercase(), verdict.kernel.as_deref().unwrap_or("-"));
    let line = format!("{status:<11} {op} {problem}  {kernel}");
    match &verdict.detail {
        Some(detail) if verdict.is_wrong() => format!("{line}\n    {detail}\n    {command}"),
        Some(reason) => format!("{line}  ({reason})"),
        None => line,
    }
}

pub fn run(options: &Options, json: bool) -> Outcome {
    let (device, tasks, choice) = (options.problems.device()?, tasks(options)?, options.kernels.choice(usize::MAX));
    let (room, info, mut plans) = (Room::of(device)?, device.info()?, Vec::new());
    for tasks in tasks.chunk_by(|a, b| std::mem::discriminant(&a.0) == std::mem::discriminant(&b.0)) {
        plans.push(tasks[0].0.any_plan(device)?);
        tasks.iter().try_for_each(|(problem, ..)| room.check(problem, problem.need())).map_err(Failure::input)?;
    }
    choice.check(&plans)?;
    let junit = Output::new(&options.junit, || options.problems.inputs())?;
    let (progress, mut rows) = (Progress::new(tasks.len(), json), Vec::new());
    progress.print(format_args!("{device}: {} ({})\n", info.name, info.target))?;
    for task @ (problem, seed, _) in &tasks {
        progress.begin(problem);
        for verdict in problem.examine(Exam::new(device, Coverage::Chosen(choice.clone())), *seed) {
            rows.push(row(task, verdict, device));
            // A wrong row must decide the exit status even if nobody reads on.
            progress.print(line(&rows[rows.len() - 1])).or_else(Failure::unless_unread)?;
        }
        progress.step();
    }
    drop(progress);

    junit.map_or(Ok(()), |file| file.write(&report::junit(&info.name, &rows)))?;
    let count = |status| rows.iter().filter(|row| row.verdict.status == status).count();
    let [passed, incorrect, failed, unsupported] =
        [Status::Passed, Status::Incorrect, Status::Failed, Status::Unsupported].map(count);
    let first_wrong = rows.iter().find(|row| row.verdict.is_wrong());
    let summary = json!({ "passed": passed, "incorrect": incorrect, "failed": failed, "unsupported": unsupported });
    match json {
        true => print(json!({ "device": device.to_string(), "name": info.name, "target": info.target.to_string(), "summary": summary, "rows": rows })),
        false => print(format_args!("\n{passed} passed, {incorrect} incorrect, {failed} failed, {unsupported} unsupported")),
    }
    .or_else(Failure::unless_unread)?;
    match (first_wrong, rows.first()) {
        (Some(row), _) => Err(Failure::Run(format!(
            "{} of {} rows are wrong. The first:\n{}",
            incorrect + failed,
            rows.len(),
            line(row)
        ))),
        (_, Some(row)) if passed == 0 => Err(Failure::input(format!("nothing could be verified:\n{}", line(row)))),
        _ => Ok(()),
    }
}
