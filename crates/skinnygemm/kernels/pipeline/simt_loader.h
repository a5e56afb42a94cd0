// How the SIMT kernel gets a step on NVIDIA's GPUs. It loads each when it needs it, and other warps fill the wait.
#pragma once

#include "epilogue/epilogue.h"
#include "pipeline/simt_step.h"
#include "pipeline/x_row.h"

namespace sg {

template <class C>
class SimtLoader {
  using Step = SimtStep<C>;
  static constexpr u32 kRun = Step::kRun;
  // A thread widens columns of one token.
  static constexpr u32 kPerToken = Step::kThreads / C::kTileTokens, kWidened = divide_up(Step::kColumns, kPerToken);
  static constexpr u32 kAtOnce = min(kWidened, C::kXGroup ? 2u : 8u);

  const LinearArgs& args;
  const u32 first_token, expert, strip, own_patch, thread = thread_index(), lane = thread % kLanes;

  // Rows past N repeat the last one.
  SG_DEVICE Patch read_rows(u32 first_column) const {
    constexpr u32 kSize = size_of(C::kCode);
    const i64 stride = C::kWeightVectors ? kSize : args.weight.column_stride;
    Patch patch;
    SG_UNROLL
    for (u32 j = 0; j < 2 * kPatchValues / kRun; j++) {
      const u32 row = min(strip * kStripRows + lane / 4 + j % 2 * 8, args.n - 1);
      const u32 column = first_column + (j / 2 * 4 + lane % 4) * kRun;
      const u8* from = args.weight.data + row * args.weight.row_stride + expert * args.experts.weight_stride;
      Elements<kSize, kRun> elements;
      if constexpr (C::kWeightVectors) {
        from += (column < args.k ? column : 0) * stride;
        elements.words = C::kOwned ? load_constant<Vector>(from) : load<Vector>(from);
      } else {
        SG_UNROLL
        for (u32 i = 0; i < kRun; i++) elements.set(i, load<Word<kSize>>(from + min(column + i, args.k - 1) * stride));
      }
      SG_UNROLL
      for (u32 i = 0; i < kRun; i++) {
        const bool exists = column + (C::kWeightVectors ? 0 : i) < args.k;
        patch.value[j % 2][j / 2 * kRun + i] = exists ? to_float<C::kCode>(elements.get(i)) : 0.0f;
      }
    }
    return patch;
  }

  SG_DEVICE Patch read_patch(u32 first_column) const {
    if (first_column >= args.k || strip * kStripRows >= args.n) return {};
    Patch patch;
    if constexpr (C::kElement == Element::dense) patch = read_rows(first_column);
    else patch = read_packed<C, false>(args, strips_of_experts<C>(args, expert) + strip, first_column, lane);
    SG_UNROLL
    for (u32 upper = 0; C::kShrinks && upper < 2; upper++) {
      const u32 row = min(strip * kStripRows + lane / 4 + upper * 8, args.n - 1);
      const float shrink = shrink_for(weight_scale_of(args, expert, row));
      for (float& value : patch.value[upper]) value *= shrink;
    }
    return patch;
  }

  // The thread's columns of a step of x go in batches, of which `first` is the first column within the step.
  SG_DEVICE void load_x(float (&values)[kAtOnce], u32 first_column, u32 first) const {
    const XRow<C> x = XRow<C>::of(args, first_token + thread / kPerToken);
    SG_UNROLL
    for (u32 i = 0; i < kAtOnce; i++) values[i] = x.at(args, min(first_column + first + i * kPerToken, args.k - 1));
  }

  SG_DEVICE void store_x(const float (&values)[kAtOnce], u32 first_column, u32 first) const {
    SG_UNROLL
    for (u32 i = 0; i < kAtOnce; i++) {
      const u32 column = first + i * kPerToken, at = C::Smem::X::at(0, thread / kPerToken, Step::place(column));
      if (Step::kColumns >= kPerToken || column < Step::kColumns)
        shared<float>(shared_memory() + at) = first_column + column < args.k ? values[i] : 0.0f;
    }
  }

 public:
  // The tokens whose multiply-adds take turns.
  static constexpr u32 kTokensTogether = 1;

  // The warp has patch `own_patch` of each step of a strip.
  SG_DEVICE SimtLoader(const LinearArgs& args, u32 first_token, u32 expert, u32 strip, u32 own_patch)
      : args(args), first_token(first_token), expert(expert), strip(strip), own_patch(own_patch) {}

  // Stores the thread's share of the step's x, and gives the warp's patch.
  SG_DEVICE Patch take(u32 first_column) const {
    // Where one batch is all of x, the weight is read while that is on its way.
    float values[kAtOnce];
    if constexpr (kAtOnce == kWidened) load_x(values, first_column, thread % kPerToken);
    const Patch patch = read_patch(first_column + own_patch * kPatchColumns);
    if constexpr (kAtOnce == kWidened) store_x(values, first_column, thread % kPerToken);
    SG_NO_UNROLL
    for (u32 first = thread % kPerToken; kAtOnce < kWidened && first < Step::kColumns; first += kAtOnce * kPerToken)
      load_x(values, first_column, first), store_x(values, first_column, first);
    return patch;
  }

  static SG_DEVICE void sync() { sync_block(); }

  // Is called when a token's sums have all their terms of the step.
  static SG_DEVICE void finish(float (&)[2]) {}

  // The four values of a token from a place of the step on. They lie `first` past the lane's `own`.
  static SG_DEVICE Vector read_x(u32 token, u32 own, u32 first) {
    return shared<Vector>(shared_memory() + C::Smem::X::at(0, token, own + first));
  }
};

}  // namespace sg
