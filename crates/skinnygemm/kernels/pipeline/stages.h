// The ring of a fed block: where a stage has its step of x and of the weight, and who may touch it when.
#pragma once

#include "format/packed.h"
#include "pipeline/wgmma.h"

namespace sg {

// Mirrors `gpu::args::FedArgs`. The rows of a packed weight's maps are strips, and their elements have 8 bytes.
// Of the places in shared memory, `tile` has only those of x's scales and of the sums.
struct FedArgs {
  TensorMap weight_map, scales_map, zeros_map, out_map;
  TileArgs tile;
};

// A stage has a slot in the ring of x, and one in that of the weight. The latter has a box for each part of a gate, and
// each of those the weights, then the scales, then the zero points.
template <class C>
struct Stages {
  static constexpr u32 kPartStrips = C::kWarps * C::kStrips / kParts<C>;
  static constexpr u32 kScalesAt = kPartStrips * C::kStripBytes;
  static constexpr u32 kZerosAt = kScalesAt + divide_up(kPartStrips * C::kScaleBytes, kLineBytes) * kLineBytes;
  static constexpr u32 kPartBytes = kZerosAt + divide_up(kPartStrips * C::kZeroBytes, kLineBytes) * kLineBytes;
  // What the copy engine brings to a stage.
  static constexpr u32 kBytes =
      RingOfX<C>::kStageBytes + C::kWarps * C::kStrips * (C::kStripBytes + C::kScaleBytes + C::kZeroBytes);
  static_assert(C::kWeightSlotBytes == kParts<C> * kPartBytes);

  static SG_DEVICE u32 weight(u32 stage, u32 part) {
    return RingOfX<C>::stage(C::kStages) + stage * C::kWeightSlotBytes + part * kPartBytes;
  }

  // One gate says that the stage is full, and one that all the warps are done with it.
  static SG_DEVICE u32 full(u32 stage) { return shared_memory() + C::kGatesAt + stage * 16; }
  static SG_DEVICE u32 empty(u32 stage) { return full(stage) + 8; }

  static SG_DEVICE void await(PipelineState<C::kStages> place) { mbarrier_wait(full(place.index), place.phase); }

  // For a whole warp.
  static SG_DEVICE void release(u32 stage, u32 lane) {
    sync_warp();
    if (lane == 0) mbarrier_arrive(empty(stage));
  }
};

// The jobs of a block. One that splits K with others has a single job.
template <class C>
class TileScheduler {
  const TileArgs& args;
  u32 index;

 public:
  const u32 rank;

  SG_DEVICE explicit TileScheduler(const TileArgs& args)
      : args(args),
        index(C::kMostSplit == 1 ? block_x() : block_x() / args.split),
        rank(C::kMostSplit == 1 ? 0 : block_x() - index * args.split) {}

  SG_DEVICE bool is_live() const { return index < args.row_tiles * args.token_tiles; }
  SG_DEVICE bool is_first() const { return index < grid_x(); }
  SG_DEVICE void advance() { index = C::kMostSplit == 1 ? index + grid_x() : ~0u; }
  SG_DEVICE WorkTile<C> job() const { return WorkTile<C>(args, index); }
  SG_DEVICE Cursor<C> steps() const { return Cursor<C>(args, rank); }
};

}  // namespace sg
