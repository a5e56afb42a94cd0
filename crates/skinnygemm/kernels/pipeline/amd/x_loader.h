// Two ways for x to reach LDS step by step: for each wave alone, or for a whole block.
//
// Both have `fetch` and `start` as a weight's loader does. `take` then makes a step ready, and says where it is.
#pragma once

#include "pipeline/amd/weight_loader.h"
#include "pipeline/scheduler.h"

namespace sg::amd {

// A step of x in LDS, and the scales of its groups.
template <class C>
struct XStep {
  u32 values, scales;

  // The scale for result `i` of a fragment.
  SG_DEVICE float scale(u32 span, u32 fragment, u32 i) const {
    using O = Operands<C>;
    using Scales = typename C::Smem::XScales;
    const u32 own = scales + Scales::offset(0, 0, O::row_of_a(O::lane(), 0));
    return read_lds<float>({own, Scales::offset(0, span, fragment * O::kSide + O::row_of_a(0, i))});
  }
};

// A `RowCopier` for x, with further passes for the scales of its groups. Tokens past the last repeat it; their results
// are never stored.
template <class C, u32 kThreads>
class XCopier {
  using O = Operands<C>;
  using Values = RowCopier<C, C::kX, O::kX, C::kXColumns, C::kTileTokens, kThreads>;
  // Every result has a scale, also where the work tile has no token for it.
  static constexpr u32 kTokens = O::kFragments * O::kSide, kScales = kSpans<C> * kTokens;
  static constexpr u32 kScalePasses = C::kXGroup ? divide_up(kScales, kThreads) : 0;
  static constexpr u32 kScalesAt = C::Smem::XScales::at() - C::Smem::X::at();

  const Values values;
  const u32 k;
  const Matrix scales;
  const u8* scale_rows[max(kScalePasses, 1)];

  static SG_DEVICE u32 own_scale(u32 pass) { return (pass * kThreads + thread_index() % kThreads) % kScales; }

  static SG_DEVICE u32 row_of_x(const LinearArgs& args, WorkTile<C> tile, u32 token) {
    return tile.x_row(args, min(token, tile.tokens(args) - 1));
  }

  // It is kept in the first two words of a pass.
  SG_DEVICE typename Values::Loaded fetch_scale(u32 pass, u32 step) const {
    const u32 column = min(step * C::kStep + own_scale(pass) / kTokens * C::kSpan, k - 1);
    const LoadedScale scale = LoadedScale::load(scales, scale_rows[pass], column / max(C::kXGroup, 1));
    return {{{scale.word, scale.address}}};
  }

  SG_DEVICE void put_scale(u32 base, u32 pass, const typename Values::Loaded& loaded) const {
    const float scale = LoadedScale{loaded.words.word[0], loaded.words.word[1]}.value(scales.type);
    const u32 at = C::Smem::XScales::offset(0, own_scale(pass) / kTokens, own_scale(pass) % kTokens);
    write_lds({base + at, kScalesAt}, scale);
  }

 public:
  static constexpr u32 kPasses = Values::kPasses + kScalePasses;
  using Loaded = typename Values::Loaded;

  SG_DEVICE XCopier(const LinearArgs& args, WorkTile<C> tile)
      : values(args.k, args.x.column_stride, [&](u32 token) {
          const u32 row = row_of_x(args, tile, token);
          return C::kXHasStride ? args.x.data + row * args.x.row_stride : token_row<C>(args.x, args.x_axes, row);
        }),
        k(args.k),
        scales(args.x_scale.values) {
    SG_UNROLL
    for (int pass = 0; pass < int(kScalePasses); pass++)
      scale_rows[pass] =
          token_row<C>(args.x_scale.values, args.x_scale_axes, row_of_x(args, tile, own_scale(pass) % kTokens));
  }

  SG_DEVICE Loaded fetch(u32 pass, u32 step, bool whole) const {
    return pass < Values::kPasses ? values.fetch(pass, step, whole) : fetch_scale(pass - Values::kPasses, step);
  }

  SG_DEVICE void put(u32 base, u32 pass, const Loaded& loaded) const {
    if (pass < Values::kPasses) values.put(base, pass, loaded);
    else put_scale(base, pass - Values::kPasses, loaded);
  }

  // Takes what was fetched before the main loop. See `LoadedColumns::arrive`.
  static SG_DEVICE void start(Loaded (&loaded)[kPasses]) {
    SG_UNROLL
    for (u32 pass = 0; Loaded::kIsStrided && pass < Values::kPasses; pass++) loaded[pass].arrive();
  }

  static SG_DEVICE XStep<C> step_at(u32 base) { return {base, base + kScalesAt}; }
};

// Each wave has steps of its own, so it needs no barrier. Its LDS instructions run in order, so one buffer is enough.
template <class C>
class WaveX {
  using Copier = XCopier<C, kWave>;

  const Copier copier;
  const u32 base;
  typename Copier::Loaded ring[C::kStages][Copier::kPasses];

 public:
  // `own` is where the wave's memory starts.
  SG_DEVICE WaveX(const GemmArgs& gemm, WorkTile<C> tile, u32 own)
      : copier(gemm.linear, tile), base(own + C::Smem::X::at()) {}

  SG_DEVICE void fetch(u32 stage, u32 step, bool whole) {
    SG_UNROLL
    for (u32 pass = 0; pass < Copier::kPasses; pass++) ring[stage][pass] = copier.fetch(pass, step, whole);
  }

  SG_DEVICE void start() {
    SG_UNROLL
    for (auto& stage : ring) Copier::start(stage);
  }

  SG_DEVICE XStep<C> take(u32 stage, u32, u32 next, bool refills) {
    sync_warp();
    SG_UNROLL
    for (u32 pass = 0; pass < Copier::kPasses; pass++) copier.put(base, pass, ring[stage][pass]);
    sync_warp();
    if (refills) keep_order(), fetch(stage, next, true), keep_order();
    return Copier::step_at(base);
  }
};

// All waves have the same steps. They fill one buffer while they read the other, with one barrier for each step.
template <class C>
class BlockX {
  using Copier = XCopier<C, C::kWarps * kLanes>;

  DoubleBuffer<Copier> buffer;

  static SG_DEVICE u32 at(u32 stage) { return shared_memory() + C::Smem::X::at(stage); }

 public:
  SG_DEVICE BlockX(const GemmArgs& gemm, WorkTile<C> tile) : buffer{Copier(gemm.linear, tile)} {
    static_assert(C::kStages == 2);
  }

  SG_DEVICE void fetch(u32 stage, u32 step, bool whole) { buffer.fetch(stage, step, whole); }

  // The last step of an earlier chain was in the other buffer.
  SG_DEVICE void start() { buffer.pass_on(0, at(0), 0, false), Copier::start(buffer.loaded[1]); }

  SG_DEVICE XStep<C> take(u32 stage, u32, u32 next, bool refills) {
    sync_lds();
    if (refills || stage == 0) buffer.pass_on(1, at(stage ^ 1), next, refills);
    return Copier::step_at(at(stage));
  }
};

}  // namespace sg::amd
