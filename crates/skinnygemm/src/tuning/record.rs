//! Writes the list of problems that `SKINNYGEMM_RECORD` asks for.

use std::path::Path;

use super::append::append;
use crate::error::Result;
use crate::ops::Signature;

/// The version of the rows that are recorded.
pub const LIST_VERSION: usize = 1;
const RECORDED: [&str; 8] = ["version", "m", "n", "k", "dtype", "out_dtype", "format", "options"];

/// Adds a problem to a list.
pub(crate) fn record(path: &Path, signature: &Signature) -> Result<()> {
    let Signature { sizes: [m, n, k], dtype, out_dtype, traits, .. } = *signature;
    let [version, m, n, k] = [LIST_VERSION, m, n, k].map(|number| number.to_string());
    let values =
        [version, m, n, k, dtype.to_string(), out_dtype.to_string(), signature.format_name(), traits.to_string()];
    append(path, &RECORDED, &RECORDED.into_iter().zip(values).collect::<Vec<_>>(), true).map(drop)
}
