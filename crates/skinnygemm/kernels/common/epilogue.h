// From f32 sums to the output: the one place where a result is rounded.
#pragma once

#include "common/operands.h"

namespace sg {

template <Type kType, u32 kCount>
SG_DEVICE void add_bias(const u8* bias, i64 stride, int count, float (&sums)[kCount]) {
  float values[kCount];
  SG_UNROLL
  for (int i = 0; i < int(kCount); i++) values[i] = i < count ? load_as_float<kType>(bias + i * stride) : 0.0f;
  SG_UNROLL
  for (u32 i = 0; i < kCount; i++) sums[i] += values[i];
}

template <Type kType, u32 kCount>
SG_DEVICE void store_rounded(u8* out, i64 stride, int count, const float (&sums)[kCount]) {
  SG_UNROLL
  for (int i = 0; i < int(kCount); i++) {
    if (i >= count) break;
    if constexpr (kType == Type::f32) store(out + i * stride, sums[i]);
    else store(out + i * stride, to_half<kType>(sums[i]));
  }
}

// Finishes the outputs of `token` from column `first` on, as far as N reaches.
template <u32 kCount>
SG_DEVICE void finish(const LinearArgs& args, u32 token, u32 first, float (&sums)[kCount]) {
  const int count = args.n - first;
  if (args.bias.data) {
    const i64 stride = args.bias.column_stride;
    const u8* bias = row_of(args.bias, args.bias_axes, token) + first * stride;
    if (args.bias.type == Type::bf16) add_bias<Type::bf16>(bias, stride, count, sums);
    else if (args.bias.type == Type::f16) add_bias<Type::f16>(bias, stride, count, sums);
    else add_bias<Type::f32>(bias, stride, count, sums);
  }
  const i64 stride = args.out.column_stride;
  u8* out = row_of(args.out, args.out_axes, token) + first * stride;
  if (args.out.type == Type::bf16) store_rounded<Type::bf16>(out, stride, count, sums);
  else if (args.out.type == Type::f16) store_rounded<Type::f16>(out, stride, count, sums);
  else store_rounded<Type::f32>(out, stride, count, sums);
}

}  // namespace sg
