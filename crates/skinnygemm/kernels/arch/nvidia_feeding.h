// The primitives for a block in which one warp feeds the others. They need sm_90a.
#pragma once

namespace sg {

// ---- Registers

// A group of four warps hands back its registers beyond this many, or waits until it can have this many.
template <u32 kRegisters>
SG_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <u32 kRegisters>
SG_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Results through the copy engine

// Undoes `ldmatrix`, but for a transposition: the row that lane 8i + r names gets column r of matrix i.
SG_DEVICE void stmatrix_trans(u32 shared_row, const Vector& v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_row), "r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3])
               : "memory");
}

// Lets the copy engine see what this thread wrote to shared memory. A barrier follows.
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

}  // namespace sg
