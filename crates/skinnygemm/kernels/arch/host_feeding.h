// The primitives of nvidia_feeding.h in plain C++. A box is stored only when it is awaited, so one that is written over
// too soon, or never awaited, gives a wrong result.
#pragma once

namespace sg {

template <u32 kRegisters>
void setmaxnreg_dec() {}

template <u32 kRegisters>
void setmaxnreg_inc() {}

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

}  // namespace sg
