// Reads any matrix, dense with any strides or quantized, in the lane order of the packed layout.
#pragma once

#include "common/packed.h"

namespace sg {

// A warp reads a patch of 16 rows by 64 columns at a time.
constexpr u32 kPatchColumns = 64;
constexpr u32 kPatchValues = kPatchColumns / 4;

// The column within the patch of value `i` of a lane's row.
SG_DEVICE u32 patch_column(u32 lane, u32 i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; }

// A lane's values in rows quad and quad + 8. Columns past the matrix are zero.
struct Patch {
  float value[2][kPatchValues];
};

// Rows past the matrix repeat its last one.
template <Type kType>
SG_DEVICE Patch read_dense(const Matrix& matrix, const RowAxes& axes, u32 rows, u32 columns, u32 first_row,
                           u32 first_column, u32 lane) {
  Patch patch;
  SG_UNROLL
  for (u32 upper = 0; upper < 2; upper++) {
    const u8* row = row_of(matrix, axes, min(first_row + lane / 4 + 8 * upper, rows - 1));
    SG_UNROLL
    for (u32 i = 0; i < kPatchValues; i++) {
      const u32 column = first_column + patch_column(lane, i);
      patch.value[upper][i] = column < columns ? load_as_float<kType>(row + column * matrix.column_stride) : 0.0f;
    }
  }
  return patch;
}

// a * b, rounded to odd, so that rounding the result to 16 bits is the same as rounding the exact product.
SG_DEVICE float multiply_to_odd(float a, float b) {
  const float product = a * b, error = fma(a, b, -product);
  if (error == 0.0f || as_bits(product) & 1) return product;
  return as_float(as_bits(product) + ((error > 0.0f) == (product > 0.0f) ? 1 : -1));
}

// `index` is strip * groups + group.
template <class F>
SG_DEVICE typename Packed<F>::Group load_group(const LinearArgs& args, u64 index, u32 quad) {
  typename Packed<F>::Group group = {};
  const u64 first_row = index * kStripRows + quad * 2;
  SG_UNROLL
  for (u32 i = 0; i < Packed<F>::kScaleWords; i++)
    group.scales[i] = load_constant<u32>(args.planes.scales + first_row * size_of(F::kScale) + i * 4);
  if constexpr (F::kHasZeros) group.zeros = load_constant<u16>(args.planes.zeros + first_row);
  return group;
}

// With `kToOdd` the values are about to be narrowed. Products with 16-bit scales are exact either way.
template <class F, bool kToOdd>
SG_DEVICE Patch read_packed(const LinearArgs& args, u32 strip, u32 first_column, u32 lane) {
  using P = Packed<F>;
  constexpr u32 kTiles = kPatchColumns / P::kTileColumns;
  // This many consecutive values of a lane are sure to share a group.
  constexpr u32 kRun = F::kGroup % kPatchColumns == 0 ? kPatchValues : F::kGroup % 16 == 0 ? 4 : 1;
  const u8* codes =
      args.weight.data + strip * args.weight.row_stride + u64(first_column / P::kTileColumns) * kTileBytes;
  Vector tiles[kTiles];
  SG_UNROLL
  for (u32 t = 0; t < kTiles; t++) tiles[t] = load_constant<Vector>(codes + t * kTileBytes + lane * sizeof(Vector));

  Patch patch;
  typename P::Group group;
  SG_UNROLL
  for (u32 i = 0; i < kPatchValues; i++) {
    const u32 column = first_column + patch_column(lane, i);
    if (i % kRun == 0) group = load_group<F>(args, u64(strip) * args.groups + P::group_of(args, column), lane / 4);
    SG_UNROLL
    for (u32 upper = 0; upper < 2; upper++) {
      const u32 pair = i / 2 * 2 + upper, word = pair / P::kPairsPerWord;
      const u32 bit = pair % P::kPairsPerWord * F::kBits + i % 2 * 16;
      const u32 code = tiles[word / 4].word[word % 4] >> bit & P::kCodeMask;
      // The bits 0x4b000000 + n are the float 2^23 + n.
      const float integer = as_float(0x4b000000 | code) - as_float(0x4b000000 | group.zero(upper));
      const float scale = group.scale(upper);
      const float value = kToOdd && F::kScale == Type::f32 ? multiply_to_odd(integer, scale) : integer * scale;
      patch.value[upper][i] = column < args.k ? value : 0.0f;
    }
  }
  return patch;
}

// F is a quantized format, or has kBits = 0 and the dense type kDense.
template <class F, bool kToOdd = false>
SG_DEVICE Patch read_weight(const LinearArgs& args, u32 strip, u32 first_column, u32 lane) {
  // A weight has two dimensions, so it never consults the axes.
  if constexpr (F::kBits == 0)
    return read_dense<F::kDense>(args.weight, args.x_axes, args.n, args.k, strip * kStripRows, first_column, lane);
  else return read_packed<F, kToOdd>(args, strip, first_column, lane);
}

}  // namespace sg
