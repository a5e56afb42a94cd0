// Hopper's way to the products: the copy engine brings x, and groups of four warps multiply it in the background.
#pragma once

#include "pipeline/wgmma.h"

namespace sg {

// Each stage of the ring has a gate that says it is full, and one that says every warp is done with it. The warps take
// turns to refill a stage, two steps after they used it, by when the others are most likely done with it too.
template <class C>
class GroupEngine : public Wgmma<C> {
  const TileArgs& args;
  const u32 gates, warp, lane;
  PipelineState<C::kStages> used, filled;
  // `previous` is the gate to arrive at once the last step's products are done, or 0.
  u32 filler = 0, previous = 0, first_token = 0;
  Cursor<C> next;

  SG_DEVICE u32 full(u32 stage) const { return gates + stage * 16; }
  SG_DEVICE u32 empty(u32 stage) const { return full(stage) + 8; }

 public:
  SG_DEVICE GroupEngine(const TileArgs& args, u32 warp, u32 lane, Cursor<C> start)
      : args(args), gates(warp_uniform(shared_memory() + args.gates_at)), warp(warp), lane(lane), next(start) {}

  SG_DEVICE void open() const {
    if (warp == 0 && elect_one()) mbarrier_init<C::kStages>(full(0), 1);
    if (warp == 1 && elect_one()) mbarrier_init<C::kStages>(empty(0), C::kWarps);
    if (warp == 2 && elect_one()) prefetch_tensor_map(args.x_map);
    sync_block();
  }

  SG_DEVICE void begin(u32 token, Cursor<C> start) {
    first_token = token;
    next = start;
    SG_NO_UNROLL
    for (u32 i = 0; i < C::kStages - 2; i++) refill();
  }

  SG_DEVICE void refill() {
    if (!next.is_live()) return;
    if (warp == filler) {
      mbarrier_wait(empty(filled.index), filled.phase ^ 1);
      if (elect_one()) {
        mbarrier_arrive_expect_tx(full(filled.index), RingOfX<C>::kStageBytes);
        RingOfX<C>::fill(filled.index, args.x_map, next.step, first_token, full(filled.index));
      }
      sync_warp();
    }
    // The groups take turns too.
    filler = filler + 4 < C::kWarps ? filler + 4 : (filler + 1) % 4;
    filled.advance();
    next.advance();
  }

  // It has no use for the warp's own copies.
  SG_DEVICE void fetch(u32) {}

  SG_DEVICE void acquire() const { mbarrier_wait(full(used.index), used.phase); }

  template <Type kA, class Sum, u32 kBatch>
  SG_DEVICE void start(Sum (&sums)[C::kStrips][C::kTokenFragments][4], Vector (&a)[C::kStrips][kBatch], u32 first,
                       bool adds) const {
    Wgmma<C>::template start_in<kA>(used.index, sums, a, first, adds);
  }

  // The products of the previous step are done.
  SG_DEVICE void release() const {
    sync_warp();
    if (previous && lane == 0) mbarrier_arrive(previous);
  }

  SG_DEVICE void advance() {
    previous = empty(used.index);
    used.advance();
  }
};

}  // namespace sg
