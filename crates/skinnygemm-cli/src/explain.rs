//! `skinnygemm explain`.

use clap::Args;
use serde_json::{Map, Value, json};
use skinnygemm::Target;
use skinnygemm::internal::planning::{Planner, Signature};

use crate::bench::MOST_ROWS;
use crate::outcome::{Outcome, print};
use crate::problems::Problems;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    problems: Problems,
    /// Plan for a processor that need not be present, such as sm_90a
    #[arg(long, conflicts_with = "device")]
    target: Option<Target>,
    /// Use this kernel, as NAME or NAME:PARAMETER=VALUE,...
    #[arg(long)]
    kernel: Option<String>,
    /// Forbid operand copies and the generic kernel
    #[arg(long)]
    strict: bool,
}

pub fn run(options: &Options, json: bool) -> Outcome {
    let (target, device) = match options.target {
        Some(target) => (target, None),
        None => options.problems.device().and_then(|device| Ok((device.target()?, Some(device))))?,
    };
    let planner = Planner { target, device, kernel: options.kernel.as_deref(), strict: options.strict };
    let (groups, mut rows, mut texts) = (options.problems.groups("1,8,16", MOST_ROWS)?, Vec::new(), Vec::new());
    for (group, call) in groups.iter().flat_map(|group| group.calls.iter().map(move |call| (group, call))) {
        let (Signature { sizes: [m, n, k], dtype, out_dtype, traits, .. }, format) = (*call, call.format_name());
        let (plan, more) =
            (planner.explain(call)?, if traits == Default::default() { String::new() } else { format!(", {traits}") });
        let title = format!("M = {m}, N = {n}, K = {k}: {dtype} × {format} → {out_dtype}{more}  {}", group.label());
        texts.push(format!("{}\n{plan}", title.trim_end()));
        rows.push(json!({
            "layer": group.name(), "m": m, "n": n, "k": k,
            "format": format, "dtype": dtype.name(), "out_dtype": out_dtype.name(),
            "options": traits.to_string(),
            "kernel": plan.kernel,
            "config": plan.config.iter().map(|&(name, value)| (name.into(), value.into())).collect::<Map<_, Value>>(),
            "source": plan.source,
            "precision": plan.precision.to_string(),
            "emulated": plan.emulated,
            "copies": plan.copies,
            "tuning": plan.tuning,
            "rejected": plan.rejected.into_iter().map(|it| (it.kernel.into(), it.reason.into())).collect::<Map<_, Value>>(),
        }));
    }
    if json { print(json!({ "target": target.to_string(), "rows": rows })) } else { print(texts.join("\n\n")) }
}
