// Moves a step of 16-bit rows into shared memory: eight lanes to a 128-byte line, so four rows to a pass.
#pragma once

#include "common/operands.h"

namespace sg {

constexpr u32 kRowsPerPass = 4;
constexpr u32 kLineBytes = 128, kLineColumns = kLineBytes / 2;

// The first column of a lane's vector in each line.
SG_DEVICE u32 column_in_line(u32 lane) { return lane % 8 * 8; }

// Where vector `index` of a line of `row` lies within that line in shared memory. Permuting by the row puts any eight
// rows in different banks. Padding would too, but copies to lines that are not aligned run at half the speed.
SG_DEVICE u32 swizzled(u32 row, u32 index) { return (index ^ row % 8) * sizeof(Vector); }

// If `wanted`, copies a lane's vector of each line of a step. The row has `left` columns from `from` on, and zeros
// stand for those past it. Unless the row is whole vectors, side by side, it goes element by element.
template <u32 kColumns, bool kVectors, Source kSource>
SG_DEVICE void copy_lines(u32 to, const u8* from, i64 column_stride, int left, bool wanted) {
  SG_UNROLL
  for (int column = 0; column < int(kColumns); column += kLineColumns) {
    if constexpr (kVectors) copy_async<kSource>(to + column * 2, from + column * 2, wanted, column < left);
    else if (wanted)
      shared<Vector>(to + column * 2) = gather_halves(from + column * column_stride, column_stride, left - column);
  }
}

}  // namespace sg
