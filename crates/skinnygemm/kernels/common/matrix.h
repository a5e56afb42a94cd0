// An operand as rows and columns. These structs mirror `gpu::args`; strides are in bytes.
#pragma once

#include "common/numbers.h"

namespace sg {

constexpr u32 kMostRowAxes = 8;

struct Matrix {
  u8* data;
  i64 row_stride, column_stride;
  Type type;
  // How many axes of the matching `RowAxes` place the rows; 0 where `row_stride` does.
  u32 row_axes;
};

// Leading dimensions that no single stride describes, innermost first.
struct RowAxes {
  u32 size[kMostRowAxes];
  i64 stride[kMostRowAxes];
};

SG_DEVICE u8* row_of(const Matrix& matrix, const RowAxes& axes, u32 row) {
  if (matrix.row_axes == 0) return matrix.data + row * matrix.row_stride;
  u8* p = matrix.data;
  SG_NO_UNROLL
  for (u32 i = 0; i < matrix.row_axes; i++) {
    p += row % axes.size[i] * axes.stride[i];
    row /= axes.size[i];
  }
  return p;
}

// A multiplier: an element of `values`, or `number` where that has no data.
struct Factor {
  Matrix values;
  float number;
  u32 padding;

  SG_DEVICE float at(const u8* row, u32 column) const {
    if (!values.data) return number;
    const u8* p = row + column * values.column_stride;
    return values.type == Type::f32    ? load_as_float<Type::f32>(p)
           : values.type == Type::bf16 ? load_as_float<Type::bf16>(p)
           : values.type == Type::f16  ? load_as_float<Type::f16>(p)
                                       : load_as_float<Type::e8m0>(p);
  }
};

}  // namespace sg
