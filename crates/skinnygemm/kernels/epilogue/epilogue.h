// From f32 sums to the output: the one place where a result is rounded.
#pragma once

#include "gemm/config.h"

namespace sg {

// Replaces the kCount values that `at` refers to. With the branches outside the loops, their instructions overlap.
template <u32 kCount, class At>
SG_DEVICE void activate(Activation activation, At at) {
  if (activation == Activation::relu) {
    SG_UNROLL
    for (u32 i = 0; i < kCount; i++) at(i) = greatest(at(i), 0.0f);
  } else if (activation == Activation::gelu) {
    SG_UNROLL
    for (u32 i = 0; i < kCount; i++) at(i) = 0.5f * at(i) * complementary_erf(at(i) * -0.70710678f);
  } else if (activation != Activation::none) {
    SG_UNROLL
    for (u32 i = 0; i < kCount; i++) {
      // 1 + tanh(u) is 2 / (1 + exp(-2u)), which does not cancel.
      const float x = at(i), exponent = activation == Activation::silu ? x : x * fma(x * x, 0.071354816f, 1.5957691f);
      at(i) = quotient(x, 1.0f + exponential(-exponent));
    }
  }
}

template <Type kType, u32 kCount, u32 kTokens, class At>
SG_DEVICE void add_values(const u8* (&from)[kTokens], i64 stride, int count, At at) {
  float values[kTokens * kCount];
  SG_UNROLL
  for (u32 j = 0; j < kTokens * kCount; j++)
    values[j] = int(j % kCount) < count ? load_as_float<kType>(from[j / kCount] + j % kCount * stride) : 0.0f;
  SG_UNROLL
  for (u32 j = 0; j < kTokens * kCount; j++) at(j) += values[j];
}

// Adds a bias or a residual, if there is one, to the sums that `at` refers to: kCount for each of some tokens.
template <u32 kApart, u32 kCount, u32 kTokens, class At>
SG_DEVICE void add_matrix(const Matrix& matrix, const RowAxes& axes, const u32 (&tokens)[kTokens], u32 first, int count,
                          At at) {
  if (!matrix.data) return;
  const i64 stride = kApart * matrix.column_stride;
  const u8* from[kTokens];
  SG_UNROLL
  for (u32 t = 0; t < kTokens; t++) from[t] = row_of(matrix, axes, tokens[t]) + first * matrix.column_stride;
  if (matrix.type == Type::bf16) add_values<Type::bf16, kCount>(from, stride, count, at);
  else if (matrix.type == Type::f16) add_values<Type::f16, kCount>(from, stride, count, at);
  else add_values<Type::f32, kCount>(from, stride, count, at);
}

template <Type kType, u32 kCount>
SG_DEVICE void store_rounded(u8* out, i64 stride, int count, const float (&sums)[kCount]) {
  SG_UNROLL
  for (int i = 0; i < int(kCount); i++) {
    if (i >= count) break;
    store(out + i * stride, Word<size_of(kType)>(from_float<kType>(sums[i])));
  }
}

// Rounds two values to f16 or bf16.
SG_DEVICE u32 to_pair(Type type, float low, float high) {
  return type == Type::f16 ? to_halves<Type::f16>(low, high) : to_halves<Type::bf16>(low, high);
}

// A kernel may multiply a row's weights by this, so that their sum does not overflow before a tiny `weight_scale`.
SG_DEVICE float shrink_for(float weight_scale) { return magnitude_of(weight_scale) < 0x1p-30f ? 0x1p-30f : 1.0f; }

// The sums of some consecutive outputs: those of the gate, and then those of the rows that it multiplies.
template <class C, u32 kCount>
using Run = float[kParts<C>][kCount];

// Finishes kCount outputs of a token: every kApart-th from column `first` on, as far as the result reaches.
// With kSharedBias the bias is read once, so every token must have the same.
template <class C, u32 kCount, bool kSharedBias, u32 kApart = 1>
class Epilogue {
  const LinearArgs& args;
  const u32 first;
  const int count;
  Run<C, kCount> weight_scales, bias;
  float out_scale;

  SG_DEVICE u32 first_row(u32 part) const { return first + part * outputs<C>(args); }

  SG_DEVICE void add_bias(u32 token, u32 part, float (&sums)[kCount]) const {
    const auto at = [&](u32 i) -> float& { return sums[i]; };
    add_matrix<kApart, kCount>(args.bias, args.bias_axes, {token}, first_row(part), count, at);
  }

 public:
  SG_DEVICE Epilogue(const LinearArgs& args, u32 first)
      : args(args), first(first), count(int(outputs<C>(args) - first + kApart - 1) / int(kApart)) {
    if constexpr (C::kScaled) out_scale = args.out_scale.at(args.out_scale.values.data, 0);
    SG_UNROLL
    for (u32 part = 0; part < kParts<C>; part++) {
      SG_UNROLL
      for (u32 i = 0; i < kCount; i++) {
        const u32 row = min(first_row(part) + i * kApart, args.n - 1);
        if constexpr (C::kScaled) weight_scales[part][i] = args.weight_scale.at(args.weight_scale.values.data, row);
        // Adding this changes no sum.
        bias[part][i] = -0.0f;
      }
      if constexpr (kSharedBias) add_bias(0, part, bias[part]);
    }
  }

  // Makes up for weights that were multiplied by `shrink_for`.
  SG_DEVICE void undo_shrinking() {
    SG_UNROLL
    for (u32 j = 0; j < kParts<C> * kCount; j++) {
      float& scale = weight_scales[j / kCount][j % kCount];
      if (shrink_for(scale) < 1) scale *= 0x1p30f;
    }
  }

  SG_DEVICE float scale_of(u32 token) const {
    return C::kScaled && !args.x_group ? args.x_scale.at(args.x_scale.row(args.x_scale_axes, token), 0) : 1.0f;
  }

  // Applies the scales of the weight and of x, and adds the bias.
  SG_DEVICE void scale(u32 token, float x_scale, Run<C, kCount>& run) const {
    SG_UNROLL
    for (u32 part = 0; part < kParts<C>; part++) {
      SG_UNROLL
      for (u32 i = 0; i < kCount; i++) {
        if constexpr (C::kScaled) run[part][i] = run[part][i] * weight_scales[part][i] * x_scale;
        if constexpr (kSharedBias) run[part][i] += bias[part][i];
      }
      if constexpr (!kSharedBias) add_bias(token, part, run[part]);
    }
  }

  // Follows `scale` with the activation, the residual and the scale of the result, for several tokens at once. It
  // leaves in the first part of each run what is to be rounded.
  template <u32 kTokens>
  SG_DEVICE void conclude(const u32 (&tokens)[kTokens], Run<C, kCount> (&runs)[kTokens]) const {
    const auto at = [&](u32 j) -> float& { return runs[j / kCount][0][j % kCount]; };
    if constexpr (C::kFused) {
      activate<kTokens * kCount>(args.activation, at);
      SG_UNROLL
      for (u32 j = 0; j < kTokens * kCount; j++)
        if constexpr (C::kGated) at(j) *= runs[j / kCount][1][j % kCount];
      add_matrix<kApart, kCount>(args.residual, args.residual_axes, tokens, first, count, at);
    }
    SG_UNROLL
    for (u32 j = 0; j < kTokens * kCount; j++)
      if constexpr (C::kScaled) at(j) *= out_scale;
  }

  SG_DEVICE void finish(u32 token, Run<C, kCount>& run) const {
    static_assert(kApart == 1);
    scale(token, scale_of(token), run);
    conclude({token}, reinterpret_cast<Run<C, kCount>(&)[1]>(run));
    const i64 stride = args.out.column_stride;
    u8* out = row_of(args.out, args.out_axes, token) + first * stride;
    if constexpr (size_of(C::kByteOut) == 1) store_rounded<C::kByteOut>(out, stride, count, run[0]);
    else if (args.out.type == Type::bf16) store_rounded<Type::bf16>(out, stride, count, run[0]);
    else if (args.out.type == Type::f16) store_rounded<Type::f16>(out, stride, count, run[0]);
    else store_rounded<Type::f32>(out, stride, count, run[0]);
  }
};

template <class C, u32 kCount>
SG_DEVICE void finish(const LinearArgs& args, u32 token, u32 first, Run<C, kCount>& run) {
  Epilogue<C, kCount, false>(args, first).finish(token, run);
}

}  // namespace sg
