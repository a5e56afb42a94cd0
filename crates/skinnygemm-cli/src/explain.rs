//! `skinnygemm explain`.

use clap::Args;
use serde_json::{Map, Value, json};
use skinnygemm::Target;
use skinnygemm::internal::Sketch;

use crate::outcome::{Outcome, print};
use crate::problems::Problems;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    problems: Problems,
    /// Plan for a processor that need not be present, such as sm_90a
    #[arg(long, conflicts_with = "device")]
    target: Option<Target>,
    /// Forbid operand copies and the generic kernel
    #[arg(long)]
    strict: bool,
}

pub fn run(options: &Options, json: bool) -> Outcome {
    let (target, device) = match options.target {
        Some(target) => (target, None),
        None => options.problems.settings().and_then(|it| Ok((it.device.target()?, Some(it.device))))?,
    };
    let (workload, mut rows, mut texts) = (options.problems.workload()?, Vec::new(), Vec::new());
    for (shape, sketch) in options.problems.sketches(&workload) {
        let Sketch { sizes: [m, n, k], dtype, out_dtype, format, .. } = sketch;
        let plan = Sketch { strict: options.strict, ..sketch }.explain(target, device)?;
        let title = format!("M = {m}, N = {n}, K = {k}: {dtype} × {format} → {out_dtype}  {}", shape.label());
        texts.push(format!("{}\n{plan}", title.trim_end()));
        rows.push(json!({
            "layer": shape.name(), "m": m, "n": n, "k": k,
            "format": format.to_string(), "dtype": dtype.name(), "out_dtype": out_dtype.name(),
            "kernel": plan.kernel,
            "config": plan.config.iter().map(|&(name, value)| (name.into(), value.into())).collect::<Map<_, Value>>(),
            "source": plan.source,
            "precision": plan.precision.to_string(),
            "emulated": plan.emulated,
            "copies": plan.copies,
            "rejected": plan.rejected.into_iter().map(|it| (it.kernel.into(), it.reason.into())).collect::<Map<_, Value>>(),
        }));
    }
    if json { print(json!({ "target": target.to_string(), "rows": rows })) } else { print(texts.join("\n\n")) }
}
