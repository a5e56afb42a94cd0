// Which experts each token goes to. A pair is one token and one of its `top_k` choices, numbered token by token.
#pragma once

#include "common/matrix.h"

namespace sg {

// The expert of a pair that contributes nothing, and its row among the sorted ones.
constexpr u32 kNone = ~0u;

// Mirrors `gpu::args::Routing`.
struct Routing {
  u32 experts, top_k, pairs, map_size;
  // `ids` and `weights` have a row for each pair, and `map` a column for each id. The last two may have no data.
  Matrix ids, weights, map;
  RowAxes id_axes, weight_axes;

  // An id or a weight as it was loaded. Nothing waits for the load until it is decoded, so that several can overlap.
  struct Loaded {
    u32 low, high;
  };

  SG_DEVICE const u8* id_at(u32 pair) const { return row_of(ids, id_axes, pair); }

  // With kEarly, these come before the grid dependency wait: see `load_settled`.
  template <bool kEarly = false>
  SG_DEVICE Loaded load_id(const u8* at) const {
    return halves<u32, kEarly>(at, ids.type == Type::i64);
  }

  template <bool kEarly = false>
  SG_DEVICE Loaded load_weight(u32 pair) const {
    return weights.data ? halves<u16, kEarly>(row_of(weights, weight_axes, pair), weights.type == Type::f32) : Loaded{};
  }

  // A negative id has a high half, or else is larger than any count of experts.
  template <bool kEarly = false>
  SG_DEVICE u32 expert_of(Loaded id) const {
    if (map.data) {
      if (id.high || id.low >= map_size) return kNone;
      id = halves<u32, kEarly>(map.data + id.low * map.column_stride, map.type == Type::i64);
    }
    return id.high || id.low >= experts ? kNone : id.low;
  }

  SG_DEVICE float weight_of(Loaded weight) const {
    if (!weights.data) return 1;
    if (weights.type == Type::f32) return as_float(weight.low | weight.high << 16);
    return weights.type == Type::bf16 ? to_float<Type::bf16>(weight.low) : to_float<Type::f16>(weight.low);
  }

  SG_DEVICE u32 expert_of(u32 pair) const { return expert_of(load_id(id_at(pair))); }
  SG_DEVICE float weight_of(u32 pair) const { return weight_of(load_weight(pair)); }

  // Calls `each(pair, expert)` for every `stride`-th pair from `first` up to `end`, with kTogether loads in flight.
  template <u32 kTogether, class Each>
  SG_DEVICE void for_each_pair(u32 first, u32 end, u32 stride, Each each) const {
    SG_NO_UNROLL
    for (; first < end; first += kTogether * stride) {
      Loaded loaded[kTogether] = {};
      SG_UNROLL
      for (u32 i = 0; i < kTogether; i++)
        if (first + i * stride < end) loaded[i] = load_id(id_at(first + i * stride));
      SG_UNROLL
      for (u32 i = 0; i < kTogether; i++)
        if (first + i * stride < end) each(first + i * stride, expert_of(loaded[i]));
    }
  }

 private:
  template <class T, bool kEarly>
  static SG_DEVICE Loaded halves(const u8* p, bool has_two) {
    Loaded loaded = {kEarly ? load_settled<T>(p) : load<T>(p), 0};
    if (has_two) loaded.high = kEarly ? load_settled<T>(p + sizeof(T)) : load<T>(p + sizeof(T));
    return loaded;
  }
};

// Once the pairs are sorted by expert, each expert's rows start at a multiple of this.
constexpr u32 kSortedRowUnit = 8;

// A table has one of these for each tile of sorted rows. It starts with one more, whose `rows` counts the others.
struct alignas(16) SortedTile {
  // The expert, its first row, its count of rows, and the first of its tiles.
  u32 expert, first_row, rows, first_tile;
};

}  // namespace sg
