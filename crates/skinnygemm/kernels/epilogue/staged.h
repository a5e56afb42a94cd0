// Takes the accumulators of a work tile through shared memory to the epilogue. That turns them to lie along N, and lets
// the blocks of a split-K cluster add theirs in a fixed order.
#pragma once

#include "epilogue/epilogue.h"
#include "format/packed.h"
#include "pipeline/scheduler.h"

namespace sg {

// A barrier of the warps that hold accumulators.
template <class C>
SG_DEVICE void sync_consumers() {
  if constexpr (C::kPipeline == Pipeline::warp_specialized) named_barrier_sync(1, C::kWarps * kLanes);
  else sync_block();
}

// A thread finishes a run of four outputs, for one token after another. `Smem::Sums` holds C::kChunkTokens at a time.
template <class C>
class StagedEpilogue {
  using Sums = typename C::Smem::Sums;
  static constexpr u32 kRunsPerToken = C::kTileStrips * kStripRows / kParts<C> / 4;
  static constexpr u32 kPassTokens = C::kWarps * kLanes / kRunsPerToken, kChunk = C::kChunkTokens / kFragmentTokens;

  const GemmArgs& gemm;
  const LinearArgs& args;
  const WorkTile<C> tile;
  const u32 base, place, column;

  SG_DEVICE u32 split() const { return TileScheduler<C>::split(gemm); }

  SG_DEVICE void put(const Accumulators<C>& sums, u32 chunk) const {
    const u32 lane = fragment_thread() % kLanes, row = fragment_thread() / kLanes * C::kStrips * kStripRows + lane / 4;
    const u32 mine = base + Sums::at(lane % 4 * 2, row);
    SG_UNROLL
    for (u32 t = 0; t < kFragments<C>; t++) {
      if (t / kChunk != chunk) continue;
      SG_UNROLL
      for (u32 j = 0; j < C::kStrips * 4; j++)
        shared<float>(mine + Sums::offset(t % kChunk * kFragmentTokens + j % 2, j / 2 * 8)) = sums[j / 4][t][j % 4];
    }
  }

  SG_DEVICE void get(u32 token, Run<C, 4>& run) const {
    SG_UNROLL
    for (u32 part = 0; part < kParts<C>; part++) {
      const u32 at = base + Sums::at(token, 4 * run_at<C>(place, part));
      Vector shares[C::kMostSplit];
      SG_UNROLL
      for (u32 rank = 0; rank < C::kMostSplit; rank++) {
        if constexpr (C::kMostSplit == 1) shares[rank] = shared<Vector>(at);
        else if (rank < split()) shares[rank] = ld_shared_cluster(rank, at);
      }
      SG_UNROLL
      for (u32 j = 0; j < C::kMostSplit * 4; j++) {
        if (j < 4) run[part][j] = as_float(shares[0].word[j]);
        else if (j / 4 < split()) run[part][j % 4] += as_float(shares[j / 4].word[j % 4]);
      }
    }
    separate_parts<C>(run);
  }

  // Whether the thread's runs share their bias, and can each be stored at once in 16 bits.
  SG_DEVICE bool is_plain() const {
    const Matrix& out = args.out;
    const bool has_simple_rows = C::kForm == Form::sorted || (args.bias.row_stride == 0 && args.bias.row_axes == 0 &&
                                                              out.row_axes == 0 && out.column_stride == 2);
    return has_simple_rows && (out.type == Type::bf16 || out.type == Type::f16) &&
           (u64(out.data) | out.row_stride) % 8 == 0 && column + 4 <= outputs<C>(args);
  }

  SG_DEVICE void store_plainly(const Epilogue<C, 4, true>& epilogue, u32 first_token, u32 token, u32 tokens) const {
    // The loads of this many tokens overlap, as far as the registers allow.
    constexpr bool kHasManySums = C::kPipeline == Pipeline::multistage && C::kStrips * C::kTileTokens >= 256;
    constexpr bool kIsTight = kHasManySums || (C::kFused && (C::kProducerWarps < 4 || C::kWarps > 8));
    constexpr u32 kTogether = C::kMostSplit > 1 ? 1 : kIsTight ? 2 : 4;
    const u32 stride = kPassTokens * split();
    u8* out = args.out.data + (first_token + token) * args.out.row_stride + column * u64(2);
    SG_NO_UNROLL
    for (; token < tokens; token += kTogether * stride) {
      Run<C, 4> runs[kTogether];
      u32 own[kTogether];
      float scales[kTogether];
      SG_UNROLL
      for (u32 i = 0; i < kTogether; i++) {
        // A residual may be the result, of which a thread may read only its own part.
        own[i] = first_token + (token + i * stride < tokens ? token + i * stride : token);
        scales[i] = epilogue.scale_of(own[i]);
      }
      SG_UNROLL
      for (u32 i = 0; i < kTogether; i++) {
        get(own[i] - first_token, runs[i]);
        epilogue.scale(own[i], scales[i], runs[i]);
      }
      epilogue.conclude(own, runs);
      SG_UNROLL
      for (u32 i = 0; i < kTogether; i++, out += stride * args.out.row_stride) {
        const auto pair = [&](const float* sums) { return to_pair(args.out.type, sums[0], sums[1]); };
        if (token + i * stride < tokens) store(out, pair(runs[i][0]) | u64(pair(runs[i][0] + 2)) << 32);
      }
    }
  }

 public:
  SG_DEVICE StagedEpilogue(const GemmArgs& gemm, WorkTile<C> tile)
      : gemm(gemm),
        args(gemm.linear),
        tile(tile),
        base(shared_memory() + gemm.staging_at),
        place(thread_index() % kRunsPerToken),
        column(tile.first_output() + place * 4) {}

  // `sync_consumers` must come first.
  SG_DEVICE void run(const Accumulators<C>& sums, u32 rank) const {
    const u32 end = tile.first_token + tile.tokens(args);
    const u32 own_token = rank * kPassTokens + thread_index() / kRunsPerToken;
    const Epilogue<C, 4, true> epilogue(args, tile.expert, column);
    SG_NO_UNROLL
    for (u32 chunk = 0, first_token = tile.first_token; first_token < end; chunk++, first_token += C::kChunkTokens) {
      if (chunk > 0) sync_consumers<C>();
      put(sums, chunk);
      if constexpr (C::kMostSplit == 1) sync_consumers<C>();
      else cluster_arrive_release(), cluster_wait();

      const u32 tokens = min(end - first_token, C::kChunkTokens);
      if (is_plain()) {
        store_plainly(epilogue, first_token, own_token, tokens);
      } else {
        SG_NO_UNROLL
        for (u32 token = own_token; token < tokens; token += kPassTokens * split()) {
          Run<C, 4> run;
          get(token, run);
          // An expert's tokens always share their bias. Otherwise the masks of this rare path would fill AMD's scalar registers.
          if constexpr (C::kForm == Form::sorted) epilogue.finish(first_token + token, run);
          else finish<C>(args, tile.expert, first_token + token, not_hoisted(column), run);
        }
      }
      sync_warp();
      if (C::kChunkTokens == C::kTileTokens) break;
    }
    // No block ends while another still reads its sums.
    if constexpr (C::kMostSplit > 1) cluster_arrive(), cluster_wait();
  }
};

}  // namespace sg
