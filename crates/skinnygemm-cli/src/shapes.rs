//! Reads lists of problems: those that `SKINNYGEMM_RECORD` writes, AITER's, and people's own.

use std::path::Path;

use skinnygemm::internal::planning::Traits;
use skinnygemm::internal::tables::{LIST_VERSION, Line, read_sheet};
use skinnygemm::{DType, Error, ErrorKind, Format, Result};

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// A row of a list. `None` is what it leaves open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listed {
    pub line: u64,
    pub m: Option<usize>,
    pub n: usize,
    pub k: usize,
    pub dtype: Option<DType>,
    pub out_dtype: Option<DType>,
    pub format: Option<Format>,
    pub traits: Traits,
    /// AITER's `bpreshuffle`: whether the weight is packed ahead of time. With it, the weight has the type of x.
    pub packed: Option<bool>,
}

impl Listed {
    fn parse(line: &Line<'_>) -> Result<Self> {
        line.check_version(LIST_VERSION)?;
        let [m, n, k] = [
            line.if_present("m", Line::size)?,
            Some(line.required("n", Line::size)?),
            Some(line.required("k", Line::size)?),
        ];
        if [m, n, k].contains(&Some(0)) {
            return Err(invalid("M, N and K must each be at least 1"));
        }
        let mut traits: Traits = line.parsed("options")?.unwrap_or_default();
        traits.bias |= line.flag("bias")?.unwrap_or(false);
        traits.scales |= line.flag("scaleab")?.unwrap_or(false);
        let out_dtypes: [Option<DType>; 2] = [line.parsed("out_dtype")?, line.parsed("outdtype")?];
        if let [Some(one), Some(other)] = out_dtypes
            && one != other
        {
            return Err(invalid(format!("out_dtype is {one} but outdtype is {other}")));
        }
        Ok(Self {
            line: line.number,
            m,
            n: n.unwrap_or_default(),
            k: k.unwrap_or_default(),
            dtype: line.if_present("dtype", Line::parsed)?,
            out_dtype: out_dtypes[0].or(out_dtypes[1]),
            format: line.parsed("format")?,
            traits,
            packed: line.flag("bpreshuffle")?,
        })
    }
}

/// Only N and K must be given. Columns that are not known are passed over.
pub fn read_shapes(path: &Path) -> Result<Vec<Listed>> {
    let rows = read_sheet(path, &["n", "k"], Listed::parse)?;
    if rows.is_empty() { Err(invalid(format!("{path:?}: it has no row below its header"))) } else { Ok(rows) }
}
