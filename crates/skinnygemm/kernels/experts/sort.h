// Sorts the pairs by expert: a counting sort in one block. It also lists the tiles of rows that the GEMM kernels take.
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

// Writes the tiles of the thread's experts, and puts the first row of each in the place of its count.
template <class C>
SG_DEVICE void list_tiles(const SortArgs& args, u32 thread) {
  const u32 experts = args.routing.experts, own = divide_up(experts, C::kWarps * kLanes);
  Vector before = room_before<C>(args, thread, own);
  for (u32 expert = thread * own; expert < min(thread * own + own, experts); expert++) {
    u32& count = shared<u32>(shared_memory() + C::Counts::at(expert));
    const Vector room = room_of(args, count);
    SG_UNROLL
    for (u32 table = 0; table < 2; table++) {
      const u32 first = before.word[1 + table], end = first + room.word[1 + table];
      for (u32 tile = first; tile < end; tile++)
        store(args.tables[table] + (tile + 1) * sizeof(SortedTile), SortedTile{expert, before.word[0], count, first});
      if (expert == experts - 1) store(args.tables[table], SortedTile{kNone, 0, end, 0});
    }
    count = before.word[0];
    add_room(before, room);
  }
}

// Calls `each(pair, expert, weight)` for the thread's pairs. The loads of C::kTogether are in flight at once.
template <class C, bool kWithWeights, class Each>
SG_DEVICE void for_each_pair(const Routing& routing, Each each) {
  constexpr u32 kThreads = C::kWarps * kLanes;
  SG_NO_UNROLL
  for (u32 first = thread_index(); first < routing.pairs; first += C::kTogether * kThreads) {
    u32 experts[C::kTogether];
    float weights[C::kTogether];
    SG_UNROLL
    for (u32 i = 0; i < C::kTogether; i++) {
      const u32 pair = min(first + i * kThreads, routing.pairs - 1);
      experts[i] = routing.expert_of(pair), weights[i] = kWithWeights ? routing.weight_of(pair) : 0;
    }
    SG_UNROLL
    for (u32 i = 0; i < C::kTogether; i++)
      if (first + i * kThreads < routing.pairs) each(first + i * kThreads, experts[i], weights[i]);
  }
}

template <class C>
SG_DEVICE void sort(const SortArgs& args) {
  constexpr u32 kThreads = C::kWarps * kLanes;
  const Routing& routing = args.routing;
  const u32 thread = thread_index();
  const auto count = [](u32 expert) { return shared_memory() + C::Counts::at(expert); };

  for (u32 expert = thread; expert < routing.experts; expert += kThreads) shared<u32>(count(expert)) = 0;
  sync_block();
  grid_dependency_wait();
  launch_dependents();
  for_each_pair<C, false>(routing, [&](u32, u32 expert, float) {
    if (expert != kNone) atomic_add_shared(count(expert), 1);
  });
  sync_block();
  list_tiles<C>(args, thread);
  sync_block();
  for_each_pair<C, true>(routing, [&](u32 pair, u32 expert, float weight) {
    const u32 row = expert == kNone ? kNone : atomic_add_shared(count(expert), 1);
    store(args.rows + u64(pair) * sizeof row, row);
    if (expert != kNone) store(args.weights + u64(row) * sizeof weight, weight);
  });
}

}  // namespace sg
