//! What the codes of each element stand for. It shares nothing with the library's decoders.

use skinnygemm::{DType, Element};

use crate::numbers::{self, Value};

/// A kind of code that the reference knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Coding {
    /// An unsigned integer of this many bits, from which a zero point is taken.
    Integer(u8),
    /// The bit pattern of an FP8 or FP4 value.
    Float(DType),
}

impl Coding {
    /// # Panics
    /// For a dense element, or one that is new to the reference. `Element` is not exhaustive outside the library, so
    /// the compiler cannot ask for the missing arm, and a guess would give a wrong answer to check kernels against.
    pub(crate) fn of(element: Element) -> Self {
        match element {
            Element::Int(bits) => Self::Integer(bits),
            Element::Float(dtype) => Self::Float(dtype),
            other => panic!("the reference knows no codes of {other}"),
        }
    }

    /// The value of each code, before the zero point is taken off.
    pub(crate) fn values(self) -> Vec<f64> {
        match self {
            Self::Integer(bits) => (0..1u32 << bits).map(f64::from).collect(),
            Self::Float(dtype) => {
                (0..1 << dtype.bits()).map(|code| numbers::decode(&[code as u8], dtype).real()).collect()
            }
        }
    }

    /// The zero point of a symmetric format, which a caller's signed codes lack.
    pub(crate) fn middle(self) -> u8 {
        match self {
            Self::Integer(bits) => 1 << (bits - 1),
            Self::Float(_) => 0,
        }
    }

    /// Whether `Weight::from_codes` takes signed codes for a format without zero points.
    pub(crate) fn is_signed(self) -> bool {
        match self {
            Self::Integer(_) => true,
            Self::Float(_) => false,
        }
    }

    /// The code that stands for a small whole `value` in a group with this zero point.
    pub(crate) fn code(self, value: f32, zero: u8) -> u8 {
        match self {
            Self::Integer(_) => value as u8 + zero,
            Self::Float(dtype) => {
                let mut bytes = Vec::new();
                numbers::encode(Value::Real(value.into()), dtype, &mut bytes);
                bytes[0]
            }
        }
    }

    /// Whether every code stands for a whole number.
    pub(crate) fn is_whole(self) -> bool {
        match self {
            Self::Integer(_) => true,
            Self::Float(_) => false,
        }
    }

    /// A scale that gives random codes about the size of 4-bit integers. Integers of any width are left as they are.
    pub(crate) fn usual_scale(self) -> f32 {
        match self {
            Self::Integer(_) => 1.0,
            Self::Float(dtype) => 8.0 / numbers::largest(dtype) as f32,
        }
    }
}

#[cfg(test)]
mod tests {
    use skinnygemm::Format;

    use super::*;
    use crate::conformance::matrix::FORMATS;

    #[test]
    fn every_element_with_codes_is_known_and_in_the_matrix() {
        let listed = FORMATS.map(|name| name.parse::<Format>().unwrap().element());
        for &element in Element::all().iter().filter(|element| !matches!(element, Element::Dense(_))) {
            assert_eq!(Coding::of(element).values().len(), 1 << element.bits(), "{element}");
            assert!(listed.contains(&element), "no format of the conformance matrix has {element}");
        }
    }

    #[test]
    #[should_panic = "the reference knows no codes of f16"]
    fn any_other_element_is_refused() {
        Coding::of(Element::Dense(DType::F16));
    }
}
