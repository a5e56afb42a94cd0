//! Verifies an operation, then times it beside the floor.

mod batch;
mod elements;
mod linear;
mod routing;

pub use batch::Batch;
pub use elements::Elements;
pub use linear::{LAYER_SHAPES, Layer, random_weight};
use serde::Serialize;
use skinnygemm::Plan;

use crate::timing::Times;

/// What a row is about.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[allow(missing_docs, reason = "docs/command-line.md describes the fields")]
pub struct Subject {
    pub op: String,
    pub m: usize,
    pub n: Option<usize>,
    pub k: usize,
    pub format: Option<String>,
    pub dtype: String,
    pub out_dtype: String,
    pub options: String,
}

impl Subject {
    /// All but M.
    pub fn title(&self) -> String {
        let Self { op, k, dtype, out_dtype, .. } = self;
        let options = if self.options == "none" { String::new() } else { format!(", {}", self.options) };
        match (self.n, &self.format) {
            (Some(n), Some(format)) => format!("{n} × {k}: {dtype} × {format} → {out_dtype}{options}"),
            _ => format!("{op} of {k} columns: {dtype} → {out_dtype}{options}"),
        }
    }
}

/// One kernel on one problem. A result that is wrong is not timed.
#[derive(Clone, Debug, Default, Serialize)]
#[allow(missing_docs, reason = "docs/command-line.md describes the fields")]
pub struct Row {
    pub layer: Option<String>,
    pub count: usize,
    #[serde(flatten)]
    pub subject: Subject,
    pub kernel: &'static str,
    pub config: String,
    pub source: &'static str,
    pub verified: bool,
    pub error: Option<f64>,
    pub failure: Option<String>,
    pub us: Option<f64>,
    pub separated_us: Option<f64>,
    pub gb_per_s: Option<f64>,
    pub gflop_per_s: Option<f64>,
    pub floor_us: Option<f64>,
    pub floor_share: Option<f64>,
    pub earlier_us: Option<f64>,
    pub regression: bool,
}

impl Row {
    /// `verdict` is the relative error if there is one, or what is wrong.
    fn new(subject: Subject, plan: &Plan, verdict: Result<Option<f64>, String>) -> Self {
        let config: Vec<_> = plan.config.iter().map(|(name, value)| format!("{name}={value}")).collect();
        Self {
            count: 1,
            subject,
            kernel: plan.kernel,
            config: config.join(" "),
            source: plan.source,
            verified: verdict.is_ok(),
            error: verdict.clone().ok().flatten(),
            failure: verdict.err(),
            ..Self::default()
        }
    }

    fn timed(self, (times, floor): (Times, f64), bytes: usize, operations: f64) -> Self {
        let us = times.chained;
        Self {
            us: Some(us),
            separated_us: times.separated,
            gb_per_s: Some(bytes as f64 / us / 1e3),
            gflop_per_s: Some(operations / us / 1e3),
            floor_us: Some(floor),
            floor_share: Some(floor / us),
            ..self
        }
    }

    /// The kernel and its configuration, if the caller chose them.
    pub fn chosen(&self) -> Option<String> {
        (self.source == "caller").then(|| format!("{} {}", self.kernel, self.config).trim_end().into())
    }

    /// How much longer it takes than it did, as a fraction.
    pub fn change(&self) -> Option<f64> {
        Some(self.us? / self.earlier_us? - 1.0)
    }
}

/// The time of all of a model's linear layers.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "docs/command-line.md describes the fields")]
pub struct Total {
    pub weights: String,
    pub m: usize,
    pub layers: usize,
    pub us: f64,
    pub us_per_token: f64,
}

impl Total {
    /// From the rows of each distinct layer, of which the fastest counts. `None` if a layer has no time.
    pub fn of(weights: String, m: usize, layers: &[&[Row]]) -> Option<Self> {
        let best =
            |rows: &&[Row]| rows.iter().filter_map(|row| Some(row.us? * row.count as f64)).min_by(f64::total_cmp);
        let us = layers.iter().map(best).sum::<Option<f64>>()?;
        Some(Self {
            weights,
            m,
            layers: layers.iter().map(|rows| rows[0].count).sum(),
            us,
            us_per_token: us / m as f64,
        })
    }
}
