// Loads and stores of the float types, and small integer helpers.
#pragma once

#include "arch/arch.h"

namespace sg {

SG_DEVICE constexpr u32 min(u32 a, u32 b) { return a < b ? a : b; }
SG_DEVICE constexpr u32 max(u32 a, u32 b) { return a > b ? a : b; }
SG_DEVICE constexpr u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }
SG_DEVICE constexpr u32 size_of(Type type) { return type == Type::f32 ? 4 : 2; }

template <Type kType>
SG_DEVICE float from_half(u16 bits) {
  if constexpr (kType == Type::f16) return from_f16(bits);
  else return as_float(u32(bits) << 16);
}

template <Type kType>
SG_DEVICE float load_as_float(const u8* p) {
  if constexpr (kType == Type::f32) return load<float>(p);
  else return from_half<kType>(load<u16>(p));
}

// The first `count` (up to 8) of the 16-bit values that lie `stride` bytes apart, then zeros.
SG_DEVICE Vector gather_halves(const u8* p, i64 stride, int count) {
  Vector v = {};
  SG_UNROLL
  for (int i = 0; i < 8; i++)
    if (i < count) v.word[i / 2] |= u32(load<u16>(p + i * stride)) << i % 2 * 16;
  return v;
}

}  // namespace sg
