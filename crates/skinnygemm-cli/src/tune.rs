//! `skinnygemm tune`.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use skinnygemm::internal::planning::{self, Planner, Signature};
use skinnygemm::internal::tables::{Entry, Table, Timing};
use skinnygemm::{Device, DeviceInfo};
use skinnygemm_profiler::bench::{Batch, Layer};
use skinnygemm_profiler::choice::Choice;
use skinnygemm_profiler::memory::{Need, Room};
use skinnygemm_profiler::tune::{self, Tuned, bucket};

use crate::outcome::{Failure, Outcome, counted, note, print};
use crate::problems::{Kernels, Problems};
use crate::progress::Progress;

/// Before they are gathered into buckets of M.
const MOST_CALLS: usize = 1_000_000;
const DEFAULT_CONFIGS: usize = 24;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    problems: Problems,
    #[command(flatten)]
    kernels: Kernels,
    /// The tuning table. Rows are added to it one by one, and problems that it has are skipped
    #[arg(long, short = 'o', visible_alias = "output", value_name = "FILE", default_value = "skinnygemm-tuned.csv")]
    table: PathBuf,
    /// Tune the problems that the table has, too. The new rows win over the old ones
    #[arg(long)]
    again: bool,
}

struct Tuner<'a> {
    options: &'a Options,
    choice: Choice,
    device: Device,
    info: DeviceInfo,
    /// As it was at the start.
    table: Table,
    /// What has been tuned since.
    done: Vec<Signature>,
}

impl Tuner<'_> {
    fn has(&self, key: &Signature) -> bool {
        self.done.contains(key) || (!self.options.again && self.table.find(key, &self.info.target).is_some())
    }

    /// `None` if the table has the problem. The weight is built only when it is needed.
    fn tune(
        &mut self,
        call: &Signature,
        layer: &mut Option<Layer>,
        build: impl FnOnce() -> Outcome<Layer>,
    ) -> Outcome<Option<Tuned>> {
        if self.has(&call.canonical()?) && !call.format.is_act_order() {
            return Ok(None);
        }
        let layer = match layer {
            Some(layer) => layer,
            None => layer.insert(build()?),
        };
        let mut batch = Batch::new(call, self.device)?;
        // An act-order weight may have gained columns.
        let key = planning::signature(&batch.plan(layer.rotation.first(), None)?).expect("the call is linear");
        if self.has(&key) {
            return Ok(None);
        }
        let tuned = tune::tune(layer, &mut batch, &self.choice)?;
        if let Some(rule_us) = tuned.rule_us {
            let timing = Timing {
                us: tuned.winner.as_ref().map_or(rule_us, |it| it.1),
                rule_us,
                device: self.info.name.clone(),
            };
            let entry = Entry::new(&self.info.target, &key, bucket(call.sizes[0]), tuned.winner.clone().map(|it| it.0));
            entry.append_to(&self.options.table, &timing).map_err(|cause| Failure::Run(cause.to_string()))?;
        }
        self.done.push(key);
        Ok(Some(tuned))
    }
}

fn line(call: &Signature, tuned: Option<&Tuned>) -> String {
    let Some(Tuned { rule_us, winner, tried, refused, .. }) = tuned else {
        return format!("{call}: in the table already");
    };
    let verdict = match (rule_us, winner) {
        (Some(rule), Some((kernel, us))) => format!("{kernel} takes {us:.1} µs, and the rule's choice {rule:.1}"),
        (Some(rule), None) => format!("the rule's choice stays, at {rule:.1} µs"),
        (None, _) => "the rule's choice is wrong, so there is no row".into(),
    };
    let refusals: String = refused.iter().map(|(kernel, why)| format!("\n    refused {kernel}: {why}")).collect();
    format!("{call}: {verdict} ({tried} tried){refusals}")
}

fn fields(call: &Signature, tuned: Option<&Tuned>) -> Value {
    let Signature { sizes: [m, n, k], dtype, out_dtype, traits, .. } = call;
    let Tuned { rule, rule_us, winner, tried, refused } = tuned.cloned().unwrap_or_default();
    json!({
        "m": m, "n": n, "k": k, "m_from": bucket(*m).start(), "m_to": bucket(*m).end(),
        "format": call.format_name(), "dtype": dtype.name(), "out_dtype": out_dtype.name(), "options": traits.to_string(),
        "skipped": tuned.is_none(), "tried": tried, "rule": tuned.map(|_| rule), "rule_us": rule_us,
        "winner": winner.as_ref().map(|it| &it.0), "us": winner.as_ref().map(|it| it.1).or(rule_us),
        "refused": refused.iter().map(|(kernel, why)| json!({ "kernel": kernel, "detail": why })).collect::<Value>(),
    })
}

pub fn run(options: &Options, json: bool) -> Outcome {
    // The rule is what a candidate has to beat.
    skinnygemm::load_tuning::<&str>([])?;
    let (device, choice) = (options.problems.device()?, options.kernels.choice(DEFAULT_CONFIGS));
    let (mut groups, info, room) = (options.problems.groups("1:64", MOST_CALLS)?, device.info()?, Room::of(device)?);
    let invariant = groups.extract_if(.., |group| group.calls[0].traits.invariant).count();
    match invariant {
        0 => {}
        _ if groups.is_empty() => {
            return Err(Failure::input("every problem is batch-invariant, and so never follows a table"));
        }
        _ => note(format_args!(
            "warning: left out {}: such a layer never follows a table",
            counted(invariant, "batch-invariant layer")
        )),
    }
    for group in &mut groups {
        group.calls = tune::representatives(&group.calls);
        for call in &group.calls {
            choice.check(&[Planner::new(info.target).explain(call)?])?;
            room.check(call, Need::linear(call).timed(device)).map_err(Failure::input)?;
        }
    }

    let (table, progress) =
        (Table::open(&options.table)?, Progress::new(groups.iter().map(|it| it.calls.len()).sum(), json));
    progress.print(format_args!("{device}: {} ({})\n", info.name, info.target))?;
    let (mut tuner, mut results) = (Tuner { options, choice, device, info, table, done: Vec::new() }, Vec::new());
    for group in &groups {
        let mut layer = None;
        for call in &group.calls {
            progress.begin(call);
            let tuned = tuner.tune(call, &mut layer, || group.layer(device))?;
            progress.print(line(call, tuned.as_ref())).or_else(Failure::unless_unread)?;
            progress.step();
            results.push((call, tuned));
        }
    }
    drop(progress);

    let tuned: Vec<_> = results.iter().filter_map(|result| result.1.as_ref()).collect();
    let losses: Vec<_> = tuned
        .iter()
        .filter_map(|it| Some((it.rule_us? / it.winner.as_ref().map_or(it.rule_us?, |it| it.1)).ln()))
        .collect();
    let ratio = (!losses.is_empty()).then(|| (losses.iter().sum::<f64>() / losses.len() as f64).exp());
    let (winners, table) = (tuned.iter().filter(|it| it.winner.is_some()).count(), &options.table);
    if json {
        let (rows, info) =
            (results.iter().map(|(call, tuned)| fields(call, tuned.as_ref())).collect::<Value>(), &tuner.info);
        print(json!({
            "device": device.to_string(), "name": info.name, "target": info.target.to_string(),
            "table": table.to_string_lossy(), "rule_over_tuned": ratio, "rows": rows,
        }))?;
    } else {
        let mean = ratio
            .map_or(String::new(), |ratio| format!(" The rule takes {ratio:.3}× the tuned time (geometric mean)."));
        print(format_args!(
            "\n{} tuned, of which {winners} beat the rule; {} skipped.{mean}",
            tuned.len(),
            results.len() - tuned.len()
        ))?;
        print(format_args!("To use the table, set SKINNYGEMM_TUNED={table:?}"))?;
    }
    match tuned.iter().map(|it| it.refused.len()).sum() {
        0 => Ok(()),
        wrong => Err(Failure::Run(format!("refused {} that gave a wrong result", counted(wrong, "candidate")))),
    }
}
