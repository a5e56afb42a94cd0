// A warp's ring of row-major 16-bit weights in shared memory, and their product with a step of tokens.
#pragma once

#include "common/packed.h"
#include "decode/tokens.h"

namespace sg {

template <class C>
class DenseRing {
  static constexpr u32 kRows = C::kStrips * kStripRows, kRowBytes = C::kStep * 2;
  static constexpr Source kSource = C::kOwned ? Source::owned : Source::borrowed;
  static_assert(C::kWeightSlotBytes == kRows * kRowBytes);

  const i64 pass_stride;
  const u8* const first;
  const u32 ring, lane;
  const int columns_left, rows_left;

 public:
  SG_DEVICE DenseRing(const LinearArgs& args, u32 ring, u32 first_strip, u32 lane)
      : pass_stride(kRowsPerPass * args.weight.row_stride),
        first(kept(args.weight.data + (first_strip * kStripRows + lane / 8) * args.weight.row_stride +
                   column_in_line(lane) * 2)),
        ring(ring),
        lane(lane),
        columns_left(args.k - column_in_line(lane)),
        rows_left(args.n - first_strip * kStripRows - lane / 8) {}

  // Rows past N are left as they are; their sums are never stored.
  SG_DEVICE void fetch(u32 slot, u32 step) const {
    const u8* from = first + u64(step) * kRowBytes;
    const u32 to = ring + slot * C::kWeightSlotBytes + lane / 8 * kRowBytes;
    SG_UNROLL
    for (int row = 0; row < int(kRows); row += kRowsPerPass, from = kept(from + pass_stride))
      copy_lines<C::kStep, C::kWeightVectors, kSource>(to + row * kRowBytes + swizzled(row % 8 + lane / 8, lane % 8),
                                                       from, 2, columns_left - step * C::kStep, row < rows_left);
  }

  SG_DEVICE void multiply(u32 slot, const TokenOperands<C>& x, Sums<C>& sums) const {
    SG_UNROLL
    for (u32 i = 0; i < C::kStep / 16; i++) {
      const u32 column = i / 4 * kLineBytes + swizzled(lane % 8, i % 4 * 2 + lane / 16);
      SG_UNROLL
      for (u32 s = 0; s < C::kStrips; s++) {
        const u32 row = ring + slot * C::kWeightSlotBytes + (s * kStripRows + lane % 16) * kRowBytes;
        x.multiply(sums[s], load_matrices(row + column), i);
      }
    }
  }
};

}  // namespace sg
