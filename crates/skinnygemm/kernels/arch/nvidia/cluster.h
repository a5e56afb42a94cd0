// Thread block clusters and mbarriers, on NVIDIA GPUs from sm_90.
#pragma once

namespace sg {

// ---- mbarriers: 8 bytes of shared memory. A phase completes once `count` threads have arrived, and so have the bytes
// that they told it to expect.

// Initializes kCount mbarriers that lie kPitch bytes apart. One thread does that, as the lanes of a warp would take
// turns, with a fence for each. A barrier must follow before another thread uses them.
template <u32 kCount = 1, u32 kPitch = 0>
SG_DEVICE void mbarrier_init(u32 first, u32 count) {
  SG_UNROLL
  for (u32 i = 0; i < kCount; i++)
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(first + kPitch * i), "r"(count) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Arrives, and says how many bytes the phase waits for. Some may have landed already.
SG_DEVICE void mbarrier_arrive_expect_tx(u32 mbarrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(mbarrier), "r"(bytes) : "memory");
}

// Waits a short while for the first phase to complete. It takes the scope of the cluster to see what other blocks
// stored.
SG_DEVICE bool mbarrier_try_wait_cluster(u32 mbarrier) {
  u32 passed;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
               : "=r"(passed) : "r"(mbarrier) : "memory");
  return passed;
}

// Returns once the first phase has completed. The blocks of a cluster run together, so it will; if a fault
// means that it does not, the launch fails after seconds instead of hanging the card.
SG_DEVICE void mbarrier_wait_cluster(u32 mbarrier) {
  SG_NO_UNROLL
  for (u32 tries = 0; !mbarrier_try_wait_cluster(mbarrier); tries++)
    if (tries >> 26) __trap();
}

// ---- The barrier of a cluster, and distributed shared memory

// Every thread of the cluster arrives, and then waits. This orders no memory.
SG_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
SG_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Stores to `address` in the shared memory of block `rank` of the cluster, and counts the bytes at its `mbarrier`.
SG_DEVICE void st_async(u32 rank, u32 mbarrier, u32 address, Vector v) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(mbarrier) : "r"(rank));
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(address), "r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3]), "r"(mbarrier)
               : "memory");
}

}  // namespace sg
