// The rotary embedding of queries and keys, with their norms before it and the write to the KV cache behind it.
//
// A warp takes one head of one token, and a lane pairs of its elements. The first kAngles pairs turn:
//
//   | first of each turning pair | second of each | first of each other pair | second of each |
//   0                            kAngles          2 kAngles                                   kSize
#pragma once

#include "common/norm.h"

namespace sg {

// Mirrors `gpu::args::RotaryArgs`. `ops::rotary` has the shapes. All are contiguous.
struct RotaryArgs {
  u8 *qkv, *queries, *keys, *values;
  const u8 *table, *positions, *sequences, *query_gain, *key_gain;
  u32 query_heads, kv_heads, table_rows, batch, capacity;
  float eps;
};

template <class C>
SG_DEVICE void rotary(const RotaryArgs& args) {
  constexpr u32 kBytes = size_of(C::kX), kPairs = C::kSize / 2, kRounds = divide_up(kPairs, kLanes);
  const u32 token = block_x(), lane = thread_index() % kLanes, heads = args.query_heads + 2 * args.kv_heads;
  // A warp without a head stays, as the halves of a wave64 shuffle together.
  const u32 head = block_y() * C::kWarps + thread_index() / kLanes, pairs = head < heads ? kPairs : 0;
  const bool is_query = head < args.query_heads, is_value = head >= args.query_heads + args.kv_heads;
  const auto column = [&](u32 pair, u32 second) {
    return pair < C::kAngles ? pair + second * C::kAngles : C::kAngles + pair + second * (kPairs - C::kAngles);
  };
  u8* own = args.qkv + (u64(token) * heads + head) * C::kSize * kBytes;
  launch_dependents();
  grid_dependency_wait();

  const u32 position = load<u32>(args.positions + token * u64(4)), sequence = load<u32>(args.sequences + token * u64(4));
  const u8* gains = is_query ? args.query_gain : args.key_gain;
  const u8* angles = args.table + u64(min(position, args.table_rows - 1)) * C::kAngles * 8;
  float x[kRounds][2] = {}, gain[kRounds][2] = {}, cos_sin[kRounds][2] = {}, squares = 0;
  SG_UNROLL
  for (u32 i = 0; i < 2 * kRounds; i++) {
    const u32 round = i / 2, second = i % 2, pair = round * kLanes + lane, at = column(pair, second);
    if (pair >= pairs) continue;
    x[round][second] = load_as_float<C::kX>(own + at * kBytes);
    if (C::kNormalizes) gain[round][second] = load_as_float<C::kGain>(gains + at * size_of(C::kGain));
    if (pair < C::kAngles) cos_sin[round][second] = load<float>(angles + at * 4);
    squares = fma(x[round][second], x[round][second], squares);
  }
  float factor = 1;
  if constexpr (C::kNormalizes) factor = inverse_root(fma(across_lanes<kLanes>({squares}, Plus{}), 1.0f / C::kSize, args.eps));

  const u32 kv_head = head - args.query_heads - (is_value ? args.kv_heads : 0);
  const u64 slot = (u64(sequence) * args.kv_heads + kv_head) * args.capacity + position % args.capacity;
  const u64 row = is_query ? u64(token) * args.query_heads + head : slot;
  u8* out = (is_query ? args.queries : is_value ? args.values : args.keys) + row * C::kSize * kBytes;
  SG_UNROLL
  for (u32 round = 0; round < kRounds; round++) {
    const u32 pair = round * kLanes + lane;
    if (pair >= pairs) continue;
    float a = x[round][0], b = x[round][1];
    if (C::kNormalizes && !is_value) a = a * factor * gain[round][0], b = b * factor * gain[round][1];
    const bool turns = pair < C::kAngles && !is_value;
    const float cos = position < args.table_rows ? cos_sin[round][0] : as_float(0x7fc00000), sin = cos_sin[round][1];
    const float turned[2] = {turns ? fma(a, cos, -b * sin) : a, turns ? fma(b, cos, a * sin) : b};
    SG_UNROLL
    for (u32 second = 0; second < 2; second++) {
      const Word<kBytes> bits = from_float<C::kX>(turned[second]);
      if (is_query || sequence < args.batch) store(out + column(pair, second) * kBytes, bits);
      if (!is_query && !is_value) store(own + column(pair, second) * kBytes, bits);
    }
  }
}

}  // namespace sg
