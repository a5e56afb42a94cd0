// The arithmetic of the host model that is the same for every target.
#pragma once

namespace sg {

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
inline double as_double(u64 bits) { return __builtin_bit_cast(double, bits); }
inline u64 as_bits(double value) { return __builtin_bit_cast(u64, value); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float magnitude_of(float value) { return __builtin_fabsf(value); }
inline float quotient(float a, float b) { return a / b; }
inline float inverse_root(float value) { return 1 / __builtin_sqrtf(value); }
inline float exponential(float value) { return __builtin_expf(value); }
inline float clamp(float value, float low, float high) { return value < low ? low : value > high ? high : value; }

inline float from_f16(u16 bits) {
  const u32 magnitude = bits & 0x7fff;
  const float value = magnitude >= 0x7c00   ? as_float(0x7f800000 | (magnitude & 0x3ff) << 13)
                      : magnitude >= 0x0400 ? as_float((magnitude << 13) + (112u << 23))
                                            : float(magnitude) * 0x1p-24f;
  return bits & 0x8000 ? -value : value;
}

namespace host {
template <Type kType>
u16 to_half(float value) {
  if (value != value) return 0x7fff;
  const u32 bits = as_bits(value), magnitude = bits & 0x7fffffff;
  if (kType == Type::bf16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const u32 sign = bits >> 16 & 0x8000;
  if (as_float(magnitude) >= 65520.0f) return sign | 0x7c00;
  // Adding 0.5 rounds to multiples of 2^-24, the spacing of f16's subnormals.
  if (as_float(magnitude) < 0x1p-14f) return sign | (as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f));
  return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

template <Type kType>
double byte_of(u32 word, u32 which) {
  const u32 byte = word >> 8 * which & 0xff, sign = (byte & 0x80) << 8;
  if (kType == Type::u8 || kType == Type::i8) return kType == Type::u8 ? int(byte) : int((signed char)byte);
  if (kType == Type::e5m2) return from_f16(byte << 8);
  if (kType == Type::e4m3fnuz || kType == Type::e5m2fnuz) {
    const int bits = kType == Type::e4m3fnuz ? 3 : 2, exponent = (byte & 0x7f) >> bits, one = exponent > 0;
    const double size = __builtin_ldexp(byte % (1 << bits) + (one << bits), exponent - one + 1 - (64 >> bits) - bits);
    return byte == 0x80 ? from_f16(0x7fff) : sign ? -size : size;
  }
  return (byte & 0x7f) == 0x7f ? from_f16(0x7fff) : from_f16(sign | (byte & 0x7f) << 7) * 256;
}

template <Type kType>
float half_of(u32 pair, u32 which) {
  const u16 bits = pair >> 16 * which;
  return kType == Type::f16 ? from_f16(bits) : as_float(u32(bits) << 16);
}

template <Type kType>
__attribute__((noinline)) u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 d = 0;
  for (u32 i = 0; i < 2; i++) {
    const double sum = double(half_of<kType>(a, i)) * half_of<kType>(b, i) + half_of<kType>(c, i);
    d |= u32(to_half<kType>(float(sum))) << 16 * i;
  }
  return d;
}
}  // namespace host

}  // namespace sg
