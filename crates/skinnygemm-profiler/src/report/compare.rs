//! An earlier result of `bench`, and what has become slower since.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use skinnygemm::internal::tables::{self, Line};
use skinnygemm::{Error, ErrorKind, Result};

use crate::bench::{Row, Subject};

const MOST_BYTES: u64 = 64 << 20;

/// The fields that a comparison needs. Those that may be missing were not always written.
#[derive(Deserialize)]
struct Saved {
    op: Option<String>,
    m: usize,
    n: Option<usize>,
    k: usize,
    format: Option<String>,
    dtype: String,
    out_dtype: String,
    options: Option<String>,
    kernel: String,
    config: Option<String>,
    source: Option<String>,
    us: Option<f64>,
}

#[derive(Deserialize)]
struct SavedReport {
    name: Option<String>,
    rows: Vec<Saved>,
}

/// The times of an earlier run.
pub struct Earlier {
    /// The name of its device.
    pub name: Option<String>,
    times: HashMap<(Subject, Option<String>), f64>,
}

fn read_csv(path: &Path) -> Result<SavedReport> {
    let mut name = None;
    let rows = tables::read_sheet(path, &["m", "n", "k", "dtype", "out_dtype", "kernel", "us"], |line| {
        let text = |column| Ok::<_, Error>(line.text(column)?.map(str::to_lowercase));
        let required = |column| line.required(column, Line::text).map(str::to_lowercase);
        name = line.text("device")?.map(String::from);
        Ok(Saved {
            op: text("op")?,
            m: line.required("m", Line::size)?,
            n: line.size("n")?,
            k: line.required("k", Line::size)?,
            format: text("format")?,
            dtype: required("dtype")?,
            out_dtype: required("out_dtype")?,
            options: text("options")?,
            kernel: required("kernel")?,
            config: text("config")?,
            source: text("source")?,
            us: line.real("us")?,
        })
    })?;
    Ok(SavedReport { name, rows })
}

impl Earlier {
    /// Reads the JSON or the CSV of `bench`.
    pub fn read(path: &Path) -> Result<Self> {
        let bad = |cause: &dyn std::fmt::Display| Error::new(ErrorKind::InvalidArgument, format!("{path:?}: {cause}"));
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| bad(&cause))?;
        if bytes.len() as u64 > MOST_BYTES {
            return Err(bad(&format!("it is over the limit of {} MiB", MOST_BYTES >> 20)));
        }
        let text = tables::decode_text(&bytes);
        let SavedReport { name, rows } = match text.trim_start().starts_with('{') {
            true => serde_json::from_str(&text).map_err(|cause| bad(&format!("it is no result of bench: {cause}")))?,
            false => read_csv(path)?,
        };
        let timed = |Saved { op, m, n, k, format, dtype, out_dtype, options, kernel, config, source, us }| {
            let (op, options) = (op.unwrap_or("linear".into()), options.unwrap_or("none".into()));
            let chosen = format!("{kernel} {}", config.unwrap_or_default()).trim_end().to_owned();
            let subject = Subject { op, m, n, k, format, dtype, out_dtype, options };
            Some(((subject, (source.as_deref() == Some("caller")).then_some(chosen)), us.filter(|&us| us > 0.0)?))
        };
        Ok(Self { name, times: rows.into_iter().filter_map(timed).collect() })
    }

    /// Gives a row its earlier time, and flags it if it takes more than `tolerance`, a fraction, longer now.
    pub fn mark(&self, row: &mut Row, tolerance: f64) {
        row.earlier_us = self.times.get(&(row.subject.clone(), row.chosen())).copied();
        row.regression = row.change().is_some_and(|change| change > tolerance);
    }
}
