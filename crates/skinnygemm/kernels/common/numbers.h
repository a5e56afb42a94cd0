// The element types as data, their bits to and from f32, and small integer helpers.
#pragma once

#include "arch/arch.h"

namespace sg {

SG_DEVICE constexpr u32 min(u32 a, u32 b) { return a < b ? a : b; }
SG_DEVICE constexpr u32 max(u32 a, u32 b) { return a > b ? a : b; }
SG_DEVICE constexpr u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

template <bool kFirst, class A, class B>
struct Choice {
  using Result = A;
};

template <class A, class B>
struct Choice<false, A, B> {
  using Result = B;
};

template <bool kFirst, class A, class B>
using Either = typename Choice<kFirst, A, B>::Result;

SG_DEVICE constexpr u32 bits_of(Type t) {
  return t == Type::i128                                                             ? 128
         : t == Type::f64 || t == Type::i64 || t == Type::u64                        ? 64
         : t == Type::f32 || t == Type::i32 || t == Type::u32                        ? 32
         : t == Type::f16 || t == Type::bf16 || t == Type::i16 || t == Type::u16     ? 16
         : t == Type::e2m1 || t == Type::i4 || t == Type::u4                         ? 4
                                                                                     : 8;
}

SG_DEVICE constexpr u32 size_of(Type t) { return divide_up(bits_of(t), 8); }
SG_DEVICE constexpr bool is_small_float(Type t) { return Type::e4m3fn <= t && t <= Type::e2m1; }
SG_DEVICE constexpr bool is_float(Type t) { return t <= Type::bf16 || is_small_float(t) || t == Type::e8m0; }

SG_DEVICE constexpr bool is_signed(Type t) {
  return t == Type::i4 || t == Type::i8 || t == Type::i16 || t == Type::i32 || t == Type::i64 || t == Type::i128;
}

// The unsigned integer of this many bytes.
template <u32 kBytes>
using Word = Either<kBytes == 1, u8, Either<kBytes == 2, u16, Either<kBytes == 4, u32, u64>>>;

// An FP8 or FP4 type. `dtype::small` of the library explains the conversions.
template <Type kType>
struct Small {
  static constexpr bool kFnuz = kType == Type::e4m3fnuz || kType == Type::e5m2fnuz;
  static constexpr bool kIsNative = kHasFp8 && (kType == kE4M3 || kType == kE5M2);
  static constexpr u32 kMantissa = kType == Type::e2m1 ? 1 : kType <= Type::e4m3fnuz ? 3 : 2;
  static constexpr u32 kSign = 1 << (bits_of(kType) - 1), kShift = 23 - kMantissa;
  static constexpr u32 kBias = (kSign >> kMantissa) / 2 - !kFnuz;
  static constexpr u32 kLargest = kSign - (kType == Type::e5m2 ? 5 : kType == Type::e4m3fn ? 2 : 1);
  static constexpr u32 kOverflow = kLargest + (kType != Type::e2m1), kNan = kType == Type::e5m2 ? 0x7e : kOverflow;

  // The code must be finite. Its exponent and mantissa go to the low end of an f32's, and a power of two mends
  // the bias.
  static SG_DEVICE float decode_finite(u32 code) {
    const u32 bits = (code & (kSign - 1)) << kShift | (code & kSign) << (32 - bits_of(kType));
    return as_float(bits) * as_float((254 - kBias) << 23);
  }

  static SG_DEVICE float decode(u32 code) {
    if constexpr (kType == Type::e5m2) return from_f16(code << 8);
    else if constexpr (kType == Type::e2m1) return decode_finite(code);
    else if constexpr (kIsNative) return from_fp8<kType>(code);
    else return (code & (kFnuz ? 0xff : 0x7f)) == kNan ? as_float(0x7fc00000) : decode_finite(code);
  }

  template <bool kSaturate>
  static SG_DEVICE u32 encode(float value) {
    if constexpr (kSaturate && kIsNative) return to_fp8<kType>(value);
    if constexpr (kSaturate && kHasFp8 && kFnuz && !kIsNative) {
      // A code is the native type's for twice the value, but there is no -0, and the top codes are numbers. E4M3's
      // takes what is past the tie at 232, and the same step takes the native NaN to 0x80. E5M2's are one exponent up.
      constexpr float kRoundsToZero = kMantissa == 3 ? 0x1p-11f : 0x1p-18f;
      const float size = magnitude_of(value), kept = size <= kRoundsToZero ? 0 : value;
      if constexpr (kMantissa == 3) return to_fp8<Type::e4m3fn>(2 * kept) + !(size <= 232);
      const u32 code = to_fp8<Type::e5m2>(size < 1 ? 2 * kept : kept) + (size < 1 ? 0 : 4);
      return value != value ? kNan : code;
    }
    constexpr u32 kLeastNormal = (128 - kBias) << 23;
    constexpr u32 kCap = kLeastNormal + (((kSaturate ? kLargest : kOverflow) - (1 << kMantissa)) << kShift);
    const u32 magnitude = min(as_bits(value) & 0x7fffffff, kCap), exponent = max(magnitude & 0x7f800000, kLeastNormal);
    // Only its low byte counts.
    u32 code = as_bits(as_float(magnitude) + as_float(exponent + (kShift << 23))) + (exponent >> kShift);
    code -= kLeastNormal >> kShift;
    // Adding 127 sets the sign's bit unless the code is 0.
    u32 sign = as_bits(value) >> (32 - bits_of(kType)) & (kFnuz ? code + 127 : kSign);
    if (value != value) code = kNan, sign = kType == Type::e2m1 ? 0 : sign;
    return (code | (sign & kSign)) & 0xff;
  }
};

// The code is an f32's exponent, except that 0 is 2^-127, and that 255 is NaN, which infinity times zero gives. Float
// instructions make both exceptions, as the integer units are busy with the codes that this scales.
SG_DEVICE float from_e8m0(u32 bits) {
  const float power = greatest(magnitude_of(as_float(bits << 23)), 0x1p-127f);
  return fma(power, 0.0f, power);
}

// For a type that f32 holds exactly, and i32. Bits above the element's are ignored.
template <Type kType>
SG_DEVICE float to_float(u32 bits) {
  constexpr u32 kMask = ~0u >> (32 - bits_of(kType)), kFlip = is_signed(kType) ? kMask / 2 + 1 : 0;
  if constexpr (kType == Type::f32) return as_float(bits);
  else if constexpr (kType == Type::f16) return from_f16(bits);
  else if constexpr (kType == Type::bf16) return as_float(bits << 16);
  else if constexpr (is_small_float(kType)) return Small<kType>::decode(bits);
  else if constexpr (kType == Type::e8m0) return from_e8m0(bits);
  else if constexpr (kType == Type::boolean) return (bits & 0xff) != 0;
  else if constexpr (kType == Type::i32) return int(bits);
  // The bits 0x4b000000 + n are the float 2^23 + n.
  else return as_float((bits & kMask) ^ (0x4b000000 | kFlip)) - float(0x800000 + kFlip);
}

// For a float type of at most 32 bits: to nearest, ties to even. E8M0 takes the magnitude, and rounds it up.
template <Type kType, bool kSaturate = true>
SG_DEVICE u32 from_float(float value) {
  if constexpr (kType == Type::f32) return as_bits(value);
  else if constexpr (size_of(kType) == 2) return to_half<kType>(value);
  else if constexpr (is_small_float(kType)) return Small<kType>::template encode<kSaturate>(value);
  else {
    const u32 magnitude = as_bits(value) & 0x7fffffff, code = magnitude <= 1 << 22 ? 0 : (magnitude + 0x7fffff) >> 23;
    return value != value || (!kSaturate && (magnitude < 1 << 22 || code > 254)) ? 255 : min(code, 254);
  }
}

template <Type kType>
SG_DEVICE float load_as_float(const u8* p) {
  if constexpr (kType == Type::f64) return load<double>(p);
  else return to_float<kType>(load<Word<size_of(kType)>>(p));
}

// Elements side by side in registers.
template <u32 kSize, u32 kCount>
struct Elements {
  static constexpr u32 kBytes = kSize * kCount;
  Vector words = {};

  SG_DEVICE Word<kSize> get(u32 i) const {
    if constexpr (kSize == 8) return words.word[2 * i] | u64(words.word[2 * i + 1]) << 32;
    else return words.word[i * kSize / 4] >> i * kSize % 4 * 8;
  }

  // Each element is set once.
  SG_DEVICE void set(u32 i, Word<kSize> bits) {
    words.word[i * kSize / 4] |= u32(bits) << i * kSize % 4 * 8;
    if constexpr (kSize == 8) words.word[2 * i + 1] = bits >> 32;
  }

  SG_DEVICE void load_from(const u8* p) {
    if constexpr (kBytes == 16) words = load<Vector>(p);
    else {
      const u64 bits = load<Word<kBytes>>(p);
      words = {{u32(bits), u32(bits >> 32)}};
    }
  }

  SG_DEVICE void store_to(u8* p) const {
    if constexpr (kBytes == 16) store(p, words);
    else store(p, Word<kBytes>(words.word[0] | u64(words.word[1]) << 32));
  }

  // The first `count` of the elements that lie `stride` bytes apart. The others stay zero.
  SG_DEVICE void gather(const u8* p, i64 stride, int count) {
    SG_UNROLL
    for (int i = 0; i < int(kCount); i++)
      if (i < count) set(i, load<Word<kSize>>(p + i * stride));
  }
};

}  // namespace sg
