// The primitives of the warp-specialized kernel, on sm_90a.
#pragma once

namespace sg {

// ---- Registers

// A warpgroup, which is four warps, hands back its registers beyond kRegisters, or waits until it can have that many.
template <u32 kRegisters>
SG_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <u32 kRegisters>
SG_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- mbarriers that go through many phases

SG_DEVICE void mbarrier_arrive(u32 mbarrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(mbarrier) : "memory");
}

// Waits a short while for the phase of this parity to complete.
SG_DEVICE bool mbarrier_try_wait(u32 mbarrier, u32 parity) {
  u32 passed;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(passed) : "r"(mbarrier), "r"(parity) : "memory");
  return passed;
}

// Returns once the phase of this parity has completed. A new mbarrier counts as having completed an odd one. After
// seconds it fails the launch instead of hanging the card, and no `wgmma` may be running at a trap.
SG_DEVICE void mbarrier_wait(u32 mbarrier, u32 parity) {
  if (mbarrier_try_wait(mbarrier, parity)) return;
  SG_NO_UNROLL
  for (u32 tries = 0; !mbarrier_try_wait(mbarrier, parity); tries++)
    if (tries >> 26) asm volatile("wgmma.wait_group.sync.aligned 0; trap;");
}

// ---- TMA

// True in one lane of the warp. The compiler then knows that what it guards runs once.
SG_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

SG_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Starts to copy a box, and counts its bytes at `mbarrier`. Zeros stand for what is outside the matrix. `to` is a
// multiple of 128, or of 1024 where the map has the 128-byte swizzle, which `swizzled` describes.
template <Source kSource = Source::activation>
SG_DEVICE void tma_load(u32 to, const TensorMap& map, u32 column, u32 row, u32 mbarrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(to), "l"(&map), "r"(column), "r"(row), "r"(mbarrier)
               : "memory");
}

// Undoes `stmatrix_trans`.
SG_DEVICE Vector ldmatrix_trans(u32 shared_row) {
  Vector v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "r"(shared_row)
               : "memory");
  return v;
}

// Undoes `ldmatrix`, but for a transposition: the row that lane 8i + r names gets column r of matrix i.
SG_DEVICE void stmatrix_trans(u32 shared_row, const Vector& v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_row), "r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3])
               : "memory");
}

// Lets TMA see what this thread wrote to shared memory. A barrier follows.
SG_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts to store a box, less what lies outside the matrix.
SG_DEVICE void tma_store(const TensorMap& map, u32 column, u32 row, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               :
               : "l"(&map), "r"(column), "r"(row), "r"(from)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns once this thread's boxes have left shared memory. The block must not end sooner.
SG_DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// ---- wgmma: matrix instructions that a warpgroup starts together, and that run in the background

// Comes between writing the registers of a batch of `wgmma` and starting it. `wgmma_commit` closes the batch.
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
#define SG_OPERANDS_8 "%0, %1, %2, %3"
#define SG_OPERANDS_16 SG_OPERANDS_8 ", %4, %5, %6, %7"
#define SG_OPERANDS_32 SG_OPERANDS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SG_OPERANDS_48 SG_OPERANDS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SG_OPERANDS_64 SG_OPERANDS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SG_OPERANDS_96 SG_OPERANDS_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define SG_OPERANDS_128 SG_OPERANDS_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SG_OPERANDS_160 SG_OPERANDS_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define SG_OPERANDS_192 SG_OPERANDS_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SG_OPERANDS_256 SG_OPERANDS_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, " \
  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define SG_ACCUM_8(as, t) as(c[t][0]), as(c[t][1]), as(c[t][2]), as(c[t][3])
#define SG_ACCUM_16(as, t) SG_ACCUM_8(as, t), SG_ACCUM_8(as, t + 1)
#define SG_ACCUM_32(as, t) SG_ACCUM_16(as, t), SG_ACCUM_16(as, t + 2)
#define SG_ACCUM_48(as, t) SG_ACCUM_32(as, t), SG_ACCUM_16(as, t + 4)
#define SG_ACCUM_64(as, t) SG_ACCUM_32(as, t), SG_ACCUM_32(as, t + 4)
#define SG_ACCUM_96(as, t) SG_ACCUM_64(as, t), SG_ACCUM_32(as, t + 8)
#define SG_ACCUM_128(as, t) SG_ACCUM_64(as, t), SG_ACCUM_64(as, t + 8)
#define SG_ACCUM_160(as, t) SG_ACCUM_128(as, t), SG_ACCUM_32(as, t + 16)
#define SG_ACCUM_192(as, t) SG_ACCUM_128(as, t), SG_ACCUM_64(as, t + 16)
#define SG_ACCUM_256(as, t) SG_ACCUM_128(as, t), SG_ACCUM_128(as, t + 16)

#define SG_SIZE(n, a0, a1, a2, a3, b, adds, as, shape, rest)                                                     \
  if constexpr (kFragments * 8 == n)                                                                                 \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n shape " {" \
                 SG_OPERANDS_##n "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", p" rest "; }"              \
                 : SG_ACCUM_##n(as, 0)                                                                            \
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

// The low half of a matrix descriptor: the address in vectors, and a stride that the 128-byte swizzle does not use.
SG_DEVICE u32 wgmma_descriptor(u32 address) { return (address & 0x3ffff) >> 4 | 1 << 16; }

// Starts `mma` or `mma_bytes` for each of `kFragments` fragments of tokens, each warp with its own `a`. Without `add`,
// the products replace `c`. The tokens are the rows of a box. `b` is its `wgmma_descriptor`, plus the vectors from
// there to the first token's 32 bytes, as if they were not swizzled.
template <Type kA, Type kB, u32 kFragments, class Sum>
SG_DEVICE void wgmma(Sum (&c)[kFragments][4], const Vector& a, u32 b, bool add) {
  // The descriptor's high half has the vectors between eight rows, and the kind of swizzle.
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
