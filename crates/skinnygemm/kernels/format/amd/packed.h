// Where the codes of a quantized weight lie on AMD's GPUs, as `weight::shares` writes them.
//
// The weight is the B operand of MFMA and WMMA. So a lane has one row of a strip, and of each slice of 16 columns the
// run that its group of lanes multiplies:
//
//             columns of a slice    0 1 2 3   4 5 6 7   8 9 10 11   12 13 14 15
//   CDNA      lanes                  0..15    16..31     32..47       48..63
//   RDNA 4                               0..15                 16..31
//   RDNA 3                                     0..15, and again 16..31
//
// A share is a lane's codes of consecutive slices, as many as fill four words. A code tile has a share for each lane,
// in the order of the lanes, so a wave loads it with one instruction.
//
// Four consecutive codes are a quartet, and have a byte each. Codes of 8 bits have a word for each quartet. Narrower
// ones have one quartet in the low nibbles of a word, and the next in the high ones. Two or three bits are then folded,
// and a fifth and a sixth have words in a plane of their own, all as on NVIDIA, except that the words of a share are
// adjacent.
#pragma once

#include "format/packed.h"

namespace sg::amd {

constexpr u32 kEachByte = 0x01010101;

template <class F>
struct Share {
  using P = Packed<F>;
  static constexpr u32 kCodes = 128 / P::kWordBits, kQuartets = kCodes / 4, kRun = 16 / kLaneGroups;
  static constexpr u32 kTileColumns = kCodes * kLaneGroups, kTileShares = kStripRows * kLaneGroups;
  // What it has in the plane of codes, and in that of high bits.
  static constexpr u32 kBytes = 4 * P::kLaneWords, kHighBytes = 4 * P::kHighBits;

  Words<P::kLaneWords> low;
  Words<max(P::kHighBits, 1)> high;

  // Which share of its strip has a code.
  static SG_DEVICE u32 number_of(u32 row, u32 column) {
    return column / kTileColumns * kTileShares + column % 16 / kRun * kStripRows + row;
  }

  // The column of the code that has this place in a share.
  static SG_DEVICE u32 column_of(u32 number, u32 place) {
    return number / kTileShares * kTileColumns + place / kRun * 16 + number / kStripRows % kLaneGroups * kRun +
           place % kRun;
  }

  template <bool kStreams>
  static SG_DEVICE Share load(const u8* codes, const u8* high_bits) {
    Share share = {load_words<P::kLaneWords, kBytes & -kBytes, kStreams>(codes)};
    if constexpr (kHighBytes > 0) share.high = load_words<P::kHighBits, kHighBytes, kStreams>(high_bits);
    return share;
  }

  SG_DEVICE u32 quartet(u32 index) const {
    if constexpr (P::kWordBits == 8) {
      return low.word[index];
    } else {
      CodeTile<F> tile = {{}, {high.word[0], high.word[P::kHighBits / 2]}};
      if constexpr (P::kIsFolded) tile.unfold(low.word);
      else tile.words = {{low.word[0], low.word[1], low.word[2], low.word[3]}};
      return tile.codes(index / 2, index % 2 * 4, kEachByte);
    }
  }
};

}  // namespace sg::amd
