// With few tokens there is no sort. A block finds the pairs that share an expert in the ids themselves.
//
// The order in which it finds them is left to chance. No result depends on it, as each pair is multiplied alone.
#pragma once

#include "pipeline/scheduler.h"

namespace sg {

// The pairs that a work tile has room for: those of one expert, unless a token names that expert twice.
template <class C>
SG_DEVICE u32 most_pairs(const Routing& routing) {
  return min(routing.pairs / routing.top_k, C::kTileTokens);
}

// For Form::pairs. The grid has a row of blocks for each pair, of which only the first of each expert works. Where
// there are fewer experts than that, it has a row for each expert instead, and a last one for the pairs that have none.
template <class C>
class PairFinder {
  // Added to the counter by a pair that comes before the block's own.
  static constexpr u32 kEarlier = 1 << 16;

  const Routing& routing;
  const u32 counter = shared_memory() + C::Smem::Counter::at(), list = shared_memory() + C::Smem::Pairs::at();

 public:
  SG_DEVICE explicit PairFinder(const Routing& routing) : routing(routing) {
    if (thread_index() == 0) shared<u32>(counter) = 0, shared<u8>(list) = block_y();
    sync_block();
  }

  // Calls `each(tile)` for the block's work tiles, which are none or one unless a token names an expert twice or there
  // are more tokens than a tile has.
  template <class Each>
  SG_DEVICE void for_each_tile(u32 first_strip, Each each) const {
    const bool is_lone = routing.pairs == routing.top_k, by_pair = is_lone || routing.pairs <= routing.experts;
    const u32 own = block_y(), expert = by_pair ? routing.expert_of(own) : own < routing.experts ? own : kNone;
    u32 count = 1;
    if (!is_lone) {
      constexpr u32 kTogether = divide_up(4, C::kWarps);
      routing.for_each_pair<kTogether>(thread_index(), routing.pairs, C::kWarps * kLanes, [&](u32 pair, u32 its) {
        const u32 more = by_pair && pair < own ? kEarlier + 1 : 1;
        if (its == expert) shared<u8>(list + atomic_add_shared(counter, more) % kEarlier) = pair;
      });
      sync_block();
      count = shared<u32>(counter) < kEarlier ? shared<u32>(counter) : 0;
    }
    const u32 most = most_pairs<C>(routing);
    SG_NO_UNROLL
    for (u32 first = 0; first < count; first += most) {
      if (first > 0) sync_block();
      each(WorkTile<C>{first_strip, list + first, expert, min(count - first, most)});
    }
  }
};

// For Form::summed, where every block takes all the pairs. It lists them as items: an expert, with up to a fragment of
// its pairs. That happens before the grid dependency wait, as the kernel before this one has already waited for the ids.
template <class C>
class ItemList {
  using S = typename C::Smem;
  // Where an item has its count of pairs, and the pairs.
  static constexpr u32 kCountAt = 4, kPairsAt = 8;

  u32 items;

  static SG_DEVICE u32 item_at(u32 item) { return shared_memory() + S::Items::at(item); }

  // The pairs of an expert are dealt to its items in turn, so the first of an item has a multiple of `most` before it.
  static SG_DEVICE void list_from(u32 pair, u32 pairs, u32 most) {
    const u32 expert = expert_of(pair);
    u32 before = 0, count = 0;
    for (u32 other = 0; most > 1 && other < pair; other++) before += expert_of(other) == expert;
    if (expert == kNone || before % most) return;
    const u32 at = item_at(atomic_add_shared(shared_memory() + S::Counter::at(), 1));
    for (u32 other = pair; other < pairs && count < most; other++)
      if (expert_of(other) == expert) shared<u8>(at + kPairsAt + count++) = other;
    shared<u32>(at) = expert, shared<u32>(at + kCountAt) = count;
  }

 public:
  static SG_DEVICE u32& expert_of(u32 pair) { return shared<u32>(shared_memory() + S::Choices::at(0, pair)); }
  static SG_DEVICE float& weight_of(u32 pair) { return shared<float>(shared_memory() + S::Choices::at(1, pair)); }

  SG_DEVICE explicit ItemList(const Routing& routing) {
    constexpr u32 kThreads = C::kWarps * kLanes;
    u32& counter = shared<u32>(shared_memory() + S::Counter::at());
    if (thread_index() == 0) counter = 0;
    for (u32 pair = thread_index(); pair < routing.pairs; pair += kThreads) {
      const Routing::Loaded id = routing.load_id<true>(pair), weight = routing.load_weight<true>(pair);
      expert_of(pair) = routing.expert_of<true>(id), weight_of(pair) = routing.weight_of(weight);
    }
    sync_block();
    for (u32 pair = thread_index(); pair < routing.pairs; pair += kThreads)
      list_from(pair, routing.pairs, most_pairs<C>(routing));
    sync_block();
    items = warp_uniform(counter);
  }

  SG_DEVICE u32 size() const { return items; }

  SG_DEVICE WorkTile<C> tile(u32 item, u32 first_strip) const {
    const u64 head = shared<u64>(item_at(item));
    return {first_strip, item_at(item) + kPairsAt, u32(head), u32(head >> 32)};
  }
};

}  // namespace sg
