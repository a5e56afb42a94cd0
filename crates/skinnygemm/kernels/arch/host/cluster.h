// The primitives of nvidia/cluster.h in plain C++.
#pragma once

namespace sg {

namespace host {
// An mbarrier is a `Barrier` whose `arrived` has its count in the top byte, and below that what the phase still waits
// for: arrivals, and then bytes.
constexpr u32 kArrival = 1 << 18, kMember = 1 << 24;

inline void count_at(Barrier& mbarrier, int change) {
  u32& left = mbarrier.arrived += change;
  if (left % kMember == 0) mbarrier = {left + left / kMember * kArrival, mbarrier.phase + 1};
}
}  // namespace host

template <u32 kCount = 1, u32 kPitch = 0>
void mbarrier_init(u32 first, u32 count) {
  for (u32 i = 0; i < kCount; i++)
    shared<host::Barrier>(first + kPitch * i) = {count * (host::kMember + host::kArrival), 0};
}

inline void mbarrier_arrive_expect_tx(u32 mbarrier, u32 bytes) {
  host::count_at(shared<host::Barrier>(mbarrier), bytes - host::kArrival);
}

inline void mbarrier_wait_cluster(u32 mbarrier) { host::wait_past(shared<host::Barrier>(mbarrier), 0); }

inline void cluster_arrive() {
  host::self().cluster_phase = host::state->cluster_barrier.phase;
  host::arrive(host::state->cluster_barrier, host::state->grid->cluster * host::state->grid->threads);
}

inline void cluster_wait() { host::wait_past(host::state->cluster_barrier, host::self().cluster_phase); }

inline void st_async(u32 rank, u32 address_of_mbarrier, u32 address, Vector v) {
  if (rank >= host::state->grid->cluster) host::fault("a store to a block outside the cluster");
  host::Block& peer = host::state->blocks[rank];
  if (peer.ended == host::state->grid->threads) host::fault("a store to a block that has ended");
  auto& mbarrier = *reinterpret_cast<host::Barrier*>(host::in_shared(address_of_mbarrier, sizeof(host::Barrier), peer));
  if (mbarrier.phase != 0) host::fault("a store to an mbarrier that is not initialized, or has completed");
  memcpy(host::in_shared(address, sizeof v, peer), &v, sizeof v);
  host::count_at(mbarrier, -int(sizeof v));
}

}  // namespace sg
