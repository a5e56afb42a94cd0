// From any element to any other with one rounding, by way of a C++ type that holds it exactly.
#pragma once

#include "common/numbers.h"

namespace sg {

template <Type kType>
constexpr i128 kHighest = (i128(1) << (bits_of(kType) - is_signed(kType) - (kType == Type::i128))) - 1;

template <Type kType>
constexpr i128 kLowest = is_signed(kType) ? -kHighest<kType> - 1 : 0;

// The value of an element, as a float, a double, or an integer.
template <Type kType>
SG_DEVICE auto to_value(Word<size_of(kType)> bits) {
  constexpr u32 kSpare = 64 - bits_of(kType);
  if constexpr (kType == Type::f64) return as_double(bits);
  else if constexpr (is_float(kType)) return to_float<kType>(bits);
  else if constexpr (kType == Type::boolean) return int(bits != 0);
  else if constexpr (is_signed(kType)) return Either<size_of(kType) == 8, i64, int>(i64(u64(bits) << kSpare) >> kSpare);
  else return Either<size_of(kType) >= 4, u64, int>(u64(bits) << kSpare >> kSpare);
}

// A value in f32, rounded to odd, so that rounding it again to fewer bits is like rounding once.
SG_DEVICE float to_odd(float value) { return value; }

SG_DEVICE float to_odd(double value) {
  const float nearest = value;
  const double had = value < 0 ? -value : value, has = as_float(as_bits(nearest) & 0x7fffffff);
  return as_float((as_bits(nearest) - (has > had)) | (has > had || has < had));
}

template <class Integer>
SG_DEVICE float to_odd(Integer value) {
  using Unsigned = Either<sizeof(Integer) == 16, unsigned __int128, u64>;
  const bool is_negative = value < 1 && value != 0;
  Unsigned magnitude = is_negative ? Unsigned(0) - Unsigned(value) : Unsigned(value);
  if (magnitude >> 24 == 0) return int(value);
  // The bits that a double has no room for leave a trace in its last place.
  double factor = is_negative ? -1 : 1;
  for (; magnitude >> 53; factor *= 2048) magnitude = magnitude >> 11 | (magnitude % 2048 != 0);
  return to_odd(double(u64(magnitude)) * factor);
}

// A float goes to an integer toward zero and clamped, with NaN as 0. An integer wraps around.
template <Type kType, bool kSaturate, class Value>
SG_DEVICE Word<size_of(kType)> from_value(Value value) {
  constexpr u32 kSpare = 64 - bits_of(kType);
  if constexpr (kType == Type::boolean) return value != 0;
  else if constexpr (kType == Type::f64) return as_bits(double(value));
  else if constexpr (kType == Type::f32) return as_bits(float(value));
  else if constexpr (is_float(kType)) return from_float<kType, kSaturate>(to_odd(value));
  else if constexpr (Value(0.5) == 0)
    return is_signed(kType) ? i64(u64(value) << kSpare) >> kSpare : u64(value) << kSpare >> kSpare;
  else {
    using Integer = Either<is_signed(kType), Either<size_of(kType) == 8, i64, int>, Word<max(size_of(kType), 4)>>;
    constexpr Integer kLow = kLowest<kType>, kHigh = kHighest<kType>;
    // A float holds these ends, so no branch is needed.
    if constexpr (sizeof(Value) == 4 && size_of(kType) <= 2) return int(clamp(value != value ? 0 : value, kLow, kHigh));
    else return value != value ? 0 : value <= Value(kLow) ? kLow : value >= Value(kHigh) ? kHigh : Integer(value);
  }
}

}  // namespace sg
