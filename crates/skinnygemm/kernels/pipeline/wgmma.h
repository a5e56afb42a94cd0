// Products that a group of four warps runs in the background, on a ring of x that starts shared memory.
#pragma once

#include "pipeline/scheduler.h"

namespace sg {

// A stage of that ring has a box for each line of a step, and a box has that line of every token.
template <class C>
struct RingOfX {
  static constexpr u32 kTokens = C::kTokenFragments * kFragmentTokens, kLineColumns = kLineBytes / size_of(C::kX);
  static constexpr u32 kLines = C::kStep / kLineColumns, kBoxBytes = kTokens * kLineBytes;
  static constexpr u32 kStageBytes = kLines * kBoxBytes;

  static SG_DEVICE u32 stage(u32 index) { return shared_memory() + index * kStageBytes; }

  static SG_DEVICE void fill(u32 index, const TensorMap& map, u32 step, u32 first_token, u32 gate) {
    SG_UNROLL
    for (u32 line = 0; line < kLines; line++)
      tma_load(stage(index) + line * kBoxBytes, map, step * C::kStep + line * kLineColumns, first_token, gate);
  }
};

template <class C>
struct Wgmma {
  using X = RingOfX<C>;

  template <u32 kCount, u32 kBatch>
  static SG_DEVICE void pin_operands(Vector (&a)[kCount][kBatch]) {
    SG_UNROLL
    for (u32 j = 0; j < kCount * kBatch * 4; j++) pin(a[j / 4 / kBatch][j / 4 % kBatch].word[j % 4]);
  }

  // A batch is the slices from `first` on, of kCount strips.
  template <Type kA, class Sum, u32 kCount, u32 kBatch>
  static SG_DEVICE void start_in(u32 stage, Sum (&sums)[kCount][C::kTokenFragments][4], Vector (&a)[kCount][kBatch],
                                 u32 first, bool adds) {
    const u32 x = wgmma_descriptor(shared_memory()) + stage * (X::kStageBytes / 16);
    pin_operands(a);
    wgmma_fence();
    SG_UNROLL
    for (u32 i = 0; i < kBatch; i++) {
      const u32 b = x + (first + i) / 4 * (X::kBoxBytes / 16) + (first + i) % 4 * 2;
      SG_UNROLL
      for (u32 s = 0; s < kCount; s++) wgmma<kA, C::kX>(sums[s], a[s][i], b, adds || i > 0);
    }
    wgmma_commit();
  }

  // Waits for all batches but the newest.
  static SG_DEVICE void catch_up() { wgmma_wait<1>(); }

  // Waits for these sums, which are in none of the newest kPending batches.
  template <u32 kPending = 0, class Sum, u32 kCount>
  static SG_DEVICE void settle(Sum (&sums)[kCount][C::kTokenFragments][4]) {
    wgmma_wait<kPending>();
    SG_UNROLL
    for (u32 i = 0; i < kCount * C::kTokenFragments * 4; i++)
      pin(sums[i / 4 / C::kTokenFragments][i / 4 % C::kTokenFragments][i % 4]);
  }
};

}  // namespace sg
