// Sorts the pairs by expert: a counting sort. It also lists the tiles of rows that the GEMM kernels take.
//
// The order among the pairs of one expert is left to chance. No result depends on it, as each row is multiplied alone.
#pragma once

#include "common/region.h"
#include "common/routing.h"

namespace sg {

// Mirrors `gpu::args::SortArgs`.
struct SortArgs {
  // For each pair its row, and for each row its router weight. Then a table of tiles for each projection.
  u8 *rows, *weights, *tables[2];
  u32 tile_rows[2];
  Routing routing;
};

// What some experts take: rows, and then tiles of each table.
SG_DEVICE Vector room_of(const SortArgs& args, u32 count) {
  return {{divide_up(count, kSortedRowUnit) * kSortedRowUnit, divide_up(count, args.tile_rows[0]),
           divide_up(count, args.tile_rows[1])}};
}

SG_DEVICE void add_room(Vector& total, const Vector& more) {
  SG_UNROLL
  for (u32 i = 0; i < 3; i++) total.word[i] += more.word[i];
}

// A thread has `own` experts that follow one another. Gives what all those before them take.
template <class C>
SG_DEVICE Vector room_before(const SortArgs& args, u32 thread, u32 own) {
  const auto of_thread = [](u32 i) -> Vector& { return shared<Vector>(shared_memory() + C::Threads::at(i)); };
  const auto of_warp = [](u32 i) -> Vector& { return shared<Vector>(shared_memory() + C::Warps::at(i)); };
  const bool has_experts = thread * own < args.routing.experts;
  Vector mine = {}, before = {};
  for (u32 expert = thread * own; expert < min(thread * own + own, args.routing.experts); expert++)
    add_room(mine, room_of(args, shared<u32>(shared_memory() + C::Counts::at(expert))));
  of_thread(thread) = mine;
  sync_warp();
  for (u32 other = thread / kLanes * kLanes; has_experts && other < thread; other++) add_room(before, of_thread(other));
  if (thread % kLanes == kLanes - 1) add_room(mine, before), of_warp(thread / kLanes) = mine;
  sync_block();
  for (u32 warp = 0; has_experts && warp < thread / kLanes; warp++) add_room(before, of_warp(warp));
  return before;
}

// Puts the first row of each of the thread's experts in the place of its count. The first block also lists their tiles.
template <class C>
SG_DEVICE void list_tiles(const SortArgs& args, u32 thread) {
  const u32 experts = args.routing.experts, own = divide_up(experts, C::kWarps * kLanes);
  Vector before = room_before<C>(args, thread, own);
  for (u32 expert = thread * own; expert < min(thread * own + own, experts); expert++) {
    u32& count = shared<u32>(shared_memory() + C::Counts::at(expert));
    const Vector room = room_of(args, count);
    SG_UNROLL
    for (u32 table = 0; table < 2 && block_x() == 0; table++) {
      const u32 first = before.word[1 + table], end = first + room.word[1 + table];
      for (u32 tile = first; tile < end; tile++)
        store(args.tables[table] + (tile + 1) * sizeof(SortedTile), SortedTile{expert, before.word[0], count, first});
      if (expert == experts - 1) store(args.tables[table], SortedTile{kNone, 0, end, 0});
    }
    count = before.word[0];
    add_room(before, room);
  }
}

// Every block counts all the pairs, and places those of its own threads. They come behind the earlier blocks' pairs.
template <class C>
SG_DEVICE void sort(const SortArgs& args) {
  constexpr u32 kThreads = C::kWarps * kLanes;
  const Routing& routing = args.routing;
  const u32 thread = thread_index(), first = block_x() * kThreads, own = first + thread;
  const auto count_at = [](u32 expert) { return shared_memory() + C::Counts::at(expert); };
  const auto count = [&](u32, u32 expert) { return expert == kNone ? 0 : atomic_add_shared(count_at(expert), 1); };
  for (u32 expert = thread; expert < routing.experts; expert += kThreads) shared<u32>(count_at(expert)) = 0;
  sync_block();
  grid_dependency_wait();
  launch_dependents();

  const u32 pair = min(own, routing.pairs - 1);
  const Routing::Loaded id = routing.load_id(routing.id_at(pair)), weight = routing.load_weight(pair);
  routing.for_each_pair<C::kTogether>(thread, first, kThreads, count);
  sync_block();
  const u32 expert = own == pair ? routing.expert_of(id) : kNone, earlier = count(own, expert);
  sync_block();
  routing.for_each_pair<C::kTogether>(own + kThreads, routing.pairs, kThreads, count);
  sync_block();
  list_tiles<C>(args, thread);
  sync_block();

  const u32 row = expert == kNone ? kNone : shared<u32>(count_at(expert)) + earlier;
  if (own == pair) store(args.rows + u64(own) * sizeof row, row);
  if (expert != kNone) store(args.weights + u64(row) * sizeof(float), routing.weight_of(weight));
}

}  // namespace sg
