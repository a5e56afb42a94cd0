// A warp's ring of activations in shared memory, and the B operands that it yields.
#pragma once

#include "decode/rows.h"

namespace sg {

constexpr u32 kTileTokens = 8;

// A lane's sums, as `mma` lays them out.
template <class C>
using Sums = float[C::kStrips][C::kTokenTiles][4];

// The B operands of a step: for each tile of tokens, a vector to every two matrix instructions.
template <class C>
struct TokenOperands {
  Vector pairs[C::kTokenTiles][C::kStep / 32];

  // Adds `a` times the operand of instruction `index` of the step, for every tile of tokens.
  SG_DEVICE void multiply(float (&sums)[C::kTokenTiles][4], const Vector& a, u32 index) const {
    SG_UNROLL
    for (u32 t = 0; t < C::kTokenTiles; t++) {
      const Vector& b = pairs[t][index / 2];
      mma<C::kX>(sums[t], a, b.word[index % 2 * 2], b.word[index % 2 * 2 + 1]);
    }
  }
};

// The ring is [token][slot], so that it is only as large as M needs.
template <class C>
class TokenRing {
  static constexpr u32 kPasses = C::kTokenTiles * kTileTokens / kRowsPerPass, kSlotBytes = C::kStep * 2;
  static constexpr u32 kTokenPitch = C::kDepth * kSlotBytes;

  const i64 column_stride;
  const int columns_left, tokens_left;
  u32 fill_at[2];
  const u8* rows[kPasses];
  u32 read_at[C::kTokenTiles][2];

 public:
  SG_DEVICE TokenRing(const LinearArgs& args, u32 ring, u32 first_token, u32 tokens, u32 lane)
      : column_stride(C::kXVectors ? 2 : args.x.column_stride),
        columns_left(kept(args.k - column_in_line(lane))),
        tokens_left(kept(tokens - lane / 8)) {
    SG_UNROLL
    for (u32 pass = 0; pass < 2; pass++)
      fill_at[pass] = kept(ring + lane / 8 * kTokenPitch + swizzled(pass * kRowsPerPass + lane / 8, lane % 8));
    SG_UNROLL
    for (u32 pass = 0; pass < kPasses; pass++)
      rows[pass] = kept(row_of(args.x, args.x_axes, first_token + pass * kRowsPerPass + lane / 8) +
                        column_in_line(lane) * column_stride);
    // Tokens past M repeat the last one; their sums are never stored.
    SG_UNROLL
    for (u32 t = 0; t < C::kTokenTiles; t++) {
      const u32 token = min(t * kTileTokens + lane % 8, tokens - 1);
      SG_UNROLL
      for (u32 half = 0; half < 2; half++)
        read_at[t][half] = kept(ring + token * kTokenPitch + swizzled(token, half * 4 + lane / 8));
    }
  }

  SG_DEVICE void fetch(u32 slot, u32 step) const {
    SG_UNROLL
    for (u32 pass = 0; pass < kPasses; pass++)
      copy_lines<C::kStep, C::kXVectors, Source::activation>(
          fill_at[pass % 2] + pass * kRowsPerPass * kTokenPitch + slot * kSlotBytes,
          kept(rows[pass] + step * (C::kStep * column_stride)), column_stride, columns_left - step * C::kStep,
          int(pass * kRowsPerPass) < tokens_left);
  }

  SG_DEVICE TokenOperands<C> read(u32 slot) const {
    TokenOperands<C> x;
    SG_UNROLL
    for (u32 t = 0; t < C::kTokenTiles; t++) {
      SG_UNROLL
      for (u32 i = 0; i < C::kStep / 32; i++)
        x.pairs[t][i] = load_matrices(read_at[t][i % 2] + slot * kSlotBytes + i / 2 * kLineBytes);
    }
    return x;
  }
};

}  // namespace sg
