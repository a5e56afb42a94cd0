// Multiplies a step of weights by a step of tokens.
//
// A span is a run of columns that shares the scales of the weight and of x. Its products are exact, and are summed in
// f32 or i32 before those scales multiply them. With C::kBytes the operands are bytes, and otherwise 16-bit floats.
#pragma once

#include "pipeline/x_loader.h"

namespace sg {

template <class C>
using Partial = Either<C::kBytes && C::kX == Type::i8, int, float>[C::kTokenFragments][4];

// A slice is the columns of one matrix instruction, and `operand(slice)` its A operand.
template <class C, Type kType, class Operand>
SG_DEVICE void add_span(Partial<C>& partial, const TokenOperands<C>& x, u32 span, Operand operand) {
  constexpr u32 kPerSpan = C::kSpan / (C::kBytes ? 32 : 16);
  SG_UNROLL
  for (u32 i = span * kPerSpan; i < (span + 1) * kPerSpan; i++) {
    const Vector a = operand(i);
    SG_UNROLL
    for (u32 t = 0; t < C::kTokenFragments; t++) {
      if constexpr (C::kBytes) mma_bytes<kType, C::kX>(partial[t], a, x.words[t][2 * i], x.words[t][2 * i + 1]);
      else mma<kType>(partial[t], a, x.words[t][2 * i], x.words[t][2 * i + 1]);
    }
  }
}

// The sums of x over a span, as the product with a weight of ones.
template <class C>
SG_DEVICE void add_tokens(Partial<C>& partial, const TokenOperands<C>& x, u32 span) {
  constexpr Type kType = !C::kBytes ? C::kHalf : C::kX == Type::i8 ? Type::u8 : kE4M3;
  constexpr u32 kOnes = kType == Type::f16    ? 0x3c003c00
                        : kType == Type::bf16 ? 0x3f803f80
                        : kType == Type::u8   ? 0x01010101
                        : kIsFnuz             ? 0x40404040
                                              : 0x38383838;
  add_span<C, kType>(partial, x, span, [](u32) { return Vector{{kOnes, kOnes, kOnes, kOnes}}; });
}

// Adds the sum of a span to its total. `addend` is the weight's offset, and `tokens` the sum of x that it multiplies.
template <class C, class Span>
SG_DEVICE void add_scaled(float& total, float sum, float scale, float x_scale, float addend = 0, float tokens = 0) {
  if constexpr (Span::kHasScale && !Span::kHasOffset && C::kXGroup == 0) {
    total = fma(sum, scale, total);
  } else {
    if constexpr (Span::kHasScale) sum *= scale;
    if constexpr (Span::kHasOffset) sum = fma(tokens, addend, sum);
    total = C::kXGroup ? fma(sum, x_scale, total) : total + sum;
  }
}

template <class C, class Ring>
SG_DEVICE void multiply(const Ring& weights, u32 slot, const TokenOperands<C>& x, Accumulators<C>& sums) {
  using Strip = typename Ring::Strip;
  using Span = typename Strip::Span;
  SG_UNROLL
  for (u32 s = 0; s < C::kStrips; s++) {
    const Strip strip = weights.strip(slot, s);
    SG_UNROLL
    for (u32 index = 0; index < C::kStep / C::kSpan; index++) {
      const Span span = strip.span(index);
      const auto add = [&](Partial<C>& to) {
        add_span<C, Strip::kType>(to, x, index, [&](u32 slice) { return strip.operand(span, slice); });
      };
      if constexpr (!Span::kHasScale && C::kXGroup == 0 && !C::kBytes) {
        add(sums[s]);
      } else {
        Partial<C> partial = {}, tokens = {};
        add(partial);
        if constexpr (Span::kHasOffset || (C::kBytes && Span::kHasZero)) add_tokens<C>(tokens, x, index);
        SG_UNROLL
        for (u32 t = 0; t < C::kTokenFragments; t++) {
          SG_UNROLL
          for (u32 i = 0; i < 4; i++) {
            float sum = partial[t][i], offset = 0;
            if constexpr (C::kBytes && Span::kHasZero) sum = partial[t][i] - span.zero(i / 2) * tokens[t][i];
            if constexpr (Span::kHasOffset) offset = span.offset(i / 2);
            const float x_scale = C::kXGroup ? x.scales[t][index][i % 2] : 1;
            add_scaled<C, Span>(sums[s][t][i], sum, span.scale(i / 2), x_scale, offset, tokens[t][i]);
          }
        }
      }
    }
  }
}

}  // namespace sg
