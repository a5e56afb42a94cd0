//! Every element type, from its definition. It shares no code with the library.

use skinnygemm::DType::{self, *};

/// The exact value of an element.
#[derive(Clone, Copy, Debug)]
pub enum Value {
    /// Of a float type.
    Real(f64),
    /// Of an integer type, or bool.
    Whole(i128),
}

impl Value {
    /// The nearest f64.
    pub fn real(self) -> f64 {
        match self {
            Value::Real(value) => value,
            Value::Whole(value) => value as f64,
        }
    }
}

impl std::fmt::Display for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Value::Real(value) => write!(f, "{value:?}"),
            Value::Whole(value) => write!(f, "{value}"),
        }
    }
}

/// The sign of a zero counts, and any NaN equals any other.
impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (*self, *other) {
            (Value::Real(a), Value::Real(b)) => a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan()),
            (Value::Whole(a), Value::Whole(b)) => a == b,
            _ => false,
        }
    }
}

/// The mantissa bits, the bias and the largest value of a float type that has a sign.
fn shape(dtype: DType) -> (i32, i32, f64) {
    match dtype {
        F64 => (52, 1023, f64::MAX),
        F32 => (23, 127, f32::MAX.into()),
        F16 => (10, 15, 65504.0),
        BF16 => (7, 127, 255.0 * power(120)),
        E4M3FN => (3, 7, 448.0),
        E4M3FNUZ => (3, 8, 240.0),
        E5M2 => (2, 15, 57344.0),
        E5M2FNUZ => (2, 16, 57344.0),
        E2M1 => (1, 1, 6.0),
        _ => panic!("{dtype} is not such a type"),
    }
}

fn power(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

fn has_infinity(dtype: DType) -> bool {
    [F64, F32, F16, BF16, E5M2].contains(&dtype)
}

/// The least and greatest value of an integer type.
pub fn range(dtype: DType) -> (i128, i128) {
    let count = 1i128 << dtype.bits();
    if dtype.name().starts_with('i') { (-count / 2, count / 2 - 1) } else { (0, count - 1) }
}

/// The largest finite value of any type of codes.
pub fn largest(dtype: DType) -> f64 {
    if dtype.is_float() { shape(dtype).2 } else { range(dtype).1 as f64 }
}

fn wrap(value: i128, dtype: DType) -> i128 {
    (value - range(dtype).0).rem_euclid(1 << dtype.bits()) + range(dtype).0
}

/// The value of the bytes of one element.
pub fn decode(bytes: &[u8], dtype: DType) -> Value {
    let bits = bytes.iter().rev().fold(0u64, |bits, &byte| bits << 8 | u64::from(byte));
    Value::Real(match dtype {
        Bool => return Value::Whole((bits != 0).into()),
        _ if !dtype.is_float() => return Value::Whole(wrap(bits.into(), dtype)),
        F64 => f64::from_bits(bits),
        E8M0 if bits == 255 => f64::NAN,
        E8M0 => power(bits as i32 - 127),
        E4M3FNUZ | E5M2FNUZ if bits == 0x80 => f64::NAN,
        _ => {
            let ((mantissa_bits, bias, largest), sign) = (shape(dtype), 1 << (dtype.bits() - 1));
            let (exponent, mantissa) = ((bits % sign) >> mantissa_bits, bits % (1 << mantissa_bits));
            let units = mantissa + if exponent > 0 { 1 << mantissa_bits } else { 0 };
            let magnitude = units as f64 * power(exponent.max(1) as i32 - bias - mantissa_bits);
            let special = if has_infinity(dtype) && mantissa == 0 { f64::INFINITY } else { f64::NAN };
            (if magnitude <= largest { magnitude } else { special }) * if bits & sign == 0 { 1.0 } else { -1.0 }
        }
    })
}

/// Rounds to the nearest value of a float type, ties to even, as ONNX's Cast does. `saturate` is for the types of a
/// byte.
pub fn round(value: f64, dtype: DType, saturate: bool) -> f64 {
    if dtype == E8M0 {
        let above = (-127..=127).map(power).find(|&it| it >= value.abs());
        let inside = above.is_some() && value.abs() >= power(-127);
        return if inside || (saturate && !value.is_nan()) { above.unwrap_or(power(127)) } else { f64::NAN };
    }
    if dtype == F64 || value.is_nan() {
        return if dtype == E2M1 { 6.0 } else { value };
    }
    let (mantissa_bits, bias, largest) = shape(dtype);
    let step = power(((value.to_bits() >> 52 & 0x7ff) as i32 - 1023).max(1 - bias) - mantissa_bits);
    let rounded = (value / step).round_ties_even() * step;
    match rounded.abs() {
        0.0 if [E4M3FNUZ, E5M2FNUZ].contains(&dtype) => 0.0,
        magnitude if magnitude <= largest => rounded,
        _ if dtype == E2M1 || (saturate && dtype.size() == 1) => largest.copysign(value),
        _ if has_infinity(dtype) => f64::INFINITY.copysign(value),
        _ => f64::NAN,
    }
}

/// What a cast gives.
pub fn cast(value: Value, dtype: DType, saturate: bool) -> Value {
    match value {
        _ if dtype == Bool => Value::Whole((value.real() != 0.0).into()),
        Value::Real(value) if dtype.is_float() => Value::Real(round(value, dtype, saturate)),
        Value::Real(value) => Value::Whole((value as i128).clamp(range(dtype).0, range(dtype).1)),
        Value::Whole(value) if dtype == F64 => Value::Real(value as f64),
        Value::Whole(value) if dtype.is_float() => {
            // Past 2⁵³, halfway to the next multiple of 2²⁸ lies on the same side of every tie.
            let excess = if value.abs() >> 53 == 0 { 0 } else { value.rem_euclid(1 << 28) };
            Value::Real(round((value - excess + excess.signum() * (1 << 27)) as f64, dtype, saturate))
        }
        Value::Whole(value) => Value::Whole(wrap(value, dtype)),
    }
}

/// Appends the bytes of the element that `value` is cast to.
pub fn encode(value: Value, dtype: DType, bytes: &mut Vec<u8>) {
    let bits = match cast(value, dtype, !value.real().is_infinite()) {
        Value::Whole(value) => value as u64,
        Value::Real(value) => match dtype {
            F64 => value.to_bits(),
            F32 => (value as f32).to_bits().into(),
            F16 => skinnygemm::f16::from_f64(value).to_bits().into(),
            BF16 => skinnygemm::bf16::from_f64(value).to_bits().into(),
            _ if value.is_nan() => {
                if dtype.name().ends_with("uz") {
                    0x80
                } else {
                    0xff
                }
            }
            E8M0 => (value.log2() + 127.0) as u64,
            _ => {
                let (mantissa_bits, bias, _) = shape(dtype);
                let exponent = ((value.to_bits() >> 52 & 0x7ff) as i32 - 1023).max(1 - bias);
                let units = (value.abs() / power(exponent - mantissa_bits)) as u64;
                let magnitude =
                    if value.is_infinite() { 0x7c } else { (((exponent + bias - 1) as u64) << mantissa_bits) + units };
                magnitude | u64::from(value.is_sign_negative()) << (dtype.bits() - 1)
            }
        },
    };
    bytes.extend(&bits.to_le_bytes()[..dtype.size()]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flavours_of_fp8_differ_as_they_are_defined_to() {
        let read = |dtype| [0x38, 0x7e, 0x7f, 0x80].map(|byte| decode(&[byte], dtype));
        assert_eq!(read(E4M3FN), [1.0, 448.0, f64::NAN, -0.0].map(Value::Real));
        assert_eq!(read(E4M3FNUZ), [0.5, 224.0, 240.0, f64::NAN].map(Value::Real));
        let overflow = |saturate| [448.0, 464.0, 465.0, 1e4].map(|value| Value::Real(round(value, E4M3FN, saturate)));
        assert_eq!(overflow(true), [Value::Real(448.0); 4]);
        assert_eq!(overflow(false), [448.0, 448.0, f64::NAN, f64::NAN].map(Value::Real));
    }

    #[test]
    fn every_small_float_encodes_to_itself() {
        for dtype in DType::all().filter(|dtype| dtype.is_float() && dtype.size() == 1) {
            for value in (0..=255).map(|byte| decode(&[byte], dtype)) {
                let mut bytes = Vec::new();
                encode(value, dtype, &mut bytes);
                assert_eq!(decode(&bytes, dtype), value, "{dtype}");
            }
        }
    }
}
