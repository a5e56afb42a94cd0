//! `skinnygemm bench`.

mod text;

use std::path::PathBuf;

use clap::Args;
use skinnygemm::internal::planning::Planner;
use skinnygemm::{DType, Device};
use skinnygemm_profiler::bench::{Elements, Row, Total};
use skinnygemm_profiler::choice::Choice;
use skinnygemm_profiler::conformance::reductions::Axis;
use skinnygemm_profiler::data::wide_type;
use skinnygemm_profiler::memory::{Need, Room};
use skinnygemm_profiler::report::{self, Earlier, Report};
use skinnygemm_profiler::verify::Op;

use crate::outcome::{Failure, Outcome, inert, note, print};
use crate::output::Output;
use crate::problems::{Kernels, Operations, Problems};
use crate::progress::Progress;
use crate::sizes::{flatten, listed};
use crate::workload::Group;

/// More rows than this are surely a mistake, and would take hours.
pub const MOST_ROWS: usize = 10_000;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    problems: Problems,
    #[command(flatten)]
    operations: Operations,
    #[command(flatten)]
    kernels: Kernels,
    /// Also write the rows as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Also write a report with charts, as one HTML file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Flag the rows that have become slower since this result of --json or --csv
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    /// How many percent slower a row may be without being flagged
    #[arg(long, value_name = "PERCENT", default_value = "10", requires = "compare")]
    tolerance: u16,
    /// Exit with 1 if a row is flagged
    #[arg(long, requires = "compare")]
    fail_on_regression: bool,
}

fn elements(Options { problems, operations, .. }: &Options, ops: &[Op]) -> Outcome<Vec<Elements>> {
    if ops.contains(&Op::Quantize) {
        return Err(Failure::input("bench times linear, cast and reduce; only verify takes --op quantize"));
    }
    let sizes = |given, default| Some(flatten(given)).filter(|it| !it.is_empty()).unwrap_or_else(|| listed(default));
    let (ms, ks) = (sizes(&problems.m, "16,2048"), sizes(&problems.k, "4096"));
    let axes = if operations.axis.is_empty() { &[Axis::Last, Axis::First][..] } else { &operations.axis };
    let reductions =
        ops.iter().flat_map(|op| op.kinds()).flat_map(|kind| axes.iter().map(move |&axis| Some((kind, axis))));
    let mut found = Vec::new();
    for reduction in ops.contains(&Op::Cast).then_some(None).into_iter().chain(reductions) {
        for &dtype in if problems.dtype.is_empty() { &[DType::BF16][..] } else { &problems.dtype } {
            let natural = [if reduction.is_some() {
                wide_type(dtype)
            } else if dtype == DType::F32 {
                DType::BF16
            } else {
                DType::F32
            }];
            for &out_dtype in if problems.out_dtype.is_empty() { &natural[..] } else { &problems.out_dtype } {
                let count = found.len().saturating_add(ms.len().saturating_mul(ks.len()));
                if count > MOST_ROWS {
                    return Err(Failure::input(format!(
                        "that makes {count} rows or more, and the limit is {MOST_ROWS}"
                    )));
                }
                let shapes = ks.iter().flat_map(|&k| ms.iter().map(move |&m| [m, k]));
                found.extend(shapes.map(|shape| Elements { reduction, shape, types: [dtype, out_dtype] }));
            }
        }
    }
    Ok(found)
}

/// Whatever can be refused is refused before the first row runs.
fn check(groups: &[Group], elements: &[Elements], choice: Option<&Choice>, device: Device) -> Outcome {
    let (room, planner, mut rows) =
        (Room::of(device)?, Planner { device: Some(device), ..Planner::new(device.target()?) }, 0);
    for signature in groups.iter().flat_map(|group| &group.calls) {
        let plan = planner.explain(signature)?;
        rows += choice.map_or(Ok(1), |choice| choice.some_candidates(&plan).map(|it| it.len()))?;
        room.check(signature, Need::linear(signature).timed(device)).map_err(Failure::input)?;
    }
    for it in elements {
        let plan = it.small_plan(device)?;
        choice.map_or(Ok(()), |choice| choice.check(&[plan]))?;
        room.check(format_args!("a matrix of {:?}", it.shape), Need::elements(it.shape).timed(device))
            .map_err(Failure::input)?;
    }
    if rows > MOST_ROWS {
        Err(Failure::input(format!("that makes {rows} rows, and the limit is {MOST_ROWS}")))
    } else {
        Ok(())
    }
}

/// `results` has the rows of each call of each group.
fn totals(groups: &[Group], results: &[Vec<Vec<Row>>]) -> Vec<Total> {
    let (mut found, mut seen) = (Vec::new(), std::collections::HashSet::new());
    for group in groups.iter().filter(|group| group.name().is_some() && seen.insert(&group.variant)) {
        for (i, call) in group.calls.iter().enumerate() {
            let alike = groups.iter().zip(results).filter(|(other, _)| other.variant == group.variant);
            found.extend(Total::of(
                group.variant.clone(),
                call.sizes[0],
                &alike.map(|(_, rows)| &rows[i][..]).collect::<Vec<_>>(),
            ));
        }
    }
    found
}

fn conclude(options: &Options, report: &Report, json: bool) -> Outcome {
    let count = |is: fn(&Row) -> bool| report.rows.iter().filter(|row| is(row)).count();
    let (all, wrong, slower) = (report.rows.len(), count(|row| !row.verified), count(|row| row.regression));
    let mut lines: Vec<_> = report.totals.iter().map(text::total).collect();
    if options.compare.is_some() {
        let compared = count(|row| row.earlier_us.is_some());
        lines.push(format!(
            "{compared} of {all} rows have an earlier time, and {slower} take over {}% longer now.",
            options.tolerance
        ));
    }
    lines.extend((wrong == 0).then(|| "Every row was verified against the f64 reference.".into()));
    if json {
        print(serde_json::json!(report))?
    } else {
        print(format_args!("\n{}", lines.join("\n")))?
    }
    match (wrong, slower) {
        (1.., _) => Err(Failure::Run(format!("{wrong} of {all} rows gave a wrong result"))),
        (_, 1..) if options.fail_on_regression => {
            Err(Failure::Run(format!("{slower} of {all} rows have become slower")))
        }
        _ if options.fail_on_regression && count(|row| row.earlier_us.is_some()) == 0 => {
            Err(Failure::input("no row has an earlier time"))
        }
        _ => Ok(()),
    }
}

pub fn run(options: &Options, json: bool) -> Outcome {
    let Options { problems, operations, kernels, .. } = options;
    let (ops, device, choice) = (operations.list(problems, &[Op::Linear])?, problems.device()?, kernels.asked());
    let groups = if ops.contains(&Op::Linear) { problems.groups("1,8,16", MOST_ROWS)? } else { Vec::new() };
    let (elements, info) = (elements(options, &ops)?, device.info()?);
    check(&groups, &elements, choice.as_ref(), device)?;
    let inputs = || Ok([problems.inputs()?, Vec::from_iter(options.compare.clone())].concat());
    let (csv, html) = (Output::new(&options.csv, inputs)?, Output::new(&options.html, inputs)?);
    if csv.as_ref().zip(html.as_ref()).is_some_and(|(csv, html)| csv.replaces(html)) {
        return Err(Failure::input("--csv and --html name the same file"));
    }
    let earlier = options.compare.as_deref().map(Earlier::read).transpose()?;
    if let Some(name) = earlier.as_ref().and_then(|it| it.name.as_ref()).filter(|&name| *name != info.name) {
        note(format_args!("warning: the earlier times are from another device, {}", inert(name)));
    }

    let mut types: Vec<_> = groups
        .iter()
        .map(|it| [it.calls[0].dtype, it.calls[0].out_dtype])
        .chain(elements.iter().map(|it| it.types))
        .collect();
    types.dedup();
    let said = if let [[x, y]] = types[..] { format!("x is {x}, y is {y}; ") } else { String::new() };
    let progress = Progress::new(groups.iter().map(|group| group.calls.len()).sum::<usize>() + elements.len(), json);
    progress.print(format_args!(
        "{device}: {} ({}); {said}weights are cold\n\n{}",
        info.name,
        info.target,
        text::header()
    ))?;
    let finish = |mut rows: Vec<Row>, group: Option<&Group>| {
        for row in &mut rows {
            (row.layer, row.count) = group.map_or((None, 1), |group| (group.name().map(String::from), group.count()));
            earlier.iter().for_each(|earlier| earlier.mark(row, f64::from(options.tolerance) / 100.0));
            progress.print(text::row(row, &group.map_or(String::new(), Group::label), types.len() > 1))?;
        }
        progress.step();
        Outcome::Ok(rows)
    };

    let mut results = Vec::new();
    for group in &groups {
        let [_, n, k] = group.calls[0].sizes;
        progress.begin(format_args!("{n} × {k} {}", group.calls[0].format_name()));
        let mut layer = group.layer(device)?;
        results.push(
            group
                .calls
                .iter()
                .map(|call| finish(layer.measure(call, choice.as_ref())?, Some(group)))
                .collect::<Outcome<Vec<_>>>()?,
        );
    }
    let (totals, mut rows) = (totals(&groups, &results), results.concat().concat());
    for it in &elements {
        progress.begin(it.subject().title());
        rows.extend(finish(it.measure(device, choice.as_ref())?, None)?);
    }
    drop(progress);

    let report = Report { device: device.to_string(), name: info.name, target: info.target.to_string(), rows, totals };
    let written = [
        csv.map(|file| file.write(&report::csv(&report))),
        html.map(|file| file.write(report::html(&report).as_bytes())),
    ];
    conclude(options, &report, json).and(written.into_iter().flatten().collect())
}
