//! Reads a model's JSON files, however an editor saved them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};

use crate::{Error, Result};

/// The largest real index has a few megabytes.
const MOST_BYTES: u64 = 64 << 20;

fn decode(bytes: &[u8]) -> String {
    let utf16 = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&units.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

/// Python writes `NaN` and `Infinity` into configs, which JSON lacks. Outside strings, they become `null`.
fn without_non_finite(text: &str) -> String {
    let (mut result, mut rest, mut quoted, mut escaped) = (String::with_capacity(text.len()), text, false, false);
    while let Some(next) = rest.chars().next() {
        if !quoted && let Some(after) = ["NaN", "Infinity", "-Infinity"].iter().find_map(|word| rest.strip_prefix(word))
        {
            result.push_str("null");
            rest = after;
            continue;
        }
        (quoted, escaped) = (quoted != (next == '"' && !escaped), quoted && next == '\\' && !escaped);
        result.push(next);
        rest = &rest[next.len_utf8()..];
    }
    result
}

/// The top-level keys are put in lower case.
pub(crate) fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::new(path, cause))?;
    if bytes.len() as u64 > MOST_BYTES {
        return Err(Error::new(path, format!("it is larger than the limit of {} MiB", MOST_BYTES >> 20)));
    }
    let object: Map<_, _> = serde_json::from_str(&without_non_finite(&decode(&bytes)))
        .map_err(|cause| Error::new(path, format!("it is not a JSON object: {cause}")))?;
    Ok(object.into_iter().map(|(key, value)| (key.trim().to_ascii_lowercase(), value)).collect())
}
