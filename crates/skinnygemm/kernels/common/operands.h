// The arguments of the linear kernels. These structs mirror `gpu::args`; strides are in bytes.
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

// The planes of a quantized `Weight` beside its codes (see `weight::layout`).
struct Planes {
  const u8* scales;
  const u8* zeros;
};

// What every call reads comes first, to share cache lines. For a quantized weight, `weight.data` is the codes and
// `weight.row_stride` the distance between strips.
struct LinearArgs {
  u32 m, n, k, groups;
  Planes planes;
  Matrix weight, x, out, bias;
  RowAxes x_axes, out_axes, bias_axes;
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

}  // namespace sg
