// The skinny kernel's epilogue for the usual call. It gives the bits of `Epilogue`, in straight code whose loads are
// all under way before the sums are ready: with few tokens, each branch and each wait at the end shows in the kernel's
// time.
//
// The result, the bias and the residual are of the type C::kHalf, in aligned runs of four, and the tokens share their
// bias. Each scale is f32. One stride leads from row to row.
#pragma once

#include "epilogue/epilogue.h"

namespace sg {

template <class C>
class UsualEpilogue {
  // The terms of a sum over experts have had their scales and biases. Only that sum and a plain call have a residual.
  static constexpr bool kHasBias = C::kForm != Form::summed, kScales = C::kScaled && kHasBias;
  static constexpr bool kHasResidual = C::kFused && C::kForm != Form::pairs,
                        kScalesOut = kScales && C::kForm == Form::plain;

  u8* out;
  u64 bias[kParts<C>], residual;
  float weight_scales[kParts<C>][4], x_scale, out_scale;

  // The first of the four rows of the weight that `run_at` places for a part.
  static SG_DEVICE u32 first_row(const LinearArgs& args, u32 first, u32 part) {
    return C::kInterleaved ? 2 * first + 4 * part : first + part * outputs<C>(args);
  }

  static SG_DEVICE i64 bias_at(const LinearArgs& args, u32 expert, u32 row) {
    return (C::kForm == Form::pairs ? expert * args.experts.bias_stride : 0) + row * i64(2);
  }

  static SG_DEVICE i64 scale_at(const LinearArgs& args, u32 expert, u32 row) {
    const Matrix& scales = args.weight_scale.values;
    return (C::kForm == Form::pairs ? expert * scales.row_stride : 0) + row * scales.column_stride;
  }

  static SG_DEVICE float value(u64 run, u32 i) { return to_float<C::kHalf>(run >> 16 * i); }

  // Adding what stands for a missing addend, -0, changes no sum.
  static SG_DEVICE u64 addend(const Matrix& matrix, i64 offset) {
    return matrix.data ? load<u64>(matrix.data + offset) : 0x8000800080008000;
  }

  static SG_DEVICE float factor(const Factor& it, i64 offset) {
    return it.values.data ? load<float>(it.values.data + offset) : it.number;
  }

 public:
  // Asks for what comes from DRAM, as the weight does.
  static SG_DEVICE void prefetch_operands(const LinearArgs& args, u32 expert, u32 first) {
    const u8* scales = args.weight_scale.values.data;
    SG_UNROLL
    for (u32 part = 0; part < kParts<C>; part++) {
      if (args.bias.data) prefetch(args.bias.data + bias_at(args, expert, first_row(args, first, part)));
      if (kScales && scales) prefetch(scales + scale_at(args, expert, first_row(args, first, part)));
    }
  }

  // For four outputs of a token, from `first` on.
  SG_DEVICE void load_operands(const LinearArgs& args, u32 expert, u32 token, u32 first) {
    out = args.out.data + token * args.out.row_stride + first * i64(2);
    if constexpr (kHasResidual) residual = addend(args.residual, token * args.residual.row_stride + first * i64(2));
    SG_UNROLL
    for (u32 part = 0; kHasBias && part < kParts<C>; part++) {
      const u32 row = first_row(args, first, part);
      bias[part] = addend(args.bias, bias_at(args, expert, row));
      SG_UNROLL
      for (u32 i = 0; kScales && i < 4; i++)
        weight_scales[part][i] = factor(args.weight_scale, scale_at(args, expert, row + i));
    }
    if constexpr (kScales)
      x_scale = C::kXGroup ? 1 : factor(args.x_scale, x_row_of<C>(args, token) * args.x_scale.values.row_stride);
    if constexpr (kScales && C::kForm == Form::pairs) x_scale *= args.experts.routing.weight_of(token);
    if constexpr (kScalesOut) out_scale = factor(args.out_scale, 0);
  }

  SG_DEVICE void set_x_scale(float scale) { x_scale = scale; }

  SG_DEVICE void finish(const LinearArgs& args, Run<C, 4>& run) const {
    SG_UNROLL
    for (u32 j = 0; kHasBias && j < 4 * kParts<C>; j++) {
      float& sum = run[j / 4][j % 4];
      if constexpr (kScales) sum = scaled(sum, weight_scales[j / 4][j % 4], x_scale);
      sum += value(bias[j / 4], j % 4);
    }
    separate_parts<C>(run);
    float(&results)[4] = run[0];
    if constexpr (C::kFused && C::kForm != Form::summed) activate<4>(args, [&](u32 i) -> float& { return results[i]; });
    SG_UNROLL
    for (u32 i = 0; i < 4; i++) {
      if constexpr (C::kGated) results[i] = gated(args.swiglu, results[i], run[1][i]);
      if constexpr (kHasResidual) results[i] += value(residual, i);
      if constexpr (kScalesOut) results[i] *= out_scale;
    }
    store(out, to_halves<C::kHalf>(results[0], results[1]) | u64(to_halves<C::kHalf>(results[2], results[3])) << 32);
  }
};

}  // namespace sg
