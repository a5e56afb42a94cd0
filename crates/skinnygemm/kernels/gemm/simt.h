// The kernel for any types and strides, which multiplies in f32. Its smallest work tiles are the `generic` kernel.
//
// In each step a warp multiplies a patch of the weight by every token. C::kStripWarps warps take the patches of a strip
// in turn, and the order of summation depends on that number alone.
#pragma once

#include "epilogue/epilogue.h"
#include "pipeline/scheduler.h"
#ifdef SG_AMD
#include "pipeline/amd/simt_loader.h"
#else
#include "pipeline/simt_loader.h"
#endif

namespace sg {

#ifdef SG_AMD
using amd::SimtLoader;
#endif

template <class C>
class SimtTile {
  using S = typename C::Smem;
  static constexpr u32 kThreads = SimtStep<C>::kThreads, kStrips = C::kWarps / C::kStripWarps;
  static constexpr u32 kRows = kStrips * kStripRows, kTogether = SimtLoader<C>::kTokensTogether;

  const LinearArgs& args;
  const u32 first_output, first_token, tokens, expert, thread, lane, own_strip, own_patch;

  static SG_DEVICE float& total(u32 part, u32 token, u32 row) {
    return shared<float>(shared_memory() + S::Totals::at(part, token, row));
  }

  static SG_DEVICE float& partial(u32 share, u32 token, u32 row) {
    return shared<float>(shared_memory() + S::Partials::at(share, token, row));
  }

  SG_DEVICE void multiply(u32 strip, float (&sums)[C::kTileTokens][2]) const {
    if (args.k == 0) return;
    SimtLoader<C> loader(args, first_token, expert, strip, own_patch);
    SG_NO_UNROLL
    for (u32 first_column = 0; first_column < args.k; first_column += SimtStep<C>::kColumns) {
      const Patch patch = loader.take(first_column);
      loader.sync();
      SG_UNROLL
      for (u32 start = 0; start < C::kTileTokens; start += kTogether) {
        SG_UNROLL
        for (u32 first = 0; first < kPatchValues; first += 4) {
          SG_UNROLL
          for (u32 i = 0; i < kTogether; i++) {
            float(&own)[2] = sums[start + i];
            const auto x = loader.read_x(start + i, own_patch * kPatchColumns + lane % 4 * 4, first * 4);
            SG_UNROLL
            for (u32 j = 0; j < 8; j++)
              own[j % 2] = fma(patch.value[j % 2][first + j / 2], as_float(x.word[j / 2]), own[j % 2]);
          }
        }
        SG_UNROLL
        for (u32 i = 0; i < kTogether; i++) loader.finish(sums[start + i]);
      }
      loader.sync();
    }
  }

  // Adds up the lanes' shares of the sums. The block's first row is the total `first_place`, which wraps around if it
  // comes before them.
  SG_DEVICE void reduce(const float (&sums)[C::kTileTokens][2], u32 part, u32 first_place) const {
    SG_UNROLL
    for (u32 first = 0; first < C::kTileTokens; first += C::kChunkTokens) {
      SG_UNROLL
      for (u32 j = 0; j < 2 * C::kChunkTokens; j++)
        partial(own_patch * 4 + lane % 4, j / 2, own_strip * kStripRows + lane / 4 + j % 2 * 8) =
            sums[first + j / 2][j % 2];
      sync_block();
      SG_NO_UNROLL
      for (u32 i = thread; i < C::kChunkTokens * kRows; i += kThreads) {
        float sum = 0;
        for (u32 share = 0; share < 4 * C::kStripWarps; share++) sum += partial(share, i / kRows, i % kRows);
        if (first_place + i % kRows < kRows) total(part, first + i / kRows, first_place + i % kRows) = sum;
      }
      sync_block();
    }
  }

 public:
  SG_DEVICE SimtTile(const LinearArgs& args, WorkTile<C> tile)
      : args(args),
        first_output(tile.first_output()),
        first_token(tile.first_token),
        tokens(tile.tokens(args)),
        expert(tile.expert),
        thread(thread_index()),
        lane(thread % kLanes),
        own_strip(thread / kLanes / C::kStripWarps),
        own_patch(thread / kLanes % C::kStripWarps) {}

  SG_DEVICE void compute() const {
    const u32 rows = min(outputs<C>(args) - first_output, kRows);
    SG_NO_UNROLL
    for (u32 part = 0; part < kParts<C>; part++) {
      // The rows that a gate multiplies may start within a strip, and then take a second pass.
      const u32 first_row = C::kInterleaved ? 2 * first_output + part * kRows : first_output + part * outputs<C>(args);
      SG_NO_UNROLL
      for (u32 strip = first_row / kStripRows; strip * kStripRows < first_row + rows; strip += kStrips) {
        float sums[C::kTileTokens][2] = {};
        multiply(strip + own_strip, sums);
        reduce(sums, part, strip * kStripRows - first_row);
        if constexpr (kHalves<C> == 1) break;
      }
    }
    SG_NO_UNROLL
    for (u32 i = thread; i < C::kTileTokens * kRows; i += kThreads) {
      if (i % kRows >= rows || i / kRows >= tokens) continue;
      Run<C, 1> totals;
      SG_UNROLL
      for (u32 part = 0; part < kParts<C>; part++) {
        const u32 place = C::kInterleaved ? i % kRows * 2 + part : part * kRows + i % kRows;
        totals[part][0] = total(place / kRows, i / kRows, place % kRows);
      }
      Epilogue<C, 1, false> epilogue(args, expert, first_output + i % kRows);
      if constexpr (C::kShrinks) epilogue.undo_shrinking();
      epilogue.finish(first_token + i / kRows, totals);
    }
  }
};

template <class C>
SG_DEVICE void simt(const GemmArgs& args) {
  grid_dependency_wait();
  SG_NO_UNROLL
  for (TileScheduler<C> scheduler(args); scheduler.is_live(); scheduler.advance())
    SimtTile<C>(args.linear, scheduler.tile()).compute();
}

}  // namespace sg
