//! One value at a time: Rust's types for each [`DType`], and conversions with a single rounding.

use bytemuck::Pod;
use half::{bf16, f16};

use super::DType;

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tensors can hold.
pub trait Scalar: Pod + Send + Sync + sealed::Sealed {
    /// The matching element type.
    const DTYPE: DType;
}

/// Narrows by rounding to odd, so that a second rounding to 16 bits gives what one rounding from f64 would.
fn to_odd_f32(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || value.is_nan() || nearest.to_bits() & 1 == 1 {
        return nearest;
    }
    if f64::from(nearest) < value { nearest.next_up() } else { nearest.next_down() }
}

macro_rules! scalars {
    ($($dtype:ident $type:ty, $decode:expr, $encode:expr;)*) => {
        $(
            impl sealed::Sealed for $type {}
            impl Scalar for $type {
                const DTYPE: DType = DType::$dtype;
            }
        )*

        impl DType {
            /// Decodes `values.len()` elements that lie `stride` bytes apart.
            ///
            /// # Safety
            /// Each of them must be readable. They need not be aligned.
            pub(crate) unsafe fn decode(self, first: *const u8, stride: isize, values: &mut [f64]) {
                match self {
                    $(DType::$dtype => {
                        for (i, value) in values.iter_mut().enumerate() {
                            // SAFETY: the caller vouches for each element.
                            *value = $decode(unsafe { first.offset(i as isize * stride).cast::<$type>().read_unaligned() });
                        }
                    })*
                }
            }

            /// Rounds each value once, and writes the elements side by side.
            pub(crate) fn encode(self, values: &[f64], bytes: &mut [u8]) {
                match self {
                    $(DType::$dtype => {
                        for (&value, to) in values.iter().zip(bytes.chunks_exact_mut(size_of::<$type>())) {
                            let element: $type = $encode(value);
                            to.copy_from_slice(bytemuck::bytes_of(&element));
                        }
                    })*
                }
            }

            /// The value of this type that `value` converts to.
            pub(crate) fn round(self, value: f64) -> f64 {
                match self {
                    $(DType::$dtype => $decode($encode(value)),)*
                }
            }
        }
    };
}

scalars! {
    F64 f64, std::convert::identity, std::convert::identity;
    F32 f32, f64::from, |v| v as f32;
    F16 f16, |v: f16| f64::from(v.to_f32()), |v| f16::from_f32(to_odd_f32(v));
    BF16 bf16, |v: bf16| f64::from(v.to_f32()), |v| bf16::from_f32(to_odd_f32(v));
    I8 i8, f64::from, |v| v as i8;
    U8 u8, f64::from, |v| v as u8;
    I16 i16, f64::from, |v| v as i16;
    U16 u16, f64::from, |v| v as u16;
    I32 i32, f64::from, |v| v as i32;
    U32 u32, f64::from, |v| v as u32;
    I64 i64, |v| v as f64, |v| v as i64;
    U64 u64, |v| v as f64, |v| v as u64;
}

impl DType {
    /// The least value of this float type that is not below `value`, which must not be negative.
    pub(crate) fn round_up(self, value: f64) -> f64 {
        let nearest = self.round(value);
        if nearest >= value {
            return nearest;
        }
        match self {
            DType::F16 => f16::from_bits(f16::from_f64(nearest).to_bits() + 1).to_f64(),
            DType::BF16 => bf16::from_bits(bf16::from_f64(nearest).to_bits() + 1).to_f64(),
            _ => (nearest as f32).next_up().into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrowing_from_f64_rounds_once() {
        // Just above a tie, by less than f32 can hold.
        assert_eq!(DType::BF16.round(257.0 + 1e-9), 258.0);
        assert_eq!(DType::BF16.round(257.0), 256.0);
        assert_eq!(DType::F16.round(-2049.0 - 1e-9), -2050.0);
        assert_eq!(DType::F16.round(1e300), f64::INFINITY);
        assert_eq!(DType::BF16.round(1e-300), 0.0);
    }

    #[test]
    fn rounding_up_never_goes_below() {
        assert_eq!(DType::BF16.round_up(256.5), 258.0);
        assert_eq!(DType::BF16.round_up(256.0), 256.0);
        assert_eq!(DType::F16.round_up(1e-30), 2f64.powi(-24));
        assert_eq!(DType::F16.round_up(65505.0), f64::INFINITY);
    }
}
