// A warp's strips of a stage, in the form that the rings of the tile kernel give theirs.
#pragma once

#include "pipeline/dense_loader.h"
#include "pipeline/packed_loader.h"
#include "pipeline/stages.h"

namespace sg {

// Where strip `s` of a warp lies: in which part of a gate, and at which place of that part's box.
template <class C>
struct StripPlace {
  u32 part, index;

  SG_DEVICE StripPlace(u32 warp, u32 s)
      : part((warp * C::kStrips + s) % kParts<C>), index((warp * C::kStrips + s) / kParts<C>) {}
};

template <class C>
class FedRows {
  const u32 warp, lane;

 public:
  using Strip = typename DenseLoader<C>::Strip;
  using Slices = Strip;
  static_assert(C::kStripBytes == kStripRows * kLineBytes);

  SG_DEVICE FedRows(const TileArgs&, u32, u32 warp, u32 lane) : warp(warp), lane(lane) {}

  SG_DEVICE Slices slices(u32 stage, u32 s) const {
    const StripPlace<C> place(warp, s);
    return {Stages<C>::weight(stage, place.part) + place.index * C::kStripBytes, lane};
  }
};

template <class C>
class FedCodes {
  using Group = typename Packed<C>::Group;
  using Codes = typename PackedLoader<C>::Slices;

  const u32 warp, lane;
  // A row that is one group has it in no stage.
  Group whole[C::kStrips];

 public:
  using Strip = typename PackedLoader<C>::Strip;

  struct Slices {
    static constexpr Type kType = Codes::kType;
    Codes codes;
    Group whole;
    u32 scales, zeros;

    SG_DEVICE Dequantizer<C> span(u32 index) const {
      if constexpr (C::kGroup == 0) return Dequantizer<C>(whole);
      constexpr u32 kSpansOfGroup = max(min(u32(C::kGroup), u32(C::kStep)) / C::kSpan, 1u);
      const u32 row = index / kSpansOfGroup * kStripRows;
      Group group = {};
      group.scales.bits = shared<decltype(group.scales.bits)>(scales + row * size_of(C::kScale));
      if constexpr (C::kHasZeros) group.zeros = shared<u16>(zeros + row);
      return Dequantizer<C>(group);
    }

    SG_DEVICE Vector operand(const Dequantizer<C>& span, u32 slice) const { return codes.operand(span, slice); }
  };

  SG_DEVICE FedCodes(const TileArgs& args, u32 first_strip, u32 warp, u32 lane) : warp(warp), lane(lane) {
    SG_UNROLL
    for (u32 s = 0; s < C::kStrips; s++) {
      // Strips past N repeat the last one; their sums are never stored.
      const u32 row = min(first_row_of<C>(args.linear, first_strip + warp * C::kStrips + s), args.linear.n - 1);
      whole[s] = C::kGroup == 0 ? Packed<C>::load_group(args.linear, row / kStripRows, 0, lane / 4) : Group{};
    }
  }

  SG_DEVICE Dequantizer<C> row(u32 s) const { return Dequantizer<C>(whole[s]); }

  SG_DEVICE Slices slices(u32 stage, u32 s) const {
    const StripPlace<C> place(warp, s);
    const u32 box = Stages<C>::weight(stage, place.part), pair = lane / 4 * 2;
    const u32 codes = box + place.index * C::kStripBytes;
    const auto share = [&](u32 owner) { return Codes::at(codes + owner * sizeof(Vector), lane); };
    return {Codes::of(lane, share), whole[s],
            box + Stages<C>::kScalesAt + place.index * C::kScaleBytes + pair * size_of(C::kScale),
            box + Stages<C>::kZerosAt + place.index * C::kZeroBytes + pair};
  }
};

}  // namespace sg
