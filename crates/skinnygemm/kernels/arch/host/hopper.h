// The primitives of nvidia_tiles.h in plain C++. Products happen only when they are awaited, so a box that is
// given back too soon gives a wrong result.
#pragma once

namespace sg {

inline void named_barrier_sync(u32 name, u32 threads) { host::meet(host::self().block->named[name], threads, [] {}); }

inline void cluster_arrive_release() { cluster_arrive(); }

namespace host {
// A gate is a barrier whose `arrived` has its members in the top byte, and below them what it still waits for.
constexpr u32 kArrival = 1 << 18, kMember = 1 << 24;

inline void count_at(u32 address, int change) {
  Barrier& gate = shared<Barrier>(address);
  gate.arrived += change;
  if (gate.arrived % kMember == 0) gate = {gate.arrived + gate.arrived / kMember * kArrival, gate.phase + 1};
}

// Mirrors `driver::host::tensor_map`.
struct Map {
  u8* data;
  u64 size, columns, rows, pitch, box_rows, box_bytes, has_lines;
};

inline u32 permuted(u32 address) { return address ^ (address >> 7 & 7) << 4; }

// Gives each place of a box that starts at `first` in shared memory, with its byte of the matrix or null.
template <class Each>
void for_each_byte(const Map& map, u32 column, u32 row, u32 first, Each each) {
  if (first % (map.has_lines ? 1024 : 128) || column * map.size % 16) fault("a misaligned box");
  for (u32 i = 0; i < map.box_rows * map.box_bytes; i++) {
    const u64 line = row + i / map.box_bytes, byte = column * map.size + i % map.box_bytes;
    const bool exists = line < map.rows && byte < map.columns * map.size;
    each(map.has_lines ? permuted(first + i) : first + i, exists ? map.data + line * map.pitch + byte : nullptr);
  }
}
}  // namespace host

inline Vector ld_shared_cluster(u32 rank, u32 address) {
  if (rank >= host::state->grid->cluster) host::fault("a load from a block outside the cluster");
  host::Block& peer = host::state->blocks[rank];
  if (peer.ended == host::state->grid->threads) host::fault("a load from a block that has ended");
  return *reinterpret_cast<Vector*>(host::in_shared(address, sizeof(Vector), peer));
}

template <u32 kCount>
void mbarrier_init(u32 first, u32 members) {
  for (u32 i = 0; i < kCount; i++)
    shared<host::Barrier>(first + 16 * i) = {members * (host::kMember + host::kArrival), 0};
}

inline void mbarrier_arrive(u32 gate) { host::count_at(gate, -host::kArrival); }
inline void mbarrier_arrive_expect_tx(u32 gate, u32 bytes) { host::count_at(gate, bytes - host::kArrival); }

inline void mbarrier_wait(u32 address, u32 parity) {
  const host::Barrier& gate = shared<host::Barrier>(address);
  if (gate.phase % 2 == parity) host::wait_past(gate, gate.phase);
}

inline bool elect_one() { return sync_warp(), host::lane() == 0; }
inline void prefetch_tensor_map(const TensorMap&) {}

template <Source kSource = Source::activation>
void tma_load(u32 to, const TensorMap& opaque, u32 column, u32 row, u32 gate) {
  const host::Map& map = reinterpret_cast<const host::Map&>(opaque);
  if (kSource == Source::owned) host::check_constant(map.data, (map.rows - 1) * map.pitch + map.columns * map.size);
  else host::check_operand();
  host::for_each_byte(map, column, row, to, [](u32 place, const u8* byte) { shared<u8>(place) = byte ? *byte : 0; });
  host::count_at(gate, -int(map.box_rows * map.box_bytes));
}

inline u32 wgmma_descriptor(u32 address) { return address / 16; }
inline void wgmma_fence() {}
inline void wgmma_commit() { host::self().product_batch++; }

template <class T>
void pin(T&) {}

template <u32 kPending>
void wgmma_wait() {
  host::Fiber& fiber = host::self();
  u32 kept = 0;
  for (u32 i = 0; i < fiber.products; i++) {
    const host::Product product = fiber.started[i];
    if (product.batch + kPending < fiber.product_batch) product.run(product);
    else fiber.started[kept++] = product;
  }
  fiber.products = kept;
}

namespace host {
template <Type kType>
double element_of(u32 word, u32 which) {
  if constexpr (kType == Type::f16 || kType == Type::bf16) return half_of<kType>(word, which);
  else return byte_of<kType>(word, which);
}

template <Type kA, Type kB, u32 kTiles, class Sum>
void run_product(const Product& product) {
  constexpr u32 kPer = kA == Type::f16 || kA == Type::bf16 ? 2 : 4;
  double rows[2][8 * kPer], token[8 * kPer];
  for (u32 k = 0; k < 8 * kPer; k++)
    for (u32 upper = 0; upper < 2; upper++)
      rows[upper][k] = element_of<kA>(product.quad[k / kPer % 4].word[k / kPer / 4 * 2 + upper], k % kPer);
  for (u32 i = 0; i < 2 * kTiles; i++) {
    const u32 line = product.b + (i / 2 * 8 + lane() % 4 * 2 + i % 2) * 128;
    for (u32 k = 0; k < 8 * kPer; k++) token[k] = element_of<kB>(shared<u32>(permuted(line + k / kPer * 4)), k % kPer);
    for (u32 upper = 0; upper < 2; upper++) {
      Sum& c = static_cast<Sum*>(product.c)[i / 2 * 4 + upper * 2 + i % 2];
      double sum = product.adds ? c : 0;
      for (u32 k = 0; k < 8 * kPer; k++) sum += rows[upper][k] * token[k];
      c = sum;
    }
  }
}
}  // namespace host

template <Type kA, Type kB, u32 kTiles, class Sum>
__attribute__((noinline)) void wgmma(Sum (&c)[kTiles][4], const Vector& a, u32 b, bool add) {
  host::Fiber &fiber = host::self(), *lanes = &fiber - host::lane();
  if (fiber.products == host::kMostProducts) host::fault("too many products in flight");
  host::Warp& warp = host::warp();
  host::Product& product = fiber.started[fiber.products++];
  product = {host::run_product<kA, kB, kTiles, Sum>, c, b * 16, add, fiber.product_batch};
  warp.a[host::lane()] = a;
  host::meet(warp.barrier, kLanes, [&] {
    for (u32 lane = 0; lane < kLanes; lane++)
      memcpy(lanes[lane].started[fiber.products - 1].quad, warp.a + lane / 4 * 4, sizeof product.quad);
  });
}

}  // namespace sg
