// From f32 sums to the output: the one place where a result is rounded.
#pragma once

#include "gemm/config.h"

namespace sg {

// Replaces the kCount values that `at` refers to. With the branches outside the loops, their instructions overlap.
template <u32 kCount, class At>
SG_DEVICE void activate(const LinearArgs& args, At at) {
  const Activation activation = args.activation;
  if (activation == Activation::relu || activation == Activation::relu2) {
    SG_UNROLL
    for (u32 i = 0; i < kCount; i++) {
      const float positive = greatest(at(i), 0.0f);
      at(i) = activation == Activation::relu ? positive : positive * positive;
    }
  } else if (activation == Activation::gelu) {
    SG_UNROLL
    for (u32 i = 0; i < kCount; i++) at(i) = 0.5f * at(i) * complementary_erf(at(i) * -0.70710678f);
  } else if (activation != Activation::none) {
    // Each of the others is x · sigmoid(x · (a + b x²)). For GELU that is 1 + tanh(u) in a form that does not cancel.
    const bool is_gelu = activation == Activation::gelu_tanh;
    SG_UNROLL
    for (u32 i = 0; i < kCount; i++) {
      const float x = least(at(i), args.swiglu.limit);
      at(i) = quotient(x, 1.0f + exponential(-x * (is_gelu ? fma(x * x, 0.071354816f, 1.5957691f) : args.swiglu.alpha)));
    }
  }
}

SG_DEVICE float scaled(float sum, float weight_scale, float x_scale) { return sum * weight_scale * x_scale; }

// Multiplies a gate that has been activated by its partner.
SG_DEVICE float gated(const Swiglu& swiglu, float gate, float up) {
  return gate * (least(greatest(up, -swiglu.limit), swiglu.limit) + swiglu.beta);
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
                          At at, i64 offset = 0) {
  if (!matrix.data) return;
  const i64 stride = kApart * matrix.column_stride;
  const u8* from[kTokens];
  SG_UNROLL
  for (u32 t = 0; t < kTokens; t++) from[t] = row_of(matrix, axes, tokens[t]) + offset + first * matrix.column_stride;
  if (matrix.type == Type::bf16) add_values<Type::bf16, kCount>(from, stride, count, at);
  else if (matrix.type == Type::f16) add_values<Type::f16, kCount>(from, stride, count, at);
  else add_values<Type::f32, kCount>(from, stride, count, at);
}

// Adds an expert's bias, which starts `offset` bytes in, to a term that already has the router's weight.
template <u32 kCount>
SG_DEVICE void add_weighted_bias(const Matrix& bias, i64 offset, float weight, u32 first, int count, float (&term)[kCount]) {
  if (!bias.data) return;
  float values[kCount] = {};
  const Matrix row = {bias.data + offset, 0, bias.column_stride, bias.type, 0};
  add_matrix<1, kCount>(row, RowAxes{}, {0}, first, count, [&](u32 i) -> float& { return values[i]; });
  SG_UNROLL
  for (u32 i = 0; i < kCount; i++) term[i] = fma(weight, values[i], term[i]);
}

template <Type kType, u32 kCount>
SG_DEVICE void store_rounded(u8* out, i64 stride, int count, const float (&sums)[kCount]) {
  SG_UNROLL
  for (int i = 0; i < int(kCount); i++) {
    if (i >= count) break;
    store(out + i * stride, Word<size_of(kType)>(from_float<kType>(sums[i])));
  }
}

// Rounds and stores results of a token from column `first` on, as far as its row reaches.
template <class C, u32 kCount>
SG_DEVICE void store_results(const LinearArgs& args, u32 token, u32 first, const float (&results)[kCount]) {
  const i64 stride = args.out.column_stride;
  const int count = outputs<C>(args) - first;
  u8* out = token_row<C>(args.out, args.out_axes, token) + first * stride;
  if constexpr (size_of(C::kByteOut) == 1) store_rounded<C::kByteOut>(out, stride, count, results);
  else if (args.out.type == Type::bf16) store_rounded<Type::bf16>(out, stride, count, results);
  else if (args.out.type == Type::f16) store_rounded<Type::f16>(out, stride, count, results);
  else store_rounded<Type::f32>(out, stride, count, results);
}

// Rounds two values to f16 or bf16.
SG_DEVICE u32 to_pair(Type type, float low, float high) {
  return type == Type::f16 ? to_halves<Type::f16>(low, high) : to_halves<Type::bf16>(low, high);
}

// One of two such values.
SG_DEVICE float from_pair(Type type, u32 pair, u32 i) {
  return type == Type::f16 ? to_float<Type::f16>(pair >> 16 * i) : to_float<Type::bf16>(pair >> 16 * i);
}

SG_DEVICE float weight_scale_of(const LinearArgs& args, u32 expert, u32 row) {
  return args.weight_scale.at(args.weight_scale.values.data + expert * args.weight_scale.values.row_stride, row);
}

// A kernel may multiply a row's weights by this, so that their sum does not overflow before a tiny `weight_scale`.
SG_DEVICE float shrink_for(float weight_scale) { return magnitude_of(weight_scale) < 0x1p-30f ? 0x1p-30f : 1.0f; }

// The sums of some consecutive outputs: those of the gate, and then those of the rows that it multiplies.
template <class C, u32 kCount>
using Run = float[kParts<C>][kCount];

// Sorts a run that was read at the places that `run_at` gives.
template <class C>
SG_DEVICE void separate_parts(Run<C, 4>& run) {
  if constexpr (C::kInterleaved) {
    const float rows[8] = {run[0][0], run[0][1], run[0][2], run[0][3], run[1][0], run[1][1], run[1][2], run[1][3]};
    SG_UNROLL
    for (u32 i = 0; i < 8; i++) run[i % 2][i / 2] = rows[i];
  }
}

// Finishes kCount outputs of a token: every kApart-th from column `first` on, as far as the result reaches.
// With kSharedBias the bias is read once, so every token must have the same.
template <class C, u32 kCount, bool kSharedBias, u32 kApart = 1>
class Epilogue {
  // The rows of the weight from one of these outputs to the next.
  static constexpr u32 kRowsApart = C::kInterleaved ? 2 * kApart : kApart;
  // A call on experts has no scale for its result.
  static constexpr bool kScalesOut = C::kScaled && C::kForm == Form::plain;

  const LinearArgs& args;
  const u32 expert, first;
  const int count;
  Run<C, kCount> weight_scales, bias;
  float out_scale;

  SG_DEVICE u32 first_row(u32 part) const { return C::kInterleaved ? 2 * first + part : first + part * outputs<C>(args); }

  SG_DEVICE void add_bias(u32 token, u32 part, float (&sums)[kCount]) const {
    const auto at = [&](u32 i) -> float& { return sums[i]; };
    if constexpr (C::kForm == Form::plain) {
      add_matrix<kRowsApart, kCount>(args.bias, args.bias_axes, {token}, first_row(part), count, at);
    } else if constexpr (C::kForm != Form::summed) {
      // An expert's tokens share its bias. A sum over experts weighs each bias first.
      const Matrix row = {args.bias.data, 0, args.bias.column_stride, args.bias.type, 0};
      add_matrix<kRowsApart, kCount>(row, RowAxes{}, {0}, first_row(part), count, at, expert * args.experts.bias_stride);
    }
  }

 public:
  SG_DEVICE Epilogue(const LinearArgs& args, u32 expert, u32 first)
      : args(args), expert(expert), first(first), count(int(outputs<C>(args) - first + kApart - 1) / int(kApart)) {
    if constexpr (kScalesOut) out_scale = args.out_scale.at(args.out_scale.values.data, 0);
    SG_UNROLL
    for (u32 part = 0; part < kParts<C>; part++) {
      SG_UNROLL
      for (u32 i = 0; i < kCount; i++) {
        const u32 row = min(first_row(part) + i * kRowsApart, args.n - 1);
        if constexpr (C::kScaled) weight_scales[part][i] = weight_scale_of(args, expert, row);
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

  // The scale of the token's row of x, times the router's weight where that multiplies its products.
  SG_DEVICE float scale_of(u32 token) const {
    if constexpr (!C::kScaled) return 1;
    const ExpertArgs& experts = args.experts;
    const auto row = [&] { return token_row<C>(args.x_scale.values, args.x_scale_axes, x_row_of<C>(args, token)); };
    const float scale = args.x_group ? 1 : args.x_scale.at(row(), 0);
    if constexpr (C::kForm == Form::pairs) return scale * experts.routing.weight_of(token);
    if (C::kForm == Form::sorted && experts.row_weights) return scale * load<float>(experts.row_weights + u64(token) * 4);
    return scale;
  }

  // Applies the scales of the weight and of x, and adds the bias.
  SG_DEVICE void scale(u32 token, float x_scale, Run<C, kCount>& run) const {
    SG_UNROLL
    for (u32 part = 0; part < kParts<C>; part++) {
      SG_UNROLL
      for (u32 i = 0; i < kCount; i++) {
        if constexpr (C::kScaled) run[part][i] = scaled(run[part][i], weight_scales[part][i], x_scale);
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
    conclude_with(runs, [&] { add_matrix<kApart, kCount>(args.residual, args.residual_axes, tokens, first, count, at); });
  }

  // As `conclude`, for a caller who has the residual at hand, and adds it to the first part of each run.
  template <u32 kTokens, class AddResidual>
  SG_DEVICE void conclude_with(Run<C, kCount> (&runs)[kTokens], AddResidual add_residual) const {
    const auto at = [&](u32 j) -> float& { return runs[j / kCount][0][j % kCount]; };
    if constexpr (C::kFused) {
      activate<kTokens * kCount>(args, at);
      SG_UNROLL
      for (u32 j = 0; j < kTokens * kCount; j++)
        if constexpr (C::kGated) at(j) = gated(args.swiglu, at(j), runs[j / kCount][1][j % kCount]);
      // Of calls on experts, only their sum has a residual.
      if constexpr (C::kForm == Form::plain || C::kForm == Form::summed) add_residual();
    }
    SG_UNROLL
    for (u32 j = 0; j < kTokens * kCount; j++)
      if constexpr (kScalesOut) at(j) *= out_scale;
  }

  SG_DEVICE void finish(u32 token, Run<C, kCount>& run) const {
    finish(token, C::kForm == Form::summed ? 1 : scale_of(token), run);
  }

  SG_DEVICE void finish(u32 token, float x_scale, Run<C, kCount>& run) const {
    static_assert(kApart == 1);
    // The terms of a sum over experts were scaled one by one.
    if constexpr (C::kForm != Form::summed) scale(token, x_scale, run);
    conclude({token}, reinterpret_cast<Run<C, kCount>(&)[1]>(run));
    store_results<C>(args, token, first, run[0]);
  }
};

template <class C, u32 kCount>
SG_DEVICE void finish(const LinearArgs& args, u32 expert, u32 token, u32 first, Run<C, kCount>& run) {
  Epilogue<C, kCount, false>(args, expert, first).finish(token, run);
}

}  // namespace sg
