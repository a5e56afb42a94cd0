// Finds a scale, and turns a value into a code or back.
#pragma once

#include "common/casts.h"

namespace sg {

struct Grid {
  float scale, zero;
};

template <class Float>
SG_DEVICE bool is_finite(Float value) { return value - value == 0; }

// The bits of the least scale with which the largest code reaches a magnitude of `peak`.
template <Type kType>
SG_DEVICE u32 scale_for(float peak, float largest_code) {
  constexpr float kLargest = kType == Type::f16      ? 65504
                             : kType == Type::bf16   ? 0x1.fep127f
                             : kType == Type::e4m3fn ? 448
                             : kType == Type::e8m0   ? 0x1p127f
                                                     : 0x1.fffffep127f;
  const float quotient = peak / largest_code;
  const float scale = quotient == 0 ? 1 : quotient > kLargest && is_finite(quotient) ? kLargest : quotient;
  const u32 nearest = from_float<kType, false>(kType == Type::e8m0 ? greatest(scale, 0x1p-127f) : scale);
  return nearest + (to_float<kType>(nearest) < scale);
}

// Divides by a scale whose reciprocal is known, with no branch. One correction makes the quotient the nearest f32
// (Brisebarre, Muller and Raina, 2004) unless something overflows or underflows. With the scale from 2^-30 to 2^30,
// that happens only to a quotient that is past the range of every code, or rounds to zero in all.
struct Reciprocal {
  float value;

  static SG_DEVICE bool serves(float scale) { return 0x1p-30f <= scale && scale <= 0x1p30f; }

  SG_DEVICE float operator()(float x, float scale) const {
    const float bounded = least(greatest(x, -0x1p60f), 0x1p60f), estimate = bounded * value;
    return fma(-fma(estimate, scale, -bounded), value, estimate);
  }
};

struct Division {
  SG_DEVICE float operator()(float x, float scale) const { return x / scale; }
};

template <class C, class Divide = Division>
SG_DEVICE Word<size_of(C::kOut)> convert_one(Word<size_of(C::kIn)> bits, Grid grid, Divide divide = {}) {
  if constexpr (!C::kQuantizes && !C::kDequantizes) return from_value<C::kOut, C::kSaturate>(to_value<C::kIn>(bits));
  else {
    float value = to_float<C::kIn>(bits);
    if constexpr (C::kQuantizes) {
      value = to_float<C::kQuotient>(from_float<C::kQuotient>(divide(value, grid.scale)));
      if constexpr (is_float(C::kCode)) {
        const u32 code = from_float<C::kCode, C::kSaturate>(C::kHasZeros ? value + grid.zero : value);
        if constexpr (!C::kDequantizes) return code;
        value = to_float<C::kCode>(code);
      } else {
        // Adding 1.5 * 2^23 rounds to the nearest integer, ties to even, and leaves it in the low bits.
        constexpr float kRounder = 3 << 22, kLow = int(kLowest<C::kCode>), kHigh = int(kHighest<C::kCode>);
        value = clamp(value == value ? value : 0.0f, kLow - grid.zero, kHigh - grid.zero) + kRounder;
        if constexpr (C::kHasZeros) value += grid.zero;
        if constexpr (!C::kDequantizes) return as_bits(value);
        value -= kRounder;
      }
    }
    if constexpr (C::kDequantizes) return from_float<C::kOut>((C::kHasZeros ? value - grid.zero : value) * grid.scale);
  }
}

}  // namespace sg
