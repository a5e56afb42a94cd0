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
  const bool by_pair = C::kLone || routing.pairs <= routing.experts;
  const u32 own = block_y(), most = C::kLone ? 1 : kept(most_pairs<C>(routing));
  const u8* const own_id = by_pair ? kept(routing.id_at(own)) : nullptr;
  const u32 counter = shared_memory() + C::Smem::Counter::at(), list = shared_memory() + C::Smem::Pairs::at();

 public:
  SG_DEVICE explicit PairFinder(const Routing& routing) : routing(routing) {
    if (thread_index() == 0) shared<u32>(counter) = 0, shared<u8>(list) = own;
    sync_block();
  }

  SG_DEVICE Routing::Loaded load_own_id() const { return by_pair ? routing.load_id(own_id) : Routing::Loaded{}; }

  // The block's expert, and how many pairs it has to work on, which it lists.
  struct Found {
    u32 expert, count;
  };

  // The block's own id is decoded only once the loads of the others are under way.
  SG_DEVICE Found find(Routing::Loaded id) const {
    const auto own_expert = [&] { return by_pair ? routing.expert_of(id) : own < routing.experts ? own : kNone; };
    u32 count = 1;
    if constexpr (!C::kLone) {
      constexpr u32 kTogether = divide_up(4, C::kWarps);
      routing.for_each_pair<kTogether>(thread_index(), routing.pairs, C::kWarps * kLanes, [&](u32 pair, u32 its) {
        const u32 more = by_pair && pair < own ? kEarlier + 1 : 1;
        if (its == own_expert()) shared<u8>(list + atomic_add_shared(counter, more) % kEarlier) = pair;
      });
      sync_block();
      count = shared<u32>(counter) < kEarlier ? shared<u32>(counter) : 0;
    }
    return {own_expert(), count};
  }

  // Calls `each(tile)` for the block's work tiles, which are none or one unless a token names an expert twice or there
  // are more tokens than a tile has.
  template <class Each>
  SG_DEVICE void for_each_tile(Found found, u32 first_strip, Each each) const {
    SG_NO_UNROLL
    for (u32 first = 0; first < found.count; first += most) {
      if (first > 0) sync_block();
      each(WorkTile<C>{first_strip, list + first, found.expert, min(found.count - first, most)});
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

  // The rows of `Smem::Choices`. The first pair of an expert is its leader, whose tally counts that expert's pairs, and
  // then gives its first item. Each pair notes its leader, and its place among those pairs.
  enum Row : u32 { kExpert, kWeight, kTally, kPlace };

  u32 items;

  static SG_DEVICE u32 item_at(u32 item) { return shared_memory() + S::Items::at(item); }
  static SG_DEVICE u32 choice_at(Row row, u32 pair) { return shared_memory() + S::Choices::at(row, pair); }

  // It reads four pairs at once, from the pair's own back to the first.
  static SG_DEVICE u32 leader_of(u32 pair) {
    const u32 expert = expert_of(pair);
    u32 leader = pair;
    for (int first = pair / 4 * 4; first >= 0; first -= 4) {
      const Vector experts = shared<Vector>(choice_at(kExpert, first));
      SG_UNROLL
      for (int i = 3; i >= 0; i--) leader = experts.word[i] == expert ? first + i : leader;
    }
    return leader;
  }

  // Calls `each(pair)` for the thread's share of the pairs, and then waits for the block.
  template <class Each>
  static SG_DEVICE void for_all(u32 pairs, Each each) {
    SG_NO_UNROLL
    for (u32 pair = thread_index(); pair < pairs; pair += C::kWarps * kLanes) each(pair);
    sync_block();
  }

 public:
  static SG_DEVICE u32& expert_of(u32 pair) { return shared<u32>(choice_at(kExpert, pair)); }
  static SG_DEVICE float& weight_of(u32 pair) { return shared<float>(choice_at(kWeight, pair)); }

  SG_DEVICE explicit ItemList(const Routing& routing) {
    const u32 counter = shared_memory() + S::Counter::at(), most = most_pairs<C>(routing);
    if (thread_index() == 0) shared<u32>(counter) = 0;
    for_all(routing.pairs, [&](u32 pair) {
      const Routing::Loaded id = routing.load_id<true>(routing.id_at(pair)), weight = routing.load_weight<true>(pair);
      expert_of(pair) = routing.expert_of<true>(id), weight_of(pair) = routing.weight_of(weight);
      shared<u32>(choice_at(kTally, pair)) = 0;
    });
    for_all(routing.pairs, [&](u32 pair) {
      if (expert_of(pair) == kNone) return;
      const u32 leader = leader_of(pair);
      shared<u32>(choice_at(kPlace, pair)) = leader << 16 | atomic_add_shared(choice_at(kTally, leader), 1);
    });
    for_all(routing.pairs, [&](u32 pair) {
      u32& tally = shared<u32>(choice_at(kTally, pair));
      int left = tally;
      if (left) tally = atomic_add_shared(counter, divide_up(left, most));
      SG_NO_UNROLL
      for (u32 at = item_at(tally); left > 0; left -= most, at += S::Items::offset(1))
        shared<u32>(at) = expert_of(pair), shared<u32>(at + kCountAt) = min(u32(left), most);
    });
    for_all(routing.pairs, [&](u32 pair) {
      if (expert_of(pair) == kNone) return;
      const u32 both = shared<u32>(choice_at(kPlace, pair)), place = both & 0xffff;
      shared<u8>(item_at(shared<u32>(choice_at(kTally, both >> 16)) + place / most) + kPairsAt + place % most) = pair;
    });
    items = warp_uniform(shared<u32>(counter));
  }

  SG_DEVICE u32 size() const { return items; }

  SG_DEVICE WorkTile<C> tile(u32 item, u32 first_strip) const {
    const u64 head = shared<u64>(item_at(item));
    return {first_strip, item_at(item) + kPairsAt, u32(head), u32(head >> 32)};
  }
};

}  // namespace sg
