//! The description of how a weight is stored, and its string form.

use std::fmt;
use std::str::FromStr;

use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error, list, quote};
use crate::limits::MOST_SIZE;

/// What one weight is stored as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Element {
    /// A float with no scale.
    Dense(DType),
    /// An integer code of this many bits.
    Int(u8),
}

const ELEMENTS: [Element; 5] = [
    Element::Dense(DType::F32),
    Element::Dense(DType::F16),
    Element::Dense(DType::BF16),
    Element::Int(4),
    Element::Int(8),
];

impl Element {
    /// The bits of one element.
    pub fn bits(self) -> usize {
        match self {
            Element::Dense(dtype) => dtype.size() * 8,
            Element::Int(bits) => bits.into(),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Element::Dense(dtype) => write!(f, "{dtype}"),
            Element::Int(bits) => write!(f, "int{bits}"),
        }
    }
}

/// Which weights share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scaling {
    /// All of them.
    Tensor,
    /// A row.
    Channel,
    /// This many consecutive columns of a row. The last group may be shorter.
    Group(usize),
}

impl fmt::Display for Scaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Scaling::Tensor => f.write_str("tensor"),
            Scaling::Channel => f.write_str("channel"),
            Scaling::Group(size) => write!(f, "g{size}"),
        }
    }
}

/// How a weight is stored: `ELEMENT[-SCALING][-asym][-sTYPE]`, such as `int4-g128-asym-sbf16`.
///
/// ```
/// let format: skinnygemm::Format = "int4".parse()?;
/// assert_eq!(format.to_string(), "int4-g128");
/// # Ok::<(), skinnygemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    pub(super) element: Element,
    pub(super) scaling: Option<Scaling>,
    pub(super) asymmetric: bool,
    pub(super) scale_type: Option<DType>,
}

impl Format {
    /// What one weight is stored as.
    pub fn element(&self) -> Element {
        self.element
    }

    /// Which weights share a scale. `None` for a dense format.
    pub fn scaling(&self) -> Option<Scaling> {
        self.scaling
    }

    /// Whether each scale has a zero point beside it.
    pub fn is_asymmetric(&self) -> bool {
        self.asymmetric
    }

    /// The type of the scales. `None` for a dense format, or where it is left to the data.
    pub fn scale_type(&self) -> Option<DType> {
        self.scale_type
    }

    /// The type of a dense format.
    pub fn dense_type(&self) -> Option<DType> {
        match self.element {
            Element::Dense(dtype) => Some(dtype),
            Element::Int(_) => None,
        }
    }

    /// The columns of a group, where a row has several.
    pub(crate) fn group_size(&self) -> Option<usize> {
        match self.scaling {
            Some(Scaling::Group(size)) => Some(size),
            _ => None,
        }
    }

    /// The columns that share a scale in a row of `k`.
    pub fn group_len(&self, k: usize) -> usize {
        self.group_size().unwrap_or(k.max(1))
    }

    /// The scales of a row of `k` columns.
    pub fn groups(&self, k: usize) -> usize {
        self.group_size().map_or(1, |size| k.div_ceil(size))
    }

    /// Settles the type of the scales for an array of `dtype`, unless the format names one.
    pub(crate) fn for_array(self, dtype: DType) -> Self {
        let natural = self.scaling.map(|_| if dtype.size() == 2 { dtype } else { DType::F32 });
        Self { scale_type: self.scale_type.or(natural), ..self }
    }

    /// The zero point of a symmetric format, whose signed codes are stored with this added.
    pub(crate) fn middle_code(&self) -> u8 {
        1 << (self.element.bits() - 1)
    }

    fn parse(text: &str) -> Result<Self> {
        let mut parts = text.split('-').peekable();
        let name = parts.next().unwrap_or_default();
        let dense = name.parse().ok().map(Element::Dense);
        let element = ELEMENTS.into_iter().find(|&element| element.to_string() == name || Some(element) == dense);
        let element =
            element.ok_or_else(|| error!(InvalidArgument, "the element must be one of {}", list(ELEMENTS)))?;
        let mut format = Format { element, scaling: None, asymmetric: false, scale_type: None };
        if format.dense_type().is_some() {
            ensure!(parts.next().is_none(), InvalidArgument, "{element} has no scales, so it takes no suffix");
            return Ok(format);
        }

        format.scaling =
            Some(match parts.next_if(|&part| ["tensor", "channel"].contains(&part) || part.starts_with('g')) {
                Some("tensor") => Scaling::Tensor,
                Some("channel") => Scaling::Channel,
                Some(group) => {
                    let size = group[1..].parse().ok().filter(|size| (1..=MOST_SIZE).contains(size));
                    Scaling::Group(
                        size.ok_or_else(|| {
                            error!(InvalidArgument, "a group has 1 to {MOST_SIZE} columns, as in g128")
                        })?,
                    )
                }
                None if element.bits() < 8 => Scaling::Group(128),
                None => Scaling::Channel,
            });
        format.asymmetric = parts.next_if_eq(&"asym").is_some();
        format.scale_type = DType::COMPUTE.into_iter().find(|dtype| parts.next_if_eq(&&*format!("s{dtype}")).is_some());
        ensure!(
            parts.next().is_none(),
            InvalidArgument,
            "the form is {element}[-tensor|-channel|-gN][-asym][-sf32|-sf16|-sbf16]"
        );
        Ok(format)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scaling = self.scaling.map_or(String::new(), |scaling| format!("-{scaling}"));
        let scale_type = self.scale_type.map_or(String::new(), |dtype| format!("-s{dtype}"));
        f.pad(&format!("{}{scaling}{}{scale_type}", self.element, if self.asymmetric { "-asym" } else { "" }))
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(&text.trim().to_ascii_lowercase())
            .map_err(|cause| cause.during(&format!("unknown format {}", quote(text))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_become_canonical_and_parse_back() {
        for (text, canonical) in [
            ("int4", "int4-g128"),
            ("int8", "int8-channel"),
            (" INT4-Asym ", "int4-g128-asym"),
            ("int8-tensor-asym-sf16", "int8-tensor-asym-sf16"),
            ("int4-g32-sbf16", "int4-g32-sbf16"),
            ("bfloat16", "bf16"),
        ] {
            let format: Format = text.parse().unwrap();
            assert_eq!(format.to_string(), canonical);
            assert_eq!(canonical.parse::<Format>().unwrap(), format);
        }
    }

    #[test]
    fn anything_else_is_refused_by_name() {
        for text in
            ["", "int7", "f64", "int4-g0", "int4-g", "int4-", "int4-asym-g32", "bf16-g128", "int4-sf64", "int4-gé"]
        {
            let message = text.parse::<Format>().unwrap_err().to_string();
            assert!(message.starts_with(&format!("unknown format {text:?}: ")), "{message}");
        }
    }
}
