//! Adds a row to a CSV file that other processes may add to as well. Nothing that is there is ever rewritten.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};

use super::header::Header;
use super::sheet::{decode_text, in_file};
use crate::error::{Error, Result, error};

/// The header is within this much of the start.
const HEAD_BYTES: u64 = 64 << 10;

fn failure(cause: io::Error) -> Error {
    error!(InvalidArgument, "cannot add a row: {cause}")
}

fn row_text<'a>(cells: impl IntoIterator<Item = &'a str>, delimiter: u8) -> String {
    let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
    writer.write_record(cells).expect("a vector grows");
    String::from_utf8(writer.into_inner().expect("a vector grows")).expect("the cells are text")
}

/// In the encoding of the file that starts with `head`.
fn encode(text: &str, head: &[u8]) -> Vec<u8> {
    match Encoding::for_bom(head) {
        Some((encoding, _)) if encoding == UTF_16LE => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        Some((encoding, _)) if encoding == UTF_16BE => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => text.into(),
    }
}

fn append_locked(file: &File, required: &[&str], cells: &[(&str, String)], has_row: bool) -> Result<()> {
    let (length, mut head) = (file.metadata().map_err(failure)?.len(), Vec::new());
    file.take(HEAD_BYTES.min(length)).read_to_end(&mut head).map_err(failure)?;
    let mut text = if length == 0 { row_text(cells.iter().map(|cell| cell.0), b',') } else { String::new() };
    let header = Header::find(&if length == 0 { text.as_str().into() } else { decode_text(&head) }, required)?;

    let line_end = encode("\n", &head);
    let mut last = line_end.clone();
    file.read_exact_at(&mut last[..line_end.len().min(length as usize)], length.saturating_sub(line_end.len() as u64))
        .map_err(failure)?;
    let mut row = String::new();
    if has_row {
        let cell = |name: &String| cells.iter().find(|cell| cell.0 == name).map_or("", |cell| &cell.1);
        text += if last == line_end { "" } else { "\n" };
        row = row_text(header.names.iter().map(cell), header.delimiter);
    }
    // The row is written as a remark, and gets its first character last. So what a killed process leaves of it is
    // skipped.
    let (first, rest) = row.split_at(row.ceil_char_boundary(1));
    let [lead, first, rest, mark] = [&text, first, rest, "#"].map(|part| encode(part, &head));
    file.write_all_at(&[&lead[..], &mark.repeat(first.len() / mark.len()), &rest].concat(), length)
        .and_then(|()| file.write_all_at(&first, length + lead.len() as u64))
        .map_err(|cause| failure(file.set_len(length).err().unwrap_or(cause)))
}

/// Follows the file's own order of columns, delimiter and encoding. A new file gets a header first, and without
/// `has_row` nothing more.
pub(super) fn append(path: &Path, required: &[&str], cells: &[(&str, String)], has_row: bool) -> Result<File> {
    let work = || {
        let file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path).map_err(failure)?;
        file.lock().map_err(failure)?;
        let appended = append_locked(&file, required, cells, has_row);
        // Closing would not do it, if a child that was forked meanwhile has the file too.
        file.unlock().map_err(failure).and(appended).map(|()| file)
    };
    work().map_err(in_file(path))
}
