// The primitives of nvidia.h in plain C++, so that tests run the real kernels without a GPU.
// It also enforces what hardware leaves to luck: alignment, the order around `await_producer`, and that an
// asynchronous copy lands only when it is awaited.
#pragma once

#include "arch/host_fibers.h"

#define SG_DEVICE inline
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
inline Warp& warp() { return self().block->warps[self().thread / kLanes]; }
inline u32 lane() { return self().thread % kLanes; }

inline void check_aligned(const void* p, u64 bytes) {
  if (reinterpret_cast<u64>(p) % bytes) fault("a misaligned access");
}

inline void check_operand() {
  if (!self().awaited) fault("an operand was touched before await_producer");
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
inline void sync_warp() { host::meet(host::warp().barrier, kLanes, [] {}); }
inline void sync_block() { host::meet(host::self().block->barrier, host::state->grid->threads, [] {}); }
inline u32 warp_uniform(u32 value) { return value; }
inline const u8* kept(const u8* p) { return p; }
inline u32 kept(u32 value) { return value; }
inline u32 shared_memory() { return 0; }

template <class T>
T& shared(u32 address) {
  return *reinterpret_cast<T*>(host::in_shared(address, sizeof(T)));
}

inline void release_dependents() {}
inline void await_producer() { host::self().awaited = true; }

inline void cluster_arrive() {
  host::self().cluster_phase = host::state->cluster_barrier.phase;
  host::arrive(host::state->cluster_barrier, host::state->grid->cluster * host::state->grid->threads);
}
inline void cluster_wait() { host::wait_past(host::state->cluster_barrier, host::self().cluster_phase); }

// Here a mailbox is a barrier whose `arrived` counts down the bytes still to come, from kUnexpected until it is told.
constexpr u32 kUnexpected = 1u << 30;

inline void count_down(host::Barrier& mailbox, u32 bytes) {
  if (mailbox.phase != 0 || mailbox.arrived < bytes) host::fault("a store to a mailbox that is not open, or is full");
  mailbox.arrived -= bytes;
  mailbox.phase = mailbox.arrived == 0;
}

inline void open_mailbox(u32 mailbox) { shared<host::Barrier>(mailbox) = {kUnexpected, 0}; }
inline void expect_bytes(u32 mailbox, u32 bytes) { count_down(shared<host::Barrier>(mailbox), kUnexpected - bytes); }
inline void await_mailbox(u32 mailbox) { host::wait_past(shared<host::Barrier>(mailbox), 0); }

inline void send(u32 rank, u32 mailbox, u32 address, Vector v) {
  if (rank >= host::state->grid->cluster) host::fault("a store to a block outside the cluster");
  host::Block& peer = host::state->blocks[rank];
  memcpy(host::in_shared(address, sizeof v, peer), &v, sizeof v);
  count_down(*reinterpret_cast<host::Barrier*>(host::in_shared(mailbox, sizeof(host::Barrier), peer)), sizeof v);
}

template <class T>
T load(const u8* p) {
  host::check_operand();
  host::check_aligned(p, sizeof(T));
  return *reinterpret_cast<const T*>(p);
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
__attribute__((noinline)) void copy_async(u32 to, const u8* from, bool wanted, bool exists) {
  if (!wanted) return;
  host::Fiber& fiber = host::self();
  if (fiber.copies == host::kMostCopies) host::fault("too many copies in flight");
  const Vector data = !exists ? Vector{} : kSource == Source::owned ? load_constant<Vector>(from) : load<Vector>(from);
  fiber.pending[fiber.copies++] = {host::in_shared(to, sizeof data), data, fiber.batch};
  memset(host::in_shared(to, sizeof data), 0xff, sizeof data);
}

inline void commit_copies() { host::self().batch++; }

template <u32 kPending>
void await_copies() {
  host::Fiber& fiber = host::self();
  u32 kept = 0;
  for (u32 i = 0; i < fiber.copies; i++) {
    const host::Copy copy = fiber.pending[i];
    if (copy.batch + kPending < fiber.batch) memcpy(copy.to, &copy.data, 16);
    else fiber.pending[kept++] = copy;
  }
  fiber.copies = kept;
}

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline u32 select_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (u32 i = 0; i < 4; i++) result |= u32((u64(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

inline float from_f16(u16 bits) {
  const u32 magnitude = bits & 0x7fff;
  const float value = magnitude >= 0x7c00   ? as_float(0x7f800000 | (magnitude & 0x3ff) << 13)
                      : magnitude >= 0x0400 ? as_float((magnitude << 13) + (112u << 23))
                                            : float(magnitude) * 0x1p-24f;
  return bits & 0x8000 ? -value : value;
}

template <Type kType>
u16 to_half(float value) {
  if (value != value) return 0x7fff;
  const u32 bits = as_bits(value), magnitude = bits & 0x7fffffff;
  if (kType == Type::bf16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const u32 sign = bits >> 16 & 0x8000;
  if (as_float(magnitude) >= 65520.0f) return sign | 0x7c00;
  // Adding 0.5 rounds to multiples of 2^-24, the spacing of f16's subnormals.
  if (as_float(magnitude) < 0x1p-14f) return sign | (as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f));
  return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

namespace host {
template <Type kType>
float half_of(u32 pair, u32 which) {
  const u16 bits = pair >> 16 * which;
  return kType == Type::f16 ? from_f16(bits) : as_float(u32(bits) << 16);
}
}  // namespace host

template <Type kType>
__attribute__((noinline)) u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 d = 0;
  for (u32 i = 0; i < 2; i++) {
    const double sum = double(host::half_of<kType>(a, i)) * host::half_of<kType>(b, i) + host::half_of<kType>(c, i);
    d |= u32(to_half<kType>(float(sum))) << 16 * i;
  }
  return d;
}

__attribute__((noinline)) inline Vector load_matrices(u32 shared_row) {
  host::Warp& warp = host::warp();
  warp.rows[host::lane()] = host::in_shared(shared_row, sizeof(Vector));
  host::meet(warp.barrier, kLanes, [&] {
    for (u32 lane = 0; lane < kLanes; lane++)
      for (u32 i = 0; i < 4; i++) memcpy(&warp.a[lane].word[i], warp.rows[8 * i + lane / 4] + lane % 4 * 4, 4);
  });
  return warp.a[host::lane()];
}

template <Type kType>
__attribute__((noinline)) void mma(float (&c)[4], const Vector& a, u32 b0, u32 b1) {
  host::Warp& warp = host::warp();
  const u32 me = host::lane();
  warp.a[me] = a;
  warp.b[me][0] = b0;
  warp.b[me][1] = b1;
  memcpy(warp.c[me], c, sizeof c);
  host::meet(warp.barrier, kLanes, [&] {
    double left[16][16], right[8][16];
    for (u32 lane = 0; lane < kLanes; lane++)
      for (u32 e = 0; e < 2; e++) {
        const u32 quad = lane / 4, k = lane % 4 * 2 + e;
        for (u32 i = 0; i < 4; i++)
          left[quad + i % 2 * 8][k + i / 2 * 8] = host::half_of<kType>(warp.a[lane].word[i], e);
        for (u32 i = 0; i < 2; i++) right[quad][k + i * 8] = host::half_of<kType>(warp.b[lane][i], e);
      }
    for (u32 lane = 0; lane < kLanes; lane++)
      for (u32 i = 0; i < 4; i++) {
        double sum = warp.c[lane][i];
        for (u32 k = 0; k < 16; k++) sum += left[lane / 4 + i / 2 * 8][k] * right[lane % 4 * 2 + i % 2][k];
        warp.c[lane][i] = float(sum);
      }
  });
  memcpy(c, warp.c[me], sizeof c);
}

}  // namespace sg
