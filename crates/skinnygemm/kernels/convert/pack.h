// Makes a weight of an array that is on the GPU: one kernel finds the range of each group, and one rounds and packs.
//
// The host chooses the scales in between, and `search.h` may improve them. Rounding is done in f64, step for step as
// `weight::quantize` does it, so the codes are the same.
#pragma once

#include "common/casts.h"
#include "format/packed.h"
#ifdef SG_AMD
#include "format/amd/packed.h"
#endif

namespace sg {

// Mirrors `weight::quantize::Rounding`. A code is (value - offset · global) / (scale · global) + zero.
struct alignas(16) Rounding {
  float scale, zero, offset, global;
};

// Mirrors `weight::on_gpu::PackArgs`.
struct PackArgs {
  // The array is [experts, n, k], with strides in bytes.
  const u8* array;
  i64 strides[3];
  // [experts, n, groups]: the least and the greatest value of each group, or its `Rounding`.
  u8* groups;
  // The planes of the weight, and the bytes of one of their strips, or of a dense row.
  u8 *codes, *high;
  i64 pitch, high_pitch;
  // The threads that have work.
  u64 items;
  u32 n, k, expert_rows, group_len, row_groups;
  // What turns the values of an array of codes into codes.
  u32 shift;
  // What each code of a codebook stands for, in rising order.
  float codebook[16];

  template <Type kType>
  SG_DEVICE float at(u32 expert, u32 row, u32 column) const {
    return load_as_float<kType>(array + expert * strides[0] + row * strides[1] + column * strides[2]);
  }
};

template <class C>
SG_DEVICE u64 own_item() {
  grid_dependency_wait();
  return u64(block_x()) * (C::kWarps * kLanes) + thread_index();
}

// A thread takes a group. Both ends are NaN if a value is not finite.
template <class C>
SG_DEVICE void ranges(const PackArgs& args) {
  const u64 item = own_item<C>(), row = item / args.row_groups;
  if (item >= args.items) return;
  const u32 first = item % args.row_groups * args.group_len, expert = row / args.n, own_row = row % args.n;
  float low = as_float(0x7f800000), high = -low, poison = 0;
  for (u32 column = first; column < min(first + args.group_len, args.k); column++) {
    const float value = args.at<C::kFrom>(expert, own_row, column);
    low = value < low ? value : low, high = value > high ? value : high, poison += value * 0;
  }
  store(args.groups + item * 8, poison == 0 ? as_bits(low) | u64(as_bits(high)) << 32 : ~u64(0));
}

template <class C>
SG_DEVICE u32 code_at(const PackArgs& args, u32 expert, u32 row, u32 column) {
  const float value = args.at<C::kFrom>(expert, row, column);
  if constexpr (!C::kRounds) return int(value) + args.shift;
  const u64 group = (u64(expert) * args.n + row) * args.row_groups + column / args.group_len;
  const Rounding it = load<Rounding>(args.groups + group * sizeof(Rounding));
  const double divisor = it.scale != 0 ? double(it.scale) * it.global : 1;
  // The fraction of a real zero point must count before the rounding.
  const double zero = int(it.zero);
  const double steps = (value - double(it.offset) * it.global) / divisor - (zero - it.zero);
  if constexpr (is_small_float(C::kCode)) return from_float<C::kCode>(to_odd(steps));
  if constexpr (C::kCode == Type::u4) {
    u32 code = 0;
    SG_UNROLL
    for (int i = 0; i < 15; i++) code += 2 * steps > double(args.codebook[i]) + args.codebook[i + 1];
    return code;
  }
  // Adding 1.5 · 2⁵² rounds to the nearest integer, ties to even, and leaves it in the low bits.
  const double most = ((1 << C::kBits) - 1) - zero;
  return as_bits((steps < -zero ? -zero : steps > most ? most : steps) + 0x1.8p52 + zero) & 0xff;
}

// A code's row and column in its strip, and its first bit in its word.
struct CodePlace {
  u32 row, column, bit;
};

// Word `j` of the `Packed::kLaneWords` that four words are folded into.
template <class C>
SG_DEVICE u32 folded_word(const Vector& words, u32 j) {
  if constexpr (!Packed<C>::kIsFolded) return words.word[j];
  else return words.word[j] | (C::kBits == 2 ? words.word[j + 2] << 2 : words.word[3] << (3 - j) & 0x88888888);
}

// For share `number` of a strip, `place_of` says which code is the `i`th of a word, and `store_share` stores as much of
// it as the strip has room for.
#ifndef SG_AMD
template <class C>
SG_DEVICE CodePlace place_of(u32 number, u32 word, u32 i) {
  using P = Packed<C>;
  const u32 lane = number % kLanes, pair = word * P::kPairsPerWord + i / 2;
  const u32 column = number / kLanes * P::kTileColumns + pair / 2 * 8 + lane % 4 * 2 + i % 2;
  return {lane / 4 + pair % 2 * 8, column, i / 2 * P::kWordBits + i % 2 * 16};
}

template <class C>
SG_DEVICE void store_share(const PackArgs& args, u64 strip, u32 number, CodeTile<C> share) {
  using P = Packed<C>;
  const u32 tile = number / kLanes, lane = number % kLanes;
  u8* const codes = args.codes + strip * args.pitch;
  const i64 start = i64(tile) * P::kTileBytes;
  if constexpr (P::kIsFolded) {
    SG_UNROLL
    for (u32 j = 0; j < P::kLaneWords; j++) {
      const i64 at = start + (j * kLanes + lane) * 4;
      if (at < args.pitch) store(codes + at, folded_word<C>(share.words, j));
    }
  } else {
    SG_UNROLL
    for (u32 j = 0; C::kCode == Type::e2m1 && j < 4; j++) share.words.word[j] = interlock_fp4(share.words.word[j]);
    // The order of the words in memory is its own inverse.
    share.take(share.words);
    const i64 at = start + lane * sizeof(Vector);
    if (at < args.pitch) store(codes + at, share.words);
  }
  u8* const high = args.high + strip * args.high_pitch + u64(tile) * P::kHighTileBytes;
  SG_UNROLL
  for (int bit = 0; bit < int(P::kHighBits); bit++)
    if (tile * P::kTileColumns < args.k) store(high + (bit * kLanes + lane) * 4, share.high[bit]);
}
#else
template <class C>
SG_DEVICE CodePlace place_of(u32 number, u32 word, u32 i) {
  const u32 column = amd::Share<C>::column_of(number, word * 32 / Packed<C>::kWordBits + i);
  return {number % kStripRows, column, i % 4 * 8 + i / 4 * 4};
}

template <class C>
SG_DEVICE void store_share(const PackArgs& args, u64 strip, u32 number, const CodeTile<C>& share) {
  using P = Packed<C>;
  SG_UNROLL
  for (u32 j = 0; j < P::kLaneWords; j++) {
    const i64 at = (i64(number) * P::kLaneWords + j) * 4;
    if (at < args.pitch) store(args.codes + strip * args.pitch + at, folded_word<C>(share.words, j));
  }
  SG_UNROLL
  for (int bit = 0; bit < int(P::kHighBits); bit++) {
    const i64 at = (i64(number) * P::kHighBits + bit) * 4;
    if (at < args.high_pitch) store(args.high + strip * args.high_pitch + at, share.high[bit]);
  }
}
#endif

// A thread takes a lane's share of a code tile, or as many bytes of the gap behind those.
template <class C>
SG_DEVICE void pack_codes(const PackArgs& args) {
  using P = Packed<C>;
  const u64 item = own_item<C>(), shares = (args.pitch + P::kTileBytes - 1) / P::kTileBytes * kLanes;
  if (item >= args.items) return;
  const u64 strip = item / shares;
  const u32 number = item % shares, strips = divide_up(args.expert_rows, kStripRows);
  const u32 expert = strip / strips, first_row = strip % strips * kStripRows;
  CodeTile<C> share = {};
  SG_UNROLL
  for (u32 word = 0; word < 4; word++) {
    SG_NO_UNROLL
    for (u32 i = 0; i < 32 / P::kWordBits; i++) {
      const CodePlace place = place_of<C>(number, word, i);
      const u32 row = first_row + place.row, bit = place.bit;
      const u32 code = row < args.n && place.column < args.k ? code_at<C>(args, expert, row, place.column) : 0;
      share.words.word[word] |= code % (1 << P::kWordBits) << bit;
      share.high[0] |= (code >> 4 & 1) << (bit + word), share.high[1] |= (code >> 5 & 1) << (bit + word);
    }
  }
  store_share<C>(args, strip, number, share);
}

// A thread takes a vector of a row. All that pads the rows and the experts is zero.
template <class C>
SG_DEVICE void pack_dense(const PackArgs& args) {
  constexpr u32 kSize = size_of(C::kCode), kCount = sizeof(Vector) / kSize;
  const u64 item = own_item<C>(), vectors = args.pitch / sizeof(Vector), row = item / vectors;
  if (item >= args.items) return;
  const u32 first = item % vectors * kCount, expert = row / args.expert_rows, own_row = row % args.expert_rows;
  Elements<kSize, kCount> elements;
  SG_UNROLL
  for (u32 i = 0; i < kCount; i++)
    if (own_row < args.n && first + i < args.k)
      elements.set(i, from_float<C::kCode>(args.at<C::kFrom>(expert, own_row, first + i)));
  elements.store_to(args.codes + item * sizeof(Vector));
}

}  // namespace sg
