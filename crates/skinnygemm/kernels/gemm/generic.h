// The kernel for any types and strides: f32 multiply-adds, a strip of rows and a few tokens at a time.
#pragma once

#include "epilogue/epilogue.h"
#include "format/reader.h"

namespace sg {

// A thread's share of the sums of a strip. K is split over the warps, and over the four lanes of each quad.
template <class C>
SG_DEVICE void multiply_strip(const LinearArgs& args, u32 strip, u32 first_token, float (&sums)[C::kTokens][2]) {
  const u32 lane = thread_index() % kLanes, warp = thread_index() / kLanes;
  const u8 *x[C::kTokens], *scales[C::kTokens];
  SG_UNROLL
  for (u32 t = 0; t < C::kTokens; t++) {
    x[t] = row_of(args.x, args.x_axes, min(first_token + t, args.m - 1));
    if constexpr (C::kXGroup > 0) scales[t] = args.x_scale.row(args.x_scale_axes, min(first_token + t, args.m - 1));
  }

  for (u32 first = warp * kPatchColumns; first < args.k; first += C::kWarps * kPatchColumns) {
    Patch patch = read_weight<C>(args, strip, first, lane);
    SG_UNROLL
    for (u32 upper = 0; C::kShrinks && upper < 2; upper++) {
      const u32 row = min(strip * kStripRows + lane / 4 + upper * 8, args.n - 1);
      const float shrink = shrink_for(args.weight_scale.at(args.weight_scale.values.data, row));
      for (float& value : patch.value[upper]) value *= shrink;
    }
    SG_UNROLL
    for (u32 i = 0; i < kPatchValues; i++) {
      const u32 column = first + patch_column(lane, i);
      SG_UNROLL
      for (u32 t = 0; t < C::kTokens; t++) {
        float value = column < args.k ? load_as_float<C::kX>(x[t] + column * args.x.column_stride) : 0.0f;
        if constexpr (C::kXGroup > 0) value *= args.x_scale.at(scales[t], min(column, args.k - 1) / C::kXGroup);
        sums[t][0] = fma(patch.value[0][i], value, sums[t][0]);
        sums[t][1] = fma(patch.value[1][i], value, sums[t][1]);
      }
    }
  }
}

// C supplies the weight's format, the epilogue's constants, kX, kXGroup, kWarps, kTokens, and kShrinks for a tiny
// global scale.
template <class C>
SG_DEVICE void generic(const LinearArgs& args) {
  const u32 thread = thread_index(), quad = thread % kLanes / 4, token = thread / kStripRows;
  const u32 token_tiles = divide_up(args.m, C::kTokens), own_share = thread / kLanes * 4 + thread % 4;
  const u64 jobs = u64(divide_up(outputs<C>(args), kStripRows)) * token_tiles;
  const auto partial = [](u32 share, u32 token, u32 row) -> float& {
    return shared<float>(shared_memory() + ((share * C::kTokens + token) * kStripRows + row) * sizeof(float));
  };
  grid_dependency_wait();

  for (u64 job = block_x(); job < jobs; job += grid_x()) {
    const u32 first_output = job / token_tiles * kStripRows, first_token = job % token_tiles * C::kTokens;
    Run<C, 1> totals = {};
    SG_UNROLL
    for (u32 part = 0; part < kParts<C>; part++) {
      // The rows that a gate multiplies may start within a strip.
      const u32 first_row = first_output + part * outputs<C>(args), row = first_row + thread % kStripRows;
      const u32 last_strip = min(first_row + kStripRows - 1, args.n - 1) / kStripRows;
      SG_NO_UNROLL
      for (u32 strip = first_row / kStripRows; strip <= last_strip; strip++) {
        float sums[C::kTokens][2] = {};
        multiply_strip<C>(args, strip, first_token, sums);
        SG_UNROLL
        for (u32 i = 0; i < 2 * C::kTokens; i++) partial(own_share, i / 2, quad + i % 2 * 8) = sums[i / 2][i % 2];
        sync_block();
        if (token < C::kTokens && row / kStripRows == strip)
          for (u32 share = 0; share < C::kWarps * 4; share++) totals[part][0] += partial(share, token, row % kStripRows);
        sync_block();
      }
    }
    if (token >= C::kTokens || first_token + token >= args.m) continue;
    Epilogue<C, 1, false> epilogue(args, first_output + thread % kStripRows);
    if constexpr (C::kShrinks) epilogue.undo_shrinking();
    epilogue.finish(first_token + token, totals);
  }
}

}  // namespace sg
