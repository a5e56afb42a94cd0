// The GPU layout of quantized weights, as `weight::layout` writes it.
//
// A strip is 16 rows. A tile is 512 bytes of a strip: one vector for each lane, holding that lane's share of the
// A operands of consecutive matrix instructions. A word holds 16 / bits pairs of codes, the first of each pair in its
// low half and the second in its high half:
//
//   int4:  bit 31 [3' 2' 1' 0' | 3 2 1 0] bit 0        pair p of a lane is word p % 4 of operand p / 4
//   int8:  bit 31 [  1'    0'  |  1   0 ] bit 0
//
// Scales and zero points are [strip][group][quad][2], for rows quad and quad + 8.
#pragma once

#include "common/operands.h"

namespace sg {

constexpr u32 kStripRows = 16;
constexpr u32 kTileBytes = kLanes * sizeof(Vector);

// F supplies kBits, kGroup (0 where a row has one scale), kScale and kHasZeros.
template <class F>
struct Packed {
  static constexpr u32 kTileColumns = kTileBytes * 8 / F::kBits / kStripRows;
  static constexpr u32 kPairsPerWord = 16 / F::kBits;
  static constexpr u32 kCodeMask = (1u << F::kBits) - 1;
  static constexpr u32 kMiddleCode = 1u << (F::kBits - 1);
  static constexpr u32 kScaleWords = size_of(F::kScale) / 2;

  // The scales and zero points of a lane's two rows, as stored.
  struct Group {
    u32 scales[kScaleWords];
    u16 zeros;

    SG_DEVICE float scale(u32 upper) const {
      if constexpr (F::kScale == Type::f32) return as_float(scales[upper]);
      else return from_half<F::kScale>(scales[0] >> 16 * upper);
    }

    SG_DEVICE u32 zero(u32 upper) const { return F::kHasZeros ? zeros >> 8 * upper & 0xff : kMiddleCode; }
  };

  // Padding past K belongs to the last group.
  static SG_DEVICE u32 group_of(const LinearArgs& args, u32 column) {
    if constexpr (F::kGroup == 0) return 0;
    else return min(column / F::kGroup, args.groups - 1);
  }
};

}  // namespace sg
