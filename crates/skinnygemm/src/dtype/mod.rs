//! Number formats as data, with scalar encoding and decoding.

mod scalar;

use std::fmt;
use std::str::FromStr;

pub use scalar::Scalar;

use crate::error::{Error, Result, error, list, quote};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE double precision. Only as input to a [`Weight`](crate::Weight).
    F64,
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// Signed 8-bit integer.
    I8,
    /// Unsigned 8-bit integer.
    U8,
    /// Signed 16-bit integer.
    I16,
    /// Unsigned 16-bit integer.
    U16,
    /// Signed 32-bit integer.
    I32,
    /// Unsigned 32-bit integer.
    U32,
    /// Signed 64-bit integer.
    I64,
    /// Unsigned 64-bit integer.
    U64,
}

#[derive(Clone, Copy)]
enum Encoding {
    Float { exponent_bits: u32 },
    Integer,
}

struct Row {
    dtype: DType,
    name: &'static str,
    /// What NumPy and PyTorch call it.
    long_name: &'static str,
    bits: u32,
    encoding: Encoding,
}

const fn row(dtype: DType, name: &'static str, long_name: &'static str, bits: u32, encoding: Encoding) -> Row {
    Row { dtype, name, long_name, bits, encoding }
}

/// In the order of the variants.
const TABLE: [Row; 12] = [
    row(DType::F64, "f64", "float64", 64, Encoding::Float { exponent_bits: 11 }),
    row(DType::F32, "f32", "float32", 32, Encoding::Float { exponent_bits: 8 }),
    row(DType::F16, "f16", "float16", 16, Encoding::Float { exponent_bits: 5 }),
    row(DType::BF16, "bf16", "bfloat16", 16, Encoding::Float { exponent_bits: 8 }),
    row(DType::I8, "i8", "int8", 8, Encoding::Integer),
    row(DType::U8, "u8", "uint8", 8, Encoding::Integer),
    row(DType::I16, "i16", "int16", 16, Encoding::Integer),
    row(DType::U16, "u16", "uint16", 16, Encoding::Integer),
    row(DType::I32, "i32", "int32", 32, Encoding::Integer),
    row(DType::U32, "u32", "uint32", 32, Encoding::Integer),
    row(DType::I64, "i64", "int64", 64, Encoding::Integer),
    row(DType::U64, "u64", "uint64", 64, Encoding::Integer),
];

impl DType {
    /// The types that kernels read and write.
    pub(crate) const COMPUTE: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

    const fn row(self) -> &'static Row {
        &TABLE[self as usize]
    }

    /// Bytes per element.
    pub const fn size(self) -> usize {
        self.row().bits as usize / 8
    }

    /// The short name, such as `bf16`.
    pub const fn name(self) -> &'static str {
        self.row().name
    }

    /// The name that NumPy and PyTorch use, such as `bfloat16`.
    pub const fn long_name(self) -> &'static str {
        self.row().long_name
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self.row().encoding, Encoding::Float { .. })
    }

    /// The smallest normal and the largest finite value of a float type.
    pub(crate) fn normal_range(self) -> Option<(f64, f64)> {
        let Encoding::Float { exponent_bits } = self.row().encoding else { return None };
        let bias = (1 << (exponent_bits - 1)) - 1;
        let mantissa_bits = (self.row().bits - exponent_bits - 1) as i32;
        Some((2f64.powi(1 - bias), 2f64.powi(bias) * (2.0 - 2f64.powi(-mantissa_bits))))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Takes the short or the long name, in any letter case, with or without `torch.` in front.
impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let name = match lower.strip_prefix("torch.").unwrap_or(&lower) {
            "fp16" | "half" => "f16",
            "fp32" => "f32",
            name => name,
        };
        TABLE.iter().find(|row| name == row.name || name == row.long_name).map(|row| row.dtype).ok_or_else(|| {
            error!(InvalidType, "unknown type {}; the types are {}", quote(text), list(TABLE.iter().map(|r| r.name)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_names_parse_back() {
        for row in &TABLE {
            assert_eq!(row.dtype.name().parse::<DType>().unwrap(), row.dtype);
            assert_eq!(format!("Torch.{}", row.dtype.long_name()).parse::<DType>().unwrap(), row.dtype);
        }
    }

    #[test]
    fn ranges_follow_from_the_bits() {
        assert_eq!(DType::F16.normal_range(), Some((2f64.powi(-14), 65504.0)));
        assert_eq!(DType::F32.normal_range(), Some((f32::MIN_POSITIVE.into(), f32::MAX.into())));
        assert_eq!(DType::I8.normal_range(), None);
    }
}
