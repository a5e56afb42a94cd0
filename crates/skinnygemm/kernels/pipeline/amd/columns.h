// Columns of a row, and scales of x, on their way from memory to registers.
//
// Any instruction that reads such a register waits for its load. So they stay as loaded until they are needed.
#pragma once

#include "format/amd/dequantizer.h"

namespace sg::amd {

// Of a plain product, one instruction would read a register that it does not need, and wait if that is being loaded.
SG_DEVICE i64 offset_of(u32 column, i64 stride) {
  return (u64(opaque(column * u32(stride >> 32))) << 32) + u64(column) * u32(stride);
}

// kCount adjacent columns of a row. Strided ones have a register each.
template <Type kType, u32 kCount, Columns kColumns>
struct LoadedColumns {
  static constexpr u32 kSize = size_of(kType), kWords = kCount * kSize / 4;
  static constexpr bool kIsStrided = kColumns == Columns::strided;

  Words<kIsStrided ? kCount : kWords> words;

  // Unless they are `whole`, the row has only `left` from there on, and the rest are zeros.
  template <bool kStreams>
  static SG_DEVICE LoadedColumns load(const u8* p, i64 stride, bool whole, int left) {
    LoadedColumns it = {};
    if constexpr (kIsStrided) {
      SG_UNROLL
      for (int i = 0; i < int(kCount); i++, p += stride)
        it.words.word[i] = sg::load<Word<kSize>>(whole || i < left ? p : zeros());
    } else {
      // A dense `Weight` is padded to whole vectors.
      const bool exists = whole || left >= (kColumns == Columns::vectors ? 1 : int(kCount));
      it.words = load_words<kWords, kColumns == Columns::vectors ? 4 * kWords : kSize, kStreams>(exists ? p : zeros());
      if (kColumns == Columns::contiguous && !exists) {
        SG_NO_UNROLL
        for (int i = 0; i < left; i++) {
          const u32 bits = u32(sg::load<Word<kSize>>(p + i * kSize)) << i * kSize % 4 * 8;
          SG_UNROLL
          for (u32 j = 0; j < kWords; j++) it.words.word[j] |= i * kSize / 4 == j ? bits : 0;
        }
      }
    }
    return it;
  }

  // Those from `column` on, of a row that has `k`.
  template <bool kStreams>
  static SG_DEVICE LoadedColumns of_row(const u8* row, i64 stride, u32 column, u32 k) {
    // Each row compares for itself. Masks that two rows share would hold two scalar registers for every column.
    const int left = kIsStrided ? not_hoisted(k - column) : k - column;
    return load<kStreams>(row + (kIsStrided ? offset_of(column, stride) : u64(column) * kSize), stride, false, left);
  }

  // Waits for the loads here. The compiler might otherwise move what follows up to them. Narrow strided columns that
  // were loaded before a loop must also arrive before it, or the loop would widen them on its own, and wait too soon.
  SG_DEVICE void arrive() {
    if constexpr (kIsStrided || kWords == 1) {
      SG_UNROLL
      for (u32& word : words.word) await(word);
    } else {
      await(words);
    }
  }

  // Side by side, as they would lie in memory.
  SG_DEVICE Words<kWords> joined() const {
    if constexpr (!kIsStrided) {
      return words;
    } else {
      Words<kWords> all = {};
      SG_UNROLL
      for (u32 i = 0; i < kCount; i++) all.word[i * kSize / 4] |= words.word[i] << i * kSize % 4 * 8;
      return all;
    }
  }

  SG_DEVICE float value(u32 i) const {
    return to_float<kType>(kIsStrided ? words.word[i] : words.word[i * kSize / 4] >> i * kSize % 4 * 8);
  }
};

// A scale of any type. A branch on that would wait for the load, so this is the aligned word that has the scale.
struct LoadedScale {
  u32 word, address;

  static SG_DEVICE LoadedScale load(const Matrix& scales, const u8* row, u32 column) {
    const u8* at = row + offset_of(column, scales.column_stride);
    return {sg::load<u32>(at - u64(at) % 4), u32(u64(at))};
  }

  SG_DEVICE float value(Type type) const {
    const u32 bits = not_hoisted(word) >> address % 4 * 8;
    const float of_f16 = to_float<Type::f16>(bits), of_e8m0 = to_float<Type::e8m0>(bits);
    const float of_rest = as_float(bits << (type == Type::bf16 ? 16 : 0));
    return type == Type::f16 ? of_f16 : type == Type::e8m0 ? of_e8m0 : of_rest;
  }
};

}  // namespace sg::amd
