//! The rows of `bench` for a terminal.

use skinnygemm_profiler::bench::{Row, Subject, Total};

use crate::outcome::counted;

fn line(cells: [&str; 10]) -> String {
    let [m, n, k, format, kernel, us, rate, share, error, rest] = cells;
    format!("{m:>5} {n:>7} {k:>6}  {format:<30} {kernel:<14} {us:>9} {rate:>7} {share:>6} {error:>8}  {rest}")
        .trim_end()
        .into()
}

pub fn header() -> String {
    line(["M", "N", "K", "format", "kernel", "µs", "GB/s", "floor", "error", ""])
}

/// `types` says whether the rows differ in their types.
pub fn row(row: &Row, label: &str, types: bool) -> String {
    let Subject { op, m, n, k, format, dtype, out_dtype, options } = &row.subject;
    let cell = |value: Option<f64>, show: fn(f64) -> String| value.map_or("-".into(), show);
    let [m, n, k] = [Some(m), n.as_ref(), Some(k)].map(|size| size.map_or("-".into(), ToString::to_string));
    let [us, rate] = [row.us, row.gb_per_s].map(|value| cell(value, |value| format!("{value:.1}")));
    let share = cell(row.floor_share, |share| format!("{:.0}%", share * 100.0));
    let error = if row.verified { cell(row.error, |error| format!("{error:.1e}")) } else { "WRONG".into() };
    let rest = [
        row.change()
            .map(|change| format!("{:+.0}%{}", change * 100.0, if row.regression { " REGRESSION" } else { "" })),
        types.then(|| format!("{dtype} → {out_dtype}")),
        (options != "none").then(|| options.clone()),
        row.chosen().map(|_| row.config.clone()),
        Some(label.into()),
    ];
    let rest: Vec<_> = rest.into_iter().flatten().filter(|part| !part.is_empty()).collect();
    let line =
        line([&m, &n, &k, format.as_ref().unwrap_or(op), row.kernel, &us, &rate, &share, &error, &rest.join("  ")]);
    row.failure.as_ref().map_or(line.clone(), |failure| format!("{line}\n      {failure}"))
}

pub fn total(Total { weights, m, layers, us, us_per_token }: &Total) -> String {
    let layers = counted(*layers, "linear layer");
    format!("{layers}, {weights}, M = {m}: {us:.1} µs a step, {us_per_token:.1} µs a token")
}
