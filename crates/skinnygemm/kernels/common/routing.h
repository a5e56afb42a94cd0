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

  // With kEarly, these come before the grid dependency wait: see `load_settled`.
  template <bool kEarly = false>
  SG_DEVICE u32 expert_of(u32 pair) const {
    u64 id = integer<kEarly>(ids.type, row_of(ids, id_axes, pair));
    if (map.data) id = id < map_size ? integer<kEarly>(map.type, map.data + i64(id) * map.column_stride) : kNone;
    return id < experts ? id : kNone;
  }

  template <bool kEarly = false>
  SG_DEVICE float weight_of(u32 pair) const {
    if (!weights.data) return 1;
    const u8* p = row_of(weights, weight_axes, pair);
    if (weights.type == Type::f32) return read<float, kEarly>(p);
    const u16 bits = read<u16, kEarly>(p);
    return weights.type == Type::bf16 ? to_float<Type::bf16>(bits) : to_float<Type::f16>(bits);
  }

 private:
  template <class T, bool kEarly>
  static SG_DEVICE T read(const u8* p) {
    if constexpr (kEarly) return load_settled<T>(p);
    else return load<T>(p);
  }

  // A negative one comes out larger than any count of experts.
  template <bool kEarly>
  static SG_DEVICE u64 integer(Type type, const u8* p) {
    return type == Type::i64 ? read<u64, kEarly>(p) : read<u32, kEarly>(p);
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
