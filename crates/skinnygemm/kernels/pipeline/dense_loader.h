// A warp's ring of row-major weights of one or two bytes in shared memory.
#pragma once

#include "format/packed.h"
#include "pipeline/rows.h"

namespace sg {

template <class C>
class DenseLoader {
  static constexpr u32 kSize = size_of(C::kDense), kRows = C::kStrips * kStripRows, kRowBytes = C::kStep * kSize;
  static constexpr Source kSource = C::kOwned ? Source::owned : Source::borrowed;

  // Rows that follow one another in the weight.
  static constexpr u32 kPieces = C::kGated ? C::kStrips : 1, kPieceRows = kRows / kPieces;

  const i64 pass_stride, column_stride;
  const u32 ring, lane;
  const int columns_left;
  const u8* first[kPieces];
  int rows_left[kPieces];

 public:
  // One strip of one slot. Its operands are those of `products.h`.
  struct Strip {
    static constexpr Type kType = C::kBytes ? C::kDense : C::kHalf;
    u32 address, lane;

    struct Span {
      static constexpr bool kHasScale = false, kHasOffset = false, kHasZero = false;

      SG_DEVICE float scale(u32) const { return 1; }
    };

    SG_DEVICE Span span(u32) const { return {}; }

    // The operand of 32 bytes of each row, as they are.
    SG_DEVICE Vector as_stored(u32 index) const {
      const u32 column = index / 4 * kLineBytes + swizzled(lane % 8, index % 4 * 2 + lane / 16);
      return ldmatrix(address + lane % 16 * kRowBytes + column);
    }

    SG_DEVICE Vector operand(Span, u32 index) const {
      if constexpr (kSize == 2 || C::kBytes) {
        return as_stored(index);
      } else {
        const u32 at = address + lane / 4 * kRowBytes + swizzled(lane / 4, index);
        const u32 rows[2] = {read_bytes(at, lane), read_bytes(at + 8 * kRowBytes, lane)};
        Vector a;
        SG_UNROLL
        for (u32 i = 0; i < 4; i++) a.word[i] = widen_pair<C::kDense, C::kHalf>(rows[i % 2], i / 2);
        return a;
      }
    }
  };

  // Its bytes are in the order of the columns, so it serves the tile kernel too.
  using Slices = Strip;

  SG_DEVICE DenseLoader(const LinearArgs& args, u32 ring, u32 first_strip, u32 lane)
      : pass_stride(kRowsPerPass * args.weight.row_stride),
        column_stride(C::kWeightVectors ? kSize : args.weight.column_stride),
        ring(ring),
        lane(lane),
        columns_left(args.k - column_in_line(lane, kSize)) {
    static_assert(C::kWeightSlotBytes == kRows * kRowBytes);
    SG_UNROLL
    for (u32 piece = 0; piece < kPieces; piece++) {
      const u32 row = first_row_of<C>(args, first_strip + piece) + lane / 8;
      first[piece] = kept(args.weight.data + row * args.weight.row_stride + column_in_line(lane, kSize) * column_stride);
      rows_left[piece] = args.n - row;
    }
  }

  // Rows past N are left as they are; their sums are never stored.
  SG_DEVICE void fetch(u32 slot, u32 step) const {
    SG_UNROLL
    for (u32 piece = 0; piece < kPieces; piece++) {
      const u8* from = first[piece] + step * (C::kStep * column_stride);
      const u32 to = ring + slot * C::kWeightSlotBytes + (piece * kPieceRows + lane / 8) * kRowBytes;
      SG_UNROLL
      for (int row = 0; row < int(kPieceRows); row += kRowsPerPass, from = kept(from + pass_stride))
        copy_lines<kSize, C::kStep, C::kWeightVectors, kSource>(
            to + row * kRowBytes + swizzled(row % 8 + lane / 8, lane % 8), from, column_stride,
            columns_left - step * C::kStep, row < rows_left[piece]);
    }
  }

  SG_DEVICE Slices slices(u32 slot, u32 s) const { return strip(slot, s); }

  SG_DEVICE Strip strip(u32 slot, u32 s) const {
    return {ring + slot * C::kWeightSlotBytes + s * kStripRows * kRowBytes, lane};
  }
};

}  // namespace sg
