// Reduces in a fixed tree: a thread's batches in two levels, then the slices of a block, then, in a second launch, the
// segments. A thread's upper level can be of any length, so its sum is compensated.
//
// An item is kWidth elements side by side. They belong to different outputs if kAcross, and otherwise to one.
#pragma once

#include "common/region.h"
#include "common/walk.h"
#include "reduce/fold.h"

namespace sg {

// Mirrors `gpu::args::ReduceArgs`.
struct ReduceArgs {
  const u8* x;
  u8* out;
  // Items of the kept and of the reduced axes, and the reduced items of a segment, which is a row of the grid.
  u64 kept_items, reduced_items, segment_items;
  i64 segment_stride;
  // The values of an output, over all segments.
  u64 count;
  // The factor of a mean of floats. The total of a segment is multiplied by it, and the last total is divided by it.
  double mean_factor;
  float largest_code;
  // A power of two: the threads of a block that share an item of outputs.
  u32 slices;
  Walk<2> kept;
  Walk<1> reduced;
};

// The items that the lower level of a thread's sum takes.
constexpr u32 kItemsPerLevel = 16;

// Bit o of `wanted` says whether the thread is to write its output o.
//
// A mean can be in range where its sum is not. The threads that share such a sum then make it again, with kShrinks.
template <class C, bool kShrinks = false>
SG_DEVICE void reduce(const ReduceArgs& args, u32 wanted = ~0u) {
  using F = Folder<C>;
  using Total = typename F::Total;
  constexpr u32 kThreads = C::kWarps * kLanes, kOutputs = C::kAcross ? C::kWidth : 1;
  constexpr u32 kUnroll = kShrinks ? C::kRetryUnroll : C::kUnroll;
  // Neighbouring threads read neighbouring items.
  const u32 thread = thread_index(), places = kThreads / args.slices, slice_step = C::kAcross ? places : 1;
  const u32 place = C::kAcross ? thread % places : thread / args.slices, slice = thread / slice_step % args.slices;
  const u64 item = u64(block_x()) * places + place, start = block_y() * args.segment_items;
  const bool is_live = item < args.kept_items;
  const u64 end = !is_live                                          ? 0
                  : args.reduced_items < start + args.segment_items ? args.reduced_items
                                                                    : start + args.segment_items;
  i64 at[2] = {};
  if (is_live) args.kept.advance(item, at);
  constexpr bool kWatches = C::kMayOverflow && !kShrinks;
  const u32 flag = shared_memory() + C::Flag::at();
  if (kWatches && thread == 0) shared<u32>(flag) = false;
  if constexpr (!kShrinks) launch_dependents(), grid_dependency_wait();

  Total totals[kOutputs], excess[kOutputs] = {};
  SG_UNROLL
  for (u32 o = 0; o < kOutputs; o++) totals[o] = F::identity();
  for (u64 next = start + slice; next < end;) {
    Total level[kOutputs];
    SG_UNROLL
    for (u32 o = 0; o < kOutputs; o++) level[o] = F::identity();
    SG_NO_UNROLL
    for (u32 batch = 0; batch < kItemsPerLevel / kUnroll && next < end; batch++, next += kUnroll * args.slices) {
      Elements<size_of(C::kIn), C::kWidth> items[kUnroll];
      SG_UNROLL
      for (u32 u = 0; u < kUnroll; u++) {
        const u64 index = next + u * args.slices;
        i64 offset[1] = {at[0]};
        if constexpr (C::kOneAxis) offset[0] += index * args.reduced.axes[0].strides[0];
        else args.reduced.advance(index, offset);
        if (index < end) items[u].load_from(args.x + offset[0]);
      }
      SG_UNROLL
      for (u32 u = 0; u < kUnroll; u++) {
        if (next + u * args.slices >= end) break;
        Total values[C::kWidth];
        SG_UNROLL
        for (u32 i = 0; i < C::kWidth; i++) {
          values[i] = F::value(items[u], i);
          if constexpr (kShrinks) values[i] *= kShrink;
        }
        SG_UNROLL
        for (u32 i = C::kWidth - 1; i >= kOutputs; i--) values[i / 2] = F::fold(values[i / 2], values[i]);
        SG_UNROLL
        for (u32 o = 0; o < kOutputs; o++) level[o] = F::fold(level[o], values[o]);
      }
    }
    SG_UNROLL
    for (u32 o = 0; o < kOutputs; o++) F::fold_carefully(totals[o], excess[o], level[o]);
  }

  const auto cell = [](u32 o, u32 thread) -> Total& {
    return shared<Total>(shared_memory() + C::Cells::at(o, thread));
  };
  for (u32 half = args.slices / 2; half > 0; half /= 2) {
    SG_UNROLL
    for (u32 o = 0; o < kOutputs; o++)
      if (half <= slice && slice < 2 * half) cell(o, thread) = totals[o];
    sync_block();
    SG_UNROLL
    for (u32 o = 0; o < kOutputs; o++)
      if (slice < half) totals[o] = F::fold(totals[o], cell(o, thread + half * slice_step));
  }

  const bool writes = is_live && slice == 0;
  u32 overflowed = 0;
  bool goes_again = false;
  if constexpr (kWatches) {
    SG_UNROLL
    for (u32 o = 0; o < kOutputs; o++) overflowed |= (writes && !is_finite(totals[o])) << o;
    goes_again = overflowed;
    // The barriers of a tree need the whole block to go again.
    if (args.slices > 1) {
      if (overflowed) shared<u32>(flag) = true;
      sync_block();
      goes_again = shared<u32>(flag);
    }
  }
  u8* out = args.out + at[1] + block_y() * args.segment_stride;
  if (writes) {
    SG_UNROLL
    for (u32 o = 0; o < kOutputs; o++)
      if (wanted >> o & 1)
        store(out + o * (args.kept.axes[0].strides[1] / i64(kOutputs)),
              F::template finished<kShrinks>(totals[o], args.count, args.mean_factor, args.largest_code));
  }
  if constexpr (kWatches)
    if (goes_again) reduce<C, true>(args, overflowed);
}

}  // namespace sg
