// The primitives of the tile family on NVIDIA GPUs. The matrix instructions need sm_90a, and the rest sm_90.
#pragma once

namespace sg {

// A barrier for `threads` threads of the block. `name` is from 1 to 15.
SG_DEVICE void named_barrier_sync(u32 name, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// ---- Clusters

// Orders shared memory across the cluster, between an arrival and the `cluster_wait` behind it.
SG_DEVICE void cluster_arrive_release() { asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory"); }

// Reads the shared memory of block `rank` of the cluster, which must not have ended.
SG_DEVICE Vector ld_shared_cluster(u32 rank, u32 address) {
  Vector v;
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "r"(address)
               : "memory");
  return v;
}

// ---- Gates: 8 bytes of shared memory that pass a phase when `members` have arrived, and the bytes that they announced

// Opens gates that lie 16 bytes apart. One thread does, and a barrier of the block comes before another uses them.
// The lanes of a warp would take turns at it, with a fence for each.
template <u32 kCount>
SG_DEVICE void mbarrier_init(u32 first, u32 members) {
  SG_UNROLL
  for (u32 i = 0; i < kCount; i++)
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(first + 16 * i), "r"(members) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

SG_DEVICE void mbarrier_arrive(u32 gate) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(gate) : "memory"); }
SG_DEVICE void mbarrier_arrive_expect_tx(u32 gate, u32 bytes) { expect_bytes(gate, bytes); }

// Returns once the gate has passed the phase of this parity. A new gate has passed an odd one. It gives up as
// `mbarrier_wait_cluster` does, but products must be done before a trap.
SG_DEVICE void mbarrier_wait(u32 gate, u32 parity) {
  if (mbarrier_try_wait(gate, parity)) return;
  SG_NO_UNROLL
  for (u32 tries = 0; !mbarrier_try_wait(gate, parity); tries++)
    if (tries >> 26) asm volatile("wgmma.wait_group.sync.aligned 0; trap;");
}

// ---- The copy engine

// True in one lane of the warp. The compiler then knows that what it guards runs once.
SG_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

SG_DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Starts to copy a box, and counts its bytes at `gate`. Zeros stand for what is outside the matrix. `to` is a multiple
// of 128, or of 1024 where the map says that its rows are lines, which are permuted as `swizzled` says.
template <Source kSource = Source::activation>
SG_DEVICE void tma_load(u32 to, const TensorMap& map, u32 column, u32 row, u32 gate) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(to), "l"(&map), "r"(column), "r"(row), "r"(gate)
               : "memory");
}

// ---- Matrix instructions that four warps start together, and that run in the background

// Comes between writing the registers of a batch of products and starting it.
SG_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SG_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all batches but the newest `kPending`.
template <u32 kPending>
SG_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving the making or the use of a value across this place.
SG_DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
SG_DEVICE void pin(u32& word) { asm volatile("" : "+r"(word)::"memory"); }
SG_DEVICE void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

// An instruction names each of its registers, so each count of tokens has a text of its own.
#define SG_PLACES_8 "%0, %1, %2, %3"
#define SG_PLACES_16 SG_PLACES_8 ", %4, %5, %6, %7"
#define SG_PLACES_32 SG_PLACES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SG_PLACES_48 SG_PLACES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SG_PLACES_64 SG_PLACES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SG_PLACES_96 SG_PLACES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define SG_PLACES_128 SG_PLACES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SG_PLACES_160 SG_PLACES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define SG_PLACES_192 SG_PLACES_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SG_PLACES_256 SG_PLACES_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, " \
  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define SG_SUMS_8(as, t) as(c[t][0]), as(c[t][1]), as(c[t][2]), as(c[t][3])
#define SG_SUMS_16(as, t) SG_SUMS_8(as, t), SG_SUMS_8(as, t + 1)
#define SG_SUMS_32(as, t) SG_SUMS_16(as, t), SG_SUMS_16(as, t + 2)
#define SG_SUMS_48(as, t) SG_SUMS_32(as, t), SG_SUMS_16(as, t + 4)
#define SG_SUMS_64(as, t) SG_SUMS_32(as, t), SG_SUMS_32(as, t + 4)
#define SG_SUMS_96(as, t) SG_SUMS_64(as, t), SG_SUMS_32(as, t + 8)
#define SG_SUMS_128(as, t) SG_SUMS_64(as, t), SG_SUMS_64(as, t + 8)
#define SG_SUMS_160(as, t) SG_SUMS_128(as, t), SG_SUMS_32(as, t + 16)
#define SG_SUMS_192(as, t) SG_SUMS_128(as, t), SG_SUMS_64(as, t + 16)
#define SG_SUMS_256(as, t) SG_SUMS_128(as, t), SG_SUMS_128(as, t + 16)

#define SG_SIZE(n, a0, a1, a2, a3, b, adds, as, shape, rest)                                                     \
  if constexpr (kTiles * 8 == n)                                                                                 \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n shape " {" \
                 SG_PLACES_##n "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", p" rest "; }"              \
                 : SG_SUMS_##n(as, 0)                                                                            \
                 : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(descriptor), "r"(u32(add)));

#define SG_SIZES(as, shape, rest) \
  SG_SIZE(8, 4, 5, 6, 7, 8, 9, as, shape, rest) \
  SG_SIZE(16, 8, 9, 10, 11, 12, 13, as, shape, rest) \
  SG_SIZE(32, 16, 17, 18, 19, 20, 21, as, shape, rest) \
  SG_SIZE(48, 24, 25, 26, 27, 28, 29, as, shape, rest) \
  SG_SIZE(64, 32, 33, 34, 35, 36, 37, as, shape, rest) \
  SG_SIZE(96, 48, 49, 50, 51, 52, 53, as, shape, rest) \
  SG_SIZE(128, 64, 65, 66, 67, 68, 69, as, shape, rest) \
  SG_SIZE(160, 80, 81, 82, 83, 84, 85, as, shape, rest) \
  SG_SIZE(192, 96, 97, 98, 99, 100, 101, as, shape, rest) \
  SG_SIZE(256, 128, 129, 130, 131, 132, 133, as, shape, rest)

// The address in vectors, and a step that this permutation does not use.
SG_DEVICE u32 wgmma_descriptor(u32 address) { return (address & 0x3ffff) >> 4 | 1 << 16; }

// Starts `mma` or `mma_bytes` for each of `kTiles` tiles of tokens, each warp with its own `a`. Without `add`, the
// products replace `c`. The tokens are the rows of a box. `b` is its `wgmma_descriptor`, plus the vectors from there to the
// first token's 32 bytes, as if they were not permuted.
template <Type kA, Type kB, u32 kTiles, class Sum>
SG_DEVICE void wgmma(Sum (&c)[kTiles][4], const Vector& a, u32 b, bool add) {
  // The vectors between eight rows, and the kind of permutation.
  const u64 descriptor = b | u64(1024 >> 4) << 32 | u64(1) << 62;
  if constexpr (kA == Type::f16) { SG_SIZES("+f", "k16.f32.f16.f16", ", 1, 1, 0") }
  else if constexpr (kA == Type::bf16) { SG_SIZES("+f", "k16.f32.bf16.bf16", ", 1, 1, 0") }
  else if constexpr (kA == Type::i8) { SG_SIZES("+r", "k32.s32.s8.s8", "") }
  else if constexpr (kA == Type::e4m3fn && kB == Type::e4m3fn) { SG_SIZES("+f", "k32.f32.e4m3.e4m3", ", 1, 1") }
  else if constexpr (kA == Type::e4m3fn) { SG_SIZES("+f", "k32.f32.e4m3.e5m2", ", 1, 1") }
  else if constexpr (kB == Type::e4m3fn) { SG_SIZES("+f", "k32.f32.e5m2.e4m3", ", 1, 1") }
  else { SG_SIZES("+f", "k32.f32.e5m2.e5m2", ", 1, 1") }
}

}  // namespace sg
