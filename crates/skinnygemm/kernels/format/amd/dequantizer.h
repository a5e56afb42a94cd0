// Turns a quartet of codes into the exact operands of MFMA and WMMA, with no help from another lane.
#pragma once

#include "format/amd/packed.h"

namespace sg::amd {

// Four values of a 16-bit type.
using Halves = Words<2>;

constexpr u32 kEachHalf = 0x00010001, kTops = 0x80 * kEachByte;

// Two floats that the type holds exactly.
template <Type kHalf>
SG_DEVICE u32 narrowed(Floats pair) {
  if constexpr (kHalf == Type::bf16) return select_bytes(as_bits(pair.low), as_bits(pair.high), 0x7632);
  else return to_halves<kHalf>(pair.low, pair.high);
}

// Of four low bytes and four high ones.
SG_DEVICE Halves interleaved(u32 low, u32 high) {
  return {{select_bytes(low, high, 0x5140), select_bytes(low, high, 0x7362)}};
}

// Four bytes of the type. Unless they are kFinite, as packed codes are, any of them may be NaN.
template <Type kByte, Type kHalf, bool kFinite = false>
SG_DEVICE Halves widened(u32 bytes) {
  const auto each = [&](auto to_float) {
    const auto pair = [&](u32 bit) { return narrowed<kHalf>({to_float(bytes >> bit), to_float(bytes >> (bit + 8))}); };
    return Halves{{pair(0), pair(16)}};
  };
  if constexpr (kHalf == Type::f16 && kByte == Type::e5m2) {
    return interleaved(0, bytes);
  } else if constexpr (kHasFp8 && (kByte == kE4M3 || kByte == kE5M2)) {
    return {{narrowed<kHalf>(from_fp8_pair<kByte, false>(bytes)), narrowed<kHalf>(from_fp8_pair<kByte, true>(bytes))}};
  } else if constexpr (kByte == Type::i8 || kByte == Type::e5m2) {
    return each(to_float<kByte>);
  } else if constexpr (!kFinite) {
    // These types have one magnitude or one byte for NaN. A byte of `others` is zero for that, and of `nans` all ones.
    const u32 others = Small<kByte>::kFnuz ? bytes ^ kTops : ~bytes & ~kTops;
    const u32 tops = ~(((others & ~kTops) + ~kTops) | others) & kTops, nans = tops | (tops - (tops >> 7));
    const Halves values = widened<kByte, kHalf, true>(bytes), masks = interleaved(nans, nans);
    return {{values.word[0] | masks.word[0], values.word[1] | masks.word[1]}};
  } else if constexpr (kByte == Type::e5m2fnuz) {
    return each(Small<kByte>::decode_finite);
  } else {
    // The exponent and the mantissa of E4M3 move to the low end of those of f16, where a power of two mends the bias.
    Halves halves = interleaved(0, bytes);
    SG_UNROLL
    for (u32& word : halves.word) {
      word = fma_f16(word - (word >> 1 & 0x3f80 * kEachHalf), (30 - Small<kByte>::kBias) * 0x400 * kEachHalf,
                     0x8000 * kEachHalf);
      if constexpr (kHalf == Type::bf16) word = narrowed<kHalf>({from_f16(word), from_f16(word >> 16)});
    }
    return halves;
  }
}

// Looks up a quartet of 4-bit codes in a table of bytes. `entry(i)` gives each of those, and must be a constant.
template <class Entry>
SG_DEVICE u32 looked_up(u32 codes, Entry entry) {
  const auto four = [&](u32 i) { return entry(i) | entry(i + 1) << 8 | entry(i + 2) << 16 | entry(i + 3) << 24; };
  const u32 within = codes & 7 * kEachByte, which = (codes >> 1 & 4 * kEachByte) | 0x03020100;
  return permute_bytes(permute_bytes(four(12), four(8), within), permute_bytes(four(4), four(0), within), which);
}

// The f32 entry that code `i` of a quartet names, which is looked up byte by byte.
template <Element kElement>
SG_DEVICE float entry_of(u32 codes, u32 i) {
  const auto byte = [&](u32 which) {
    return looked_up(codes,
                     [&](u32 code) { return as_bits(select_entry<Codebook<kElement>>(code)) >> 8 * which & 0xff; });
  };
  const u32 low = interleaved(byte(0), byte(1)).word[i / 2], high = interleaved(byte(2), byte(3)).word[i / 2];
  return as_float(i % 2 ? select_bytes(low, high, 0x7632) : select_bytes(low, high, 0x5410));
}

// For one group of a lane's row.
template <class C>
class Dequantizer {
  static constexpr bool kFloats = has_float_codes<C>(), kLooksUp = C::kElement == Element::iq4;
  // Once it is looked up, IQ4 is an integer of 8 bits.
  static constexpr u32 kBits = kLooksUp ? 8 : C::kBits;
  // The E4M3 bytes 0 to 15 count its smallest subnormal, of which 1 has this many.
  static constexpr float kSubnormals = 512 << kIsFnuz;
  static constexpr bool kAsFp8 = C::kBytes && !kFloats && is_float(C::kX);

  typename Packed<C>::Group group;

  static SG_DEVICE u32 integers(u32 codes) {
    if constexpr (!kLooksUp) return codes;
    else return looked_up(codes, [](u32 i) { return u32(select_entry<Codebook<Element::iq4>>(i) + 128); });
  }

  // code - zero has at most 8 bits, so it is exact in both types.
  SG_DEVICE Halves integer_halves(u32 codes) const {
    if constexpr (C::kHalf == Type::f16) {
      // The bits 0x6400 + n are the f16 1024 + n.
      const Halves biased = interleaved(codes, 0x64 * kEachByte);
      const u32 one = 0x3c00 * kEachHalf, offset = (0xe400 | group.zero(0)) * kEachHalf;
      return {{fma_f16(biased.word[0], one, offset), fma_f16(biased.word[1], one, offset)}};
    } else {
      // There is no such arithmetic in bf16. Through FP8, one instruction makes floats of two codes.
      const float offset = -float(group.zero(0));
      const auto centered = [&](Floats pair, float unit) {
        return narrowed<Type::bf16>(fma(pair, {unit, unit}, {offset, offset}));
      };
      if constexpr (kHasFp8 && kBits <= 4) {
        constexpr Type kType = kBits <= 4 ? kE4M3 : kE5M2;
        return {{centered(from_fp8_pair<kType, false>(codes), kSubnormals),
                 centered(from_fp8_pair<kType, true>(codes), kSubnormals)}};
      } else {
        // The compiler would otherwise undo the masks, and take each code out of its word alone.
        codes = opaque(codes);
        const auto pair = [&](u32 bit) {
          return centered({float(codes >> bit & 0xff), float(codes >> (bit + 8) & 0xff)}, 1);
        };
        return {{pair(0), pair(16)}};
      }
    }
  }

  // The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
  static SG_DEVICE Halves fp4_halves(u32 codes) {
    const u32 within = codes & 7 * kEachByte, signs = codes << 4 & kTops;
    if constexpr (C::kHalf == Type::f16) return interleaved(0, permute_bytes(0x46444240, 0x3e3c3800, within) | signs);
    else
      return interleaved(permute_bytes(0xc0804000, 0xc0800000, within),
                         permute_bytes(0x40404040, 0x3f3f3f00, within) | signs);
  }

  static SG_DEVICE Halves nf4_halves(u32 codes, u32 term) {
    const auto byte = [&](u32 which) {
      return looked_up(codes, [&](u32 i) { return select_entry<Nf4Terms<C::kHalf>>(i) >> 8 * which & 0xff; });
    };
    return interleaved(byte(2 - term), byte(3));
  }

 public:
  // No 16-bit operand holds an entry of NF4, so that takes one for each of its `Nf4Terms`.
  static constexpr u32 kTerms = C::kElement == Element::nf4 ? 3 : 1;
  static constexpr Type kType = !C::kBytes ? C::kHalf : kFloats ? C::kCode : kAsFp8 ? kE4M3 : Type::i8;

  Dequantizer() = default;
  SG_DEVICE explicit Dequantizer(const typename Packed<C>::Group& group) : group(group) {}

  SG_DEVICE float scale() const { return group.scale(0, kAsFp8 ? kSubnormals : 1); }
  SG_DEVICE float offset() const { return group.offset(0); }

  SG_DEVICE Halves halves(u32 codes, u32 term) const {
    if constexpr (C::kElement == Element::nf4) return nf4_halves(codes, term);
    else if constexpr (!kFloats) return integer_halves(integers(codes));
    else if constexpr (C::kBits == 4) return fp4_halves(codes);
    else return widened<C::kCode, C::kHalf, true>(codes);
  }

  // Integers of 8 bits must have the middle zero point.
  SG_DEVICE u32 bytes(u32 codes) const {
    if constexpr (kFloats) return codes;
    else if constexpr (kBits == 8) return integers(codes) ^ kTops;
    // Each byte of this is 128 + code - zero, so its top bit is clear where that is negative.
    const u32 zeros = group.zero(0) * kEachByte, raised = (codes | kTops) - zeros;
    return kAsFp8 ? byte_distances(codes, zeros) | (~raised & kTops) : raised ^ kTops;
  }
};

}  // namespace sg::amd
