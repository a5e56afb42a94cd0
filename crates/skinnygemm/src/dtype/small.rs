//! Floats of a byte or less. The conversions have no branch, so loops over them vectorize.

/// Which codes are not finite numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Specials {
    /// The top exponent holds the infinities and NaN.
    Ieee,
    /// The largest magnitude is NaN.
    NanAtTop,
    /// What would be -0 is NaN.
    NanAtNegativeZero,
    /// Every code is a number.
    None,
}

/// A sign bit, an exponent and a mantissa, with subnormals.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Float {
    pub exponent_bits: u32,
    pub mantissa_bits: u32,
    pub bias: u32,
    pub specials: Specials,
}

const F32_EXPONENT: u32 = 0x7f80_0000;

impl Float {
    #[inline(always)]
    const fn sign(self) -> u64 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    /// The code of the largest finite value.
    #[inline(always)]
    const fn largest_code(self) -> u64 {
        match self.specials {
            Specials::Ieee => self.sign() - (1 << self.mantissa_bits) - 1,
            Specials::NanAtTop => self.sign() - 2,
            _ => self.sign() - 1,
        }
    }

    /// The smallest normal and the largest finite value.
    pub(super) fn normal_range(self) -> (f64, f64) {
        let (code, one) = (self.largest_code(), 1u64 << self.mantissa_bits);
        let power = |biased: u64| 2f64.powi(biased as i32 - self.bias as i32);
        (power(1), power(code / one) * (1.0 + (code % one) as f64 / one as f64))
    }

    /// The bits of the smallest normal value as an f32.
    #[inline(always)]
    const fn least_normal(self) -> u32 {
        (128 - self.bias) << 23
    }

    /// Bits above the sign are ignored.
    #[inline(always)]
    pub(crate) fn decode(self, code: u8) -> f32 {
        let (code, sign, shift) = (u32::from(code), self.sign() as u32, 23 - self.mantissa_bits);
        let magnitude = code & (sign - 1);
        // A subnormal is read with the exponent of the smallest normal value, which is then taken off again.
        let is_subnormal = magnitude >> self.mantissa_bits == 0;
        let base = self.least_normal() - if is_subnormal { 0 } else { 1 << 23 };
        let lifted = f32::from_bits(base + (magnitude << shift));
        let value = lifted - f32::from_bits(if is_subnormal { base } else { 0 });

        let largest = self.largest_code() as u32;
        let infinity = if self.specials == Specials::Ieee { largest + 1 } else { u32::MAX };
        let lone_nan = if self.specials == Specials::NanAtNegativeZero { sign } else { u32::MAX };
        let value = if (magnitude > largest) | (code == lone_nan) { f32::NAN } else { value };
        let value = if magnitude == infinity { f32::INFINITY } else { value };
        f32::from_bits(value.to_bits() | (code & sign) << (31 - sign.trailing_zeros()))
    }

    /// Rounds to nearest, ties to even. Past the range it gives the largest value if `saturate` or if there is nothing
    /// else, and otherwise infinity or NaN. Where there is no NaN, a NaN becomes the largest positive value.
    #[inline(always)]
    pub(crate) fn encode(self, value: f32, saturate: bool) -> u8 {
        let (sign, largest, shift) = (self.sign() as u32, self.largest_code() as u32, 23 - self.mantissa_bits);
        let (nan, overflow) = match self.specials {
            Specials::Ieee => (sign - 2, largest + 1),
            Specials::None => (largest, largest),
            _ => (largest + 1, largest + 1),
        };
        // Adding a number whose last place is the spacing of the result rounds, and leaves the mantissa in the low
        // bits.
        let magnitude = (value.to_bits() & 0x7fff_ffff).min(65536f32.to_bits());
        let exponent = (magnitude & F32_EXPONENT).max(self.least_normal());
        let anchor = exponent + (shift << 23);
        let units = (f32::from_bits(magnitude) + f32::from_bits(anchor)).to_bits() - anchor;
        let code = (units + ((exponent - self.least_normal()) >> shift)).min(if saturate { largest } else { overflow });
        let code = if value.is_nan() { nan } else { code };

        let unsigned = ((self.specials == Specials::NanAtNegativeZero) & (code == 0))
            | ((self.specials == Specials::None) & value.is_nan());
        (code | if value.is_sign_negative() & !unsigned { sign } else { 0 }) as u8
    }
}

/// E8M0 is the exponent of an f32 alone: 2^(code - 127), and NaN for 255.
#[inline(always)]
pub(crate) fn decode_power(code: u8) -> f32 {
    if code == u8::MAX { f32::NAN } else { f32::from_bits((u32::from(code) << 23).max(1 << 22)) }
}

/// Rounds the magnitude up to a power of two. Unless `saturate`, one outside the range gives NaN.
#[inline(always)]
pub(crate) fn encode_power(value: f32, saturate: bool) -> u8 {
    let (magnitude, least) = (value.to_bits() & 0x7fff_ffff, 1 << 22);
    let code = if magnitude <= least { 0 } else { (magnitude + 0x7f_ffff) >> 23 };
    let outside = (magnitude < least) | (code > 254);
    if value.is_nan() | (outside & !saturate) { u8::MAX } else { code.min(254) as u8 }
}
