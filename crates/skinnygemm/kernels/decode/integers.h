// Integer codes to exact f16 or bf16 operands, in two instructions a pair.
//
// A byte under a zero high byte reads, in both types, as that many units of the smallest subnormal. One multiply-add
// by the largest power of two then gives (code - zero) / kShrink with no rounding: the difference has at most 8 bits.
// The second nibble of a byte is read in place, as 16 times its code, and takes a multiplier 16 times smaller.
#pragma once

#include "common/packed.h"

namespace sg {

template <class C>
class IntegerDecoder {
  using P = Packed<C>;
  static constexpr bool kF16 = C::kX == Type::f16;
  static constexpr u32 kBoth = 0x00010001;
  static constexpr u32 kLargestPower = kF16 ? 0x7800 : 0x7f00;  // 2^15, 2^127
  static constexpr u32 kExponentOne = kF16 ? 0x0400 : 0x0080;
  static constexpr u32 kSign = 0x8000;
  // -kMiddleCode / kShrink, a power of two: 2^(bits - 1 - 9) with a bias of 15, or 2^(bits - 1 - 6) with one of 127.
  static constexpr u32 kMiddleOffset = kSign | (C::kBits - 1 + (kF16 ? 6 : 121)) * kExponentOne;

  // -zero / kShrink, twice, for the lane's two rows.
  u32 offsets[2];

 public:
  // 2^24 / 2^15, or 2^133 / 2^127.
  static constexpr float kShrink = kF16 ? 512.0f : 64.0f;

  SG_DEVICE explicit IntegerDecoder(const typename P::Group& group) {
    SG_UNROLL
    for (u32 upper = 0; upper < 2; upper++) {
      if constexpr (C::kHasZeros) {
        const u32 zero_twice = select_bytes(group.zeros, 0, upper ? 0x4141 : 0x4040);
        offsets[upper] = fma_pairs<C::kX>(zero_twice, (kSign | kLargestPower) * kBoth, 0);
      } else {
        offsets[upper] = kMiddleOffset * kBoth;
      }
    }
  }

  // The A operand of matrix instruction `index` of a tile.
  SG_DEVICE Vector decode(const Vector& tile, u32 index) const {
    Vector a;
    SG_UNROLL
    for (u32 i = 0; i < 4; i++) {
      const u32 pair = index * 4 + i, word = tile.word[pair / P::kPairsPerWord];
      const u32 bit = pair % P::kPairsPerWord * C::kBits, within_byte = bit % 8;
      const u32 codes = C::kBits == 8 ? select_bytes(word, 0, bit ? 0x4341 : 0x4240)
                                      : word >> (bit - within_byte) & (P::kCodeMask << within_byte) * kBoth;
      a.word[i] = fma_pairs<C::kX>(codes, (kLargestPower - within_byte * kExponentOne) * kBoth, offsets[i % 2]);
    }
    return a;
  }
};

}  // namespace sg
