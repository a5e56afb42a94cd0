//! Reads a CSV file, however a spreadsheet or an editor saved it.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::cell::Line;
use super::header::{Header, records};
use crate::error::{Error, Result, ensure, error};
use crate::limits::MOST_SHEET_BYTES;

/// UTF-8, or what a byte-order mark says.
pub fn decode_text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Puts the file in front of an error.
pub(super) fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |cause| cause.during(&format!("{path:?}"))
}

fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MOST_SHEET_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| error!(InvalidArgument, "{cause}"))?;
    ensure!(bytes.len() <= MOST_SHEET_BYTES, InvalidArgument, "it is over the limit of {} MiB", MOST_SHEET_BYTES >> 20);
    let is_workbook = bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0");
    ensure!(!is_workbook, InvalidArgument, "it is a workbook; save it as CSV");
    Ok(decode_text(&bytes).into_owned())
}

/// Gives `parse` each row below the header, which must have the `required` columns.
pub fn read_sheet<T>(path: &Path, required: &[&str], mut parse: impl FnMut(&Line<'_>) -> Result<T>) -> Result<Vec<T>> {
    let mut read = || {
        let text = read_text(path)?;
        let (header, mut rows) = (Header::find(&text, required)?, Vec::new());
        for (number, record) in records(&text, header.delimiter).filter(|(line, _)| *line > header.line) {
            let mut row = || {
                let line = Line { header: &header, record: &record, number };
                header.has_values(&record, required)?.then(|| parse(&line)).transpose()
            };
            rows.extend(row().map_err(|cause| cause.during(&format!("line {number}")))?);
        }
        Ok(rows)
    };
    read().map_err(in_file(path))
}
