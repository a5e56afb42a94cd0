// The primitives of nvidia/hopper.h in plain C++. A `wgmma` and a TMA store happen only when they are awaited, so
// shared memory that is reused too soon gives a wrong result.
#pragma once

namespace sg {

namespace host {
// Mirrors `driver::host::tensor_map`.
struct Map {
  u8* data;
  u64 size, columns, rows, pitch, box_rows, box_bytes, is_swizzled;
};

inline u32 swizzle(u32 address) { return address ^ (address >> 7 & 7) << 4; }

// Gives each place of a box that starts at `first` in shared memory, with its byte of the matrix or null.
template <class Each>
void for_each_byte(const Map& map, u32 column, u32 row, u32 first, Each each) {
  if (first % (map.is_swizzled ? 1024 : 128) || column * map.size % 16) fault("a misaligned box");
  for (u32 i = 0; i < map.box_rows * map.box_bytes; i++) {
    const u64 line = row + i / map.box_bytes, byte = column * map.size + i % map.box_bytes;
    const bool exists = line < map.rows && byte < map.columns * map.size;
    each(map.is_swizzled ? swizzle(first + i) : first + i, exists ? map.data + line * map.pitch + byte : nullptr);
  }
}
}  // namespace host

template <u32 kRegisters>
void setmaxnreg_dec() {}

template <u32 kRegisters>
void setmaxnreg_inc() {}

inline void mbarrier_arrive(u32 mbarrier) { host::count_at(shared<host::Barrier>(mbarrier), -host::kArrival); }

inline void mbarrier_wait(u32 address, u32 parity) {
  const host::Barrier& mbarrier = shared<host::Barrier>(address);
  if (mbarrier.phase % 2 == parity) host::wait_past(mbarrier, mbarrier.phase);
}

inline bool elect_one() { return sync_warp(), host::lane() == 0; }
inline void prefetch_tensor_map(const TensorMap&) {}

template <Source kSource = Source::activation>
void tma_load(u32 to, const TensorMap& opaque, u32 column, u32 row, u32 mbarrier) {
  const host::Map& map = reinterpret_cast<const host::Map&>(opaque);
  if (kSource == Source::owned) host::check_constant(map.data, (map.rows - 1) * map.pitch + map.columns * map.size);
  else host::check_operand();
  host::for_each_byte(map, column, row, to, [](u32 place, const u8* byte) { shared<u8>(place) = byte ? *byte : 0; });
  host::count_at(shared<host::Barrier>(mbarrier), -int(map.box_rows * map.box_bytes));
}

__attribute__((noinline)) inline Vector ldmatrix_trans(u32 shared_row) {
  host::Warp& warp = host::warp();
  warp.rows[host::lane()] = host::in_shared(shared_row, sizeof(Vector));
  host::meet(warp.barrier, kLanes, [&] {
    for (u32 lane = 0; lane < kLanes; lane++)
      for (u32 j = 0; j < 8; j++) {
        u8* to = reinterpret_cast<u8*>(&warp.a[lane]) + 2 * j;
        memcpy(to, warp.rows[j / 2 * 8 + lane % 4 * 2 + j % 2] + lane / 4 * 2, 2);
      }
  });
  return warp.a[host::lane()];
}

__attribute__((noinline)) inline void stmatrix_trans(u32 shared_row, const Vector& v) {
  host::Warp& warp = host::warp();
  warp.rows[host::lane()] = host::in_shared(shared_row, sizeof(Vector));
  warp.a[host::lane()] = v;
  host::meet(warp.barrier, kLanes, [&] {
    for (u32 lane = 0; lane < kLanes; lane++)
      for (u32 j = 0; j < 8; j++) {
        const u16 value = warp.a[lane].word[j / 2] >> j % 2 * 16;
        memcpy(const_cast<u8*>(warp.rows[j / 2 * 8 + lane % 4 * 2 + j % 2]) + lane / 4 * 2, &value, 2);
      }
  });
}

inline void fence_proxy_async() {}

inline void tma_store(const TensorMap& map, u32 column, u32 row, u32 from) {
  host::Fiber& fiber = host::self();
  if (fiber.stores == host::kMostStores) host::fault("too many stores in flight");
  fiber.storing[fiber.stores++] = {&map, column, row, from};
}

inline void tma_store_wait() {
  host::Fiber& fiber = host::self();
  for (; fiber.stores > 0; fiber.stores--) {
    const auto [map, column, row, from] = fiber.storing[fiber.stores - 1];
    host::for_each_byte(*static_cast<const host::Map*>(map), column, row, from, [](u32 place, u8* byte) {
      if (byte) store(byte, shared<u8>(place));
    });
  }
}

inline u32 wgmma_descriptor(u32 address) { return address / 16; }
inline void wgmma_fence() {}
inline void wgmma_commit() { host::self().wgmma_batch++; }

template <class T>
void pin(T&) {}

template <u32 kPending>
void wgmma_wait() {
  host::Fiber& fiber = host::self();
  u32 kept = 0;
  for (u32 i = 0; i < fiber.wgmmas; i++) {
    const host::PendingWgmma product = fiber.started[i];
    if (product.batch + kPending < fiber.wgmma_batch) product.run(product);
    else fiber.started[kept++] = product;
  }
  fiber.wgmmas = kept;
}

namespace host {
template <Type kType>
double element_of(u32 word, u32 which) {
  if constexpr (kType == Type::f16 || kType == Type::bf16) return half_of<kType>(word, which);
  else return byte_of<kType>(word, which);
}

template <Type kA, Type kB, u32 kFragments, class Sum>
void run_wgmma(const PendingWgmma& product) {
  constexpr u32 kPer = kA == Type::f16 || kA == Type::bf16 ? 2 : 4;
  double rows[2][8 * kPer], token[8 * kPer];
  for (u32 k = 0; k < 8 * kPer; k++)
    for (u32 upper = 0; upper < 2; upper++)
      rows[upper][k] = element_of<kA>(product.quad[k / kPer % 4].word[k / kPer / 4 * 2 + upper], k % kPer);
  for (u32 i = 0; i < 2 * kFragments; i++) {
    const u32 line = product.b + (i / 2 * 8 + lane() % 4 * 2 + i % 2) * 128;
    for (u32 k = 0; k < 8 * kPer; k++) token[k] = element_of<kB>(shared<u32>(swizzle(line + k / kPer * 4)), k % kPer);
    for (u32 upper = 0; upper < 2; upper++) {
      Sum& c = static_cast<Sum*>(product.c)[i / 2 * 4 + upper * 2 + i % 2];
      double sum = product.adds ? c : 0;
      for (u32 k = 0; k < 8 * kPer; k++) sum += rows[upper][k] * token[k];
      c = sum;
    }
  }
}
}  // namespace host

template <Type kA, Type kB, u32 kFragments, class Sum>
__attribute__((noinline)) void wgmma(Sum (&c)[kFragments][4], const Vector& a, u32 b, bool add) {
  host::Fiber &fiber = host::self(), *lanes = &fiber - host::lane();
  if (fiber.wgmmas == host::kMostWgmmas) host::fault("too many wgmmas in flight");
  host::Warp& warp = host::warp();
  host::PendingWgmma& product = fiber.started[fiber.wgmmas++];
  product = {host::run_wgmma<kA, kB, kFragments, Sum>, c, b * 16, add, fiber.wgmma_batch};
  warp.a[host::lane()] = a;
  host::meet(warp.barrier, kLanes, [&] {
    for (u32 lane = 0; lane < kLanes; lane++)
      memcpy(lanes[lane].started[fiber.wgmmas - 1].quad, warp.a + lane / 4 * 4, sizeof product.quad);
  });
}

}  // namespace sg
