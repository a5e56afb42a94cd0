//! The CSV file of a sweep, which has a row for each candidate that was timed.

use std::collections::HashMap;
use std::fs::OpenOptions;
use std::io::Write;
use std::path::Path;

use skinnygemm::internal::planning::Signature;
use skinnygemm::internal::tables::{Line, read_sheet};
use skinnygemm::{Error, ErrorKind, Result};

use super::problems::signature;

const COLUMNS: [&str; 8] = ["m", "n", "k", "dtype", "format", "options", "kernel", "us"];

/// For each problem, the microseconds of each candidate. A row without a time asks the next sweep for one.
pub(super) type Times = HashMap<Signature, HashMap<String, Option<f64>>>;

pub(super) fn read(path: &Path) -> Result<Times> {
    let parse = |line: &Line<'_>| {
        let (size, text) = (|name| line.required(name, Line::size), |name| line.required(name, Line::text));
        let sizes = [size("m")?, size("n")?, size("k")?];
        let call = signature(sizes, text("dtype")?.parse()?, text("format")?, text("options")?)?;
        Ok((call, text("kernel")?.replace(' ', ","), line.real("us")?))
    };
    let mut times = Times::new();
    for (call, kernel, us) in read_sheet(path, &COLUMNS, parse)? {
        times.entry(call).or_default().insert(kernel, us);
    }
    Ok(times)
}

/// Adds the rows of one problem. A file that is new or empty gets its header first.
pub(super) fn append(path: &Path, rows: &[(&Signature, &str, f64)]) -> Result<()> {
    let write = || {
        let mut file = OpenOptions::new().create(true).append(true).open(path)?;
        let mut text = if file.metadata()?.len() == 0 { COLUMNS.join(",") + "\n" } else { String::new() };
        for (call @ Signature { sizes: [m, n, k], dtype, traits, .. }, kernel, us) in rows {
            text +=
                &format!("{m},{n},{k},{dtype},{},{traits},{},{us:.2}\n", call.format_name(), kernel.replace(',', " "));
        }
        file.write_all(text.as_bytes())
    };
    write().map_err(|cause| Error::new(ErrorKind::InvalidArgument, format!("cannot write {path:?}: {cause}")))
}
