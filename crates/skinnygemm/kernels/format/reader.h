// Reads any matrix, dense with any strides or quantized, in the lane order of the packed layout.
#pragma once

#include "format/packed.h"
#ifdef SG_AMD
#include "format/amd/packed.h"
#endif

namespace sg {

// A warp reads a patch of 16 rows by 64 columns at a time.
constexpr u32 kPatchColumns = 64;
constexpr u32 kPatchValues = kPatchColumns / 4;

// The neighbouring columns that the packed layout keeps together. The four lanes of a quad take such runs in turn.
constexpr u32 kPatchRun = kIsa == Isa::nvidia ? 2 : 4;

// The column within the patch of value `i` of a lane's row.
SG_DEVICE u32 patch_column(u32 lane, u32 i) {
  return i / kPatchRun * (4 * kPatchRun) + lane % 4 * kPatchRun + i % kPatchRun;
}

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

#ifndef SG_AMD
// A lane's codes of a patch.
template <class F>
class PatchCodes {
  using P = Packed<F>;
  static constexpr u32 kTiles = kPatchColumns / P::kTileColumns;

  CodeTile<F> tiles[kTiles];

 public:
  SG_DEVICE PatchCodes(const LinearArgs& args, u32 strip, u32 first_column, u32 lane) {
    const u8* codes =
        args.weight.data + strip * args.weight.row_stride + u64(first_column / P::kTileColumns) * P::kTileBytes;
    SG_UNROLL
    for (u32 t = 0; t < kTiles; t++) {
      if constexpr (P::kIsFolded) {
        u32 folded[P::kLaneWords];
        SG_UNROLL
        for (u32 j = 0; j < P::kLaneWords; j++) folded[j] = load_constant<u32>(codes + (j * kLanes + lane) * 4);
        tiles[t].unfold(folded);
      } else {
        tiles[t].take(load_constant<Vector>(codes + t * P::kTileBytes + lane * sizeof(Vector)));
      }
    }
    const u8* high =
        args.more.high + strip * args.more.high_pitch + u64(first_column / P::kTileColumns) * P::kHighTileBytes;
    SG_UNROLL
    for (int bit = 0; bit < int(P::kHighBits); bit++)
      tiles[0].high[bit] = load_constant<u32>(high + (bit * kLanes + lane) * 4);
  }

  SG_DEVICE u32 at(u32 upper, u32 i) const {
    const u32 pair = i / 2 * 2 + upper, word = pair / P::kPairsPerWord;
    return tiles[word / 4].codes(word % 4, pair % P::kPairsPerWord * P::kWordBits + i % 2 * 16, 1);
  }
};
#else
// In AMD's layout, each slice has a quartet for the lane.
template <class F>
class PatchCodes {
  using Share = amd::Share<F>;
  static constexpr u32 kSlices = kPatchColumns / 16, kShareSlices = min(Share::kTileColumns / 16, kSlices);
  // On CDNA a share may have two patches. On RDNA it has the quartets of several lanes of a quad.
  static constexpr u32 kPatches = divide_up(Share::kTileColumns, kPatchColumns), kQuadLanes = Share::kRun / kPatchRun;

  // Which of those are the lane's own.
  u32 choice;
  Share shares[2][kSlices / kShareSlices];

 public:
  PatchCodes() = default;

  SG_DEVICE PatchCodes(const LinearArgs& args, u32 strip, u32 first_column, u32 lane)
      : choice(first_column / kPatchColumns % kPatches + lane % kQuadLanes) {
    SG_UNROLL
    for (u32 j = 0; j < 2 * kSlices; j += kShareSlices) {
      const u32 upper = j / kSlices, first = first_column + j % kSlices * 16 + lane % 4 * kPatchRun;
      const u64 number = Share::number_of(lane / 4 + 8 * upper, first);
      shares[upper][j % kSlices / kShareSlices] =
          Share::template load<true>(args.weight.data + strip * args.weight.row_stride + number * Share::kBytes,
                                     args.more.high + strip * args.more.high_pitch + number * Share::kHighBytes);
    }
  }

  // Waits for the loads here.
  SG_DEVICE void arrive() {
    SG_UNROLL
    for (u32 j = 0; j < 2 * kSlices / kShareSlices; j++) {
      amd::await(shares[j % 2][j / 2].low);
      if constexpr (Share::kHighBytes > 0) amd::await(shares[j % 2][j / 2].high);
    }
  }

  SG_DEVICE u32 quartet(u32 upper, u32 slice) const {
    const Share& share = shares[upper][slice / kShareSlices];
    const u32 first = slice % kShareSlices * kQuadLanes;
    u32 codes = share.quartet(first);
    SG_UNROLL
    for (u32 i = 1; i < kPatches * kQuadLanes; i++) {
      // Of a plain selection the compiler would make a branch.
      const u32 other = share.quartet(first + i * (kPatches > 1 ? kSlices : 1));
      codes = amd::permute_bytes(other, codes, choice == i ? 0x07060504 : 0x03020100);
    }
    return codes;
  }

  SG_DEVICE u32 at(u32 upper, u32 i) const { return quartet(upper, i / 4) >> i % 4 * 8 & 0xff; }
};
#endif

// With kCodes, the bits of each value are its code.
template <class F, bool kToOdd, bool kCodes = false>
SG_DEVICE Patch read_packed(const LinearArgs& args, u32 strip, u32 first_column, u32 lane) {
  using P = Packed<F>;
  // This many consecutive values of a lane are sure to share a group.
  constexpr u32 kRun = F::kGroup % kPatchColumns == 0 ? kPatchValues : F::kGroup % 16 == 0 ? 4 : 1;
  const PatchCodes<F> codes(args, strip, first_column, lane);
  Patch patch;
  typename P::Group group;
  SG_UNROLL
  for (u32 i = 0; i < kPatchValues; i++) {
    const u32 column = first_column + patch_column(lane, i);
    if (i % kRun == 0) group = P::load_group(args, strip, P::group_of(args, column), lane / 4);
    SG_UNROLL
    for (u32 upper = 0; upper < 2; upper++) {
      const u32 code = codes.at(upper, i);
      const float steps = value_of<F>(code, group.zero(upper));
      const float value = dequantize<F, kToOdd>(steps, group.scale(upper), group.offset(upper));
      patch.value[upper][i] = column >= args.k ? 0.0f : kCodes ? as_float(code) : value;
    }
  }
  return patch;
}

}  // namespace sg
