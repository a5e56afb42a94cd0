// A warp's ring of activations in shared memory, and the B operands that it yields.
#pragma once

#include "pipeline/rows.h"

namespace sg {

constexpr u32 kFragmentTokens = 8;

// A lane's sums, as `mma` lays them out.
template <class C>
using Accumulators = float[C::kStrips][C::kTokenFragments][4];

// The B operands of a step, for each tile of tokens: a word of bytes for every 16 columns, or two of 16-bit floats.
// Where x has groups, there are also the scales of the lane's two tokens for each span.
template <class C>
struct TokenOperands {
  u32 words[C::kTokenFragments][C::kStep / (C::kBytes ? 16 : 8)];
  float scales[C::kTokenFragments][C::kStep / C::kSpan][2];
};

// The ring is [token][slot], so that it is only as large as M needs.
template <class C>
class TokenRing {
  static constexpr u32 kSize = size_of(C::kX), kSlotBytes = C::kStep * kSize, kTokenPitch = C::kDepth * kSlotBytes;
  // Bytes keep their order where those of the weight do.
  static constexpr bool kAsStored = kSize == 2 || (C::kBytes && C::kBits == 0);
  static constexpr u32 kPasses = C::kTokenFragments * kFragmentTokens / kRowsPerPass;

  const LinearArgs& args;
  const i64 column_stride;
  const int columns_left, tokens_left;
  const u32 lane;
  u32 fill_at[2];
  const u8 *rows[kPasses], *scale_rows[C::kTokenFragments][2];
  u32 read_at[C::kTokenFragments][2];

 public:
  SG_DEVICE TokenRing(const LinearArgs& args, u32 ring, u32 first_token, u32 tokens, u32 lane)
      : args(args),
        column_stride(C::kXVectors ? kSize : args.x.column_stride),
        columns_left(kept(args.k - column_in_line(lane, kSize))),
        tokens_left(kept(tokens - lane / 8)),
        lane(lane) {
    SG_UNROLL
    for (u32 pass = 0; pass < 2; pass++)
      fill_at[pass] = kept(ring + lane / 8 * kTokenPitch + swizzled(pass * kRowsPerPass + lane / 8, lane % 8));
    SG_UNROLL
    for (u32 pass = 0; pass < kPasses; pass++)
      rows[pass] = kept(row_of(args.x, args.x_axes, first_token + pass * kRowsPerPass + lane / 8) +
                        column_in_line(lane, kSize) * column_stride);
    // Tokens past M repeat the last one; their sums are never stored.
    SG_UNROLL
    for (u32 t = 0; t < C::kTokenFragments; t++) {
      const u32 token = min(t * kFragmentTokens + (kAsStored ? lane % 8 : lane / 4), tokens - 1);
      SG_UNROLL
      for (u32 half = 0; half < 2; half++) {
        read_at[t][half] = kept(ring + token * kTokenPitch + swizzled(token, kAsStored ? half * 4 + lane / 8 : 0));
        if constexpr (C::kXGroup > 0)
          scale_rows[t][half] =
              args.x_scale.row(args.x_scale_axes, first_token + min(t * kFragmentTokens + lane % 4 * 2 + half, tokens - 1));
      }
    }
  }

  SG_DEVICE void fetch(u32 slot, u32 step) const {
    SG_UNROLL
    for (u32 pass = 0; pass < kPasses; pass++)
      copy_lines<kSize, C::kStep, C::kXVectors, Source::activation>(
          fill_at[pass % 2] + pass * kRowsPerPass * kTokenPitch + slot * kSlotBytes,
          kept(rows[pass] + step * (C::kStep * column_stride)), column_stride, columns_left - step * C::kStep,
          int(pass * kRowsPerPass) < tokens_left);
  }

  // Comes before the wait for the step's copies, so that the two overlap.
  SG_DEVICE void load_scales(u32 step, TokenOperands<C>& x) const {
    if constexpr (C::kXGroup > 0) {
      SG_UNROLL
      for (u32 span = 0; span < C::kStep / C::kSpan; span++) {
        const u32 group = min(step * C::kStep + span * C::kSpan, args.k - 1) / C::kXGroup;
        SG_UNROLL
        for (u32 i = 0; i < 2 * C::kTokenFragments; i++)
          x.scales[i / 2][span][i % 2] = args.x_scale.at(scale_rows[i / 2][i % 2], group);
      }
    }
  }

  SG_DEVICE void read(u32 slot, TokenOperands<C>& x) const {
    SG_UNROLL
    for (u32 t = 0; t < C::kTokenFragments; t++) {
      SG_UNROLL
      for (u32 i = 0; i < kSlotBytes / (kAsStored ? 64 : 16); i++) {
        if constexpr (kAsStored) {
          const Vector operands = ldmatrix(read_at[t][i % 2] + slot * kSlotBytes + i / 2 * kLineBytes);
          SG_UNROLL
          for (u32 j = 0; j < 4; j++) x.words[t][4 * i + j] = operands.word[j];
        } else {
          const u32 bytes = read_bytes((read_at[t][0] ^ i * sizeof(Vector)) + slot * kSlotBytes, lane);
          if constexpr (C::kBytes) x.words[t][i] = bytes;
          else {
            x.words[t][2 * i] = widen_pair<C::kX, C::kHalf>(bytes, 0);
            x.words[t][2 * i + 1] = widen_pair<C::kX, C::kHalf>(bytes, 1);
          }
        }
      }
    }
  }
};

}  // namespace sg
