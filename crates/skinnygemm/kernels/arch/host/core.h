// The primitives of nvidia/core.h in plain C++, so that tests run the real kernels without a GPU.
// It also enforces what hardware leaves to luck: alignment, the order around `grid_dependency_wait`, and that an
// asynchronous copy lands only when it is awaited.
#pragma once

#include "arch/host/fibers.h"

#define SG_DEVICE inline
#define SG_INLINED
#define SG_UNROLL
#define SG_NO_UNROLL

#define SG_ENTRY(function, Args, threads, blocks)                                                            \
  extern "C" __attribute__((visibility("default"))) void SG_NAME(sg::host::Grid* grid, const void* args,     \
                                                                 sg::u64 args_bytes) {                       \
    if (args_bytes != sizeof(Args)) grid->fault = "the arguments have another size than the kernel expects"; \
    else sg::host::run_grid(grid, [](const void* a) { function(*static_cast<const Args*>(a)); }, args);      \
  }

namespace sg {

namespace host {
inline Warp& warp() { return self().block->warps[self().thread / kWave]; }
inline u32 lane() { return self().thread % kWave; }

inline void check_aligned(const void* p, u64 bytes) {
  if (reinterpret_cast<u64>(p) % bytes) fault("a misaligned access");
}

inline void check_operand() {
  if (!self().awaited) fault("an operand was touched before grid_dependency_wait");
}

inline void check_constant(const u8* p, u64 bytes) {
  if (!state->grid->is_constant(p, bytes)) fault("a constant load from memory that is not a Weight");
}

inline u8* in_shared(u32 address, u32 bytes, Block& block = *self().block) {
  if (address % bytes) fault("a misaligned access to shared memory");
  if (u64(address) + bytes > state->grid->shared_bytes) fault("an access outside shared memory");
  return block.shared + address;
}
}  // namespace host

inline u32 thread_index() { return host::self().thread; }
inline u32 block_x() { return host::self().block_x; }
inline u32 block_y() { return host::self().block_y; }
inline u32 grid_x() { return host::state->grid->blocks_x; }
inline u32 grid_y() { return host::state->grid->blocks_y; }
inline void sync_warp() { host::meet(host::warp().barrier, kWave, [] {}); }
inline void sync_block() { host::meet(host::self().block->barrier, host::state->grid->threads, [] {}); }
inline void named_barrier_sync(u32 name, u32 threads) { host::meet(host::self().block->named[name], threads, [] {}); }
inline u32 warp_uniform(u32 value) { return value; }
inline const u8* kept(const u8* p) { return p; }
inline u32 kept(u32 value) { return value; }
inline u32 not_hoisted(u32 value) { return value; }
inline u32 shared_memory() { return 0; }

template <class T>
T& shared(u32 address) {
  return *reinterpret_cast<T*>(host::in_shared(address, sizeof(T)));
}

inline u32 atomic_add_shared(u32 address, u32 value) { return (shared<u32>(address) += value) - value; }
inline void launch_dependents() {}
inline void prefetch(const u8*) {}
inline void grid_dependency_wait() { host::self().awaited = true; }

template <class T>
T load_settled(const u8* p) {
  host::check_aligned(p, sizeof(T));
  return *reinterpret_cast<const T*>(p);
}

template <class T>
T load(const u8* p) {
  host::check_operand();
  return load_settled<T>(p);
}

template <class T>
void store(u8* p, T value) {
  host::check_operand();
  host::check_aligned(p, sizeof(T));
  *reinterpret_cast<T*>(p) = value;
}

template <class T>
T load_constant(const u8* p) {
  host::check_constant(p, sizeof(T));
  host::check_aligned(p, sizeof(T));
  return *reinterpret_cast<const T*>(p);
}

template <Source kSource>
__attribute__((noinline)) void cp_async(u32 to, const u8* from, bool wanted, bool exists) {
  if (!wanted) return;
  host::Fiber& fiber = host::self();
  if (fiber.copies == host::kMostCopies) host::fault("too many copies in flight");
  const auto read = kSource == Source::owned ? load_constant<Vector> : kSource == Source::settled ? load_settled<Vector> : load<Vector>;
  const Vector data = exists ? read(from) : Vector{};
  fiber.pending[fiber.copies++] = {host::in_shared(to, sizeof data), data, fiber.batch};
  memset(host::in_shared(to, sizeof data), 0xff, sizeof data);
}

inline void cp_async_commit() { host::self().batch++; }

template <u32 kPending>
void cp_async_wait() {
  host::Fiber& fiber = host::self();
  u32 kept = 0;
  for (u32 i = 0; i < fiber.copies; i++) {
    const host::Copy copy = fiber.pending[i];
    if (copy.batch + kPending < fiber.batch) memcpy(copy.to, &copy.data, 16);
    else fiber.pending[kept++] = copy;
  }
  fiber.copies = kept;
}

}  // namespace sg

#include "arch/host/numbers.h"

#ifdef SG_AMD
#include "arch/host/amd.h"
#else
#include "arch/host/nvidia.h"
#endif
