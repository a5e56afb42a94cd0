//! Finds the header of a CSV file, and tells the rows that hold values from the others.

use csv::{ReaderBuilder, StringRecord, Trim};

use crate::error::{Result, ensure, error, list, quote};
use crate::limits::MOST_TITLE_LINES;

const DELIMITERS: [u8; 4] = *b",;\t|";

/// The row that names the columns.
pub(super) struct Header {
    pub delimiter: u8,
    /// In lower case, with `_` between words.
    pub names: Vec<String>,
    pub line: u64,
}

fn names_in(record: &StringRecord) -> Vec<String> {
    let name = |cell: &str| cell.trim_start_matches(['\u{feff}', '#', ' ']).to_lowercase().replace([' ', '-'], "_");
    let mut names: Vec<_> = record.iter().map(name).collect();
    while names.pop_if(|name| name.is_empty()).is_some() {}
    names
}

/// The rows of a file, each with the number of its line.
pub(super) fn records(text: &str, delimiter: u8) -> impl Iterator<Item = (u64, StringRecord)> + '_ {
    let mut builder = ReaderBuilder::new();
    let reader = builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
    let (mut line, mut counted) = (1, 0);
    reader.from_reader(text.as_bytes()).into_records().map(move |record| {
        let record = record.expect("it is UTF-8 in memory, and rows may differ in length");
        // The reader's own count leaves out blank lines, and those that end in CR alone.
        let rest = &text[record.position().map_or(0, |it| it.byte() as usize)..];
        let start = text.len() - rest.trim_start_matches(['\r', '\n']).len();
        let passed = &text[std::mem::replace(&mut counted, start)..start];
        line += (passed.matches(['\r', '\n']).count() - passed.matches("\r\n").count()) as u64;
        (line, record)
    })
}

impl Header {
    /// The first row that has all of `required`.
    pub(super) fn find(text: &str, required: &[&str]) -> Result<Self> {
        let rows = DELIMITERS.into_iter().flat_map(|delimiter| {
            let header = move |(line, record)| Self { delimiter, names: names_in(&record), line };
            records(text, delimiter).take(MOST_TITLE_LINES).map(header)
        });
        let missing =
            |row: &Self| -> Vec<_> { required.iter().filter(|it| !row.names.iter().any(|name| name == *it)).collect() };
        let best = rows.min_by_key(|row| (missing(row).len(), row.line));
        let best = best.filter(|row| missing(row).len() < required.len()).ok_or_else(|| {
            error!(InvalidArgument, "none of the first {MOST_TITLE_LINES} lines names the columns {}", list(required))
        })?;
        let (line, missing) = (best.line, missing(&best));
        ensure!(missing.is_empty(), InvalidArgument, "line {line}: the header has no column {}", list(missing));
        Ok(best)
    }

    pub(super) fn column(&self, name: &str) -> Result<Option<usize>> {
        let mut places = (0..self.names.len()).filter(|&i| self.names[i] == name);
        let first = places.next();
        ensure!(places.next().is_none(), InvalidArgument, "the header on line {} has two columns {name}", self.line);
        Ok(first)
    }

    /// Whether a row holds values. Files that were joined repeat their header.
    pub(super) fn has_values(&self, record: &StringRecord, required: &[&str]) -> Result<bool> {
        let Some(first) = record.iter().find(|cell| !cell.is_empty()) else { return Ok(false) };
        let is_header = || required.iter().all(|name| names_in(record).iter().any(|it| it == name));
        if record.iter().any(|cell| cell.eq_ignore_ascii_case(required[0])) && is_header() {
            ensure!(
                names_in(record) == self.names,
                InvalidArgument,
                "it is a header with other columns than the first"
            );
            return Ok(false);
        }
        let is_marker = ["<<<<<<<", "=======", ">>>>>>>"].iter().any(|marker| first.starts_with(marker));
        ensure!(!is_marker, InvalidArgument, "it marks a merge conflict; delete the markers and keep both sides");
        // Spreadsheets write errors as #N/A or #DIV/0!, and what does not fit a column as ###.
        let is_error = first.len() > 2
            && !first.contains(|c: char| c == ' ' || c.is_lowercase())
            && !first.trim_start_matches('#').starts_with(|c: char| c.is_ascii_digit());
        if first.starts_with('#') && !is_error {
            return Ok(false);
        }
        let extra = record.iter().skip(self.names.len()).find(|cell| !cell.is_empty());
        extra.map_or(Ok(true), |cell| Err(error!(InvalidArgument, "the cell {} is under no column", quote(cell))))
    }
}
