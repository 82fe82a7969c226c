// The prefill kernel's producers: a warp that takes work from the queue and starts its TMA loads,
// and the warps that transpose V.
#pragma once

#include "attention/prefill/shared.cuh"
#include "attention/rows.cuh"
#include "attention/tma_box.cuh"
#include "common/mma.cuh"

namespace ebbtide::attention {

__device__ inline Work take_work(const Params& p, const Partials& partials, const Queue& queue,
                                 bool first) {
  int item = blockIdx.x;
  if (!first && threadIdx.x == 0) item = atomicAdd(&queue.counts->taken, 1);
  item = __shfl_sync(kAllLanes, item, 0);
  if (item >= queue.counts->items) return {};
  Work work = queue.entries[item / p.kv_heads];
  work.rows.kv_head = item % p.kv_heads;
  work.part.first_slot += work.rows.kv_head * work.part.count;
  read_scales(p, work);
  if (threadIdx.x == 0 && !work.part.is_whole()) partials.works[work.part.slot()] = work;
  return work;
}

// The loading warp's loop. Each lane loads one TMA box of each tile.
template <int D>
__device__ void load_tiles(const Params& p, const Partials& partials, const Queue& queue,
                           const CacheMaps& maps, PrefillShared<D>& shared) {
  using KeyTile = PrefillShared<D>::KeyTile;
  const int lane = threadIdx.x;
  TmaBox<KeyTile> box(maps, lane);
  uint32_t n = 0;
  for (uint32_t taken = 0;; ++taken) {
    const Work work = take_work(p, partials, queue, taken == 0);
    shared.work_ring.wait_until_free(taken);
    if (lane == 0) {
      shared.work[taken % shared.kWorkStages] = work;
      shared.work_ring.full_barrier(taken).arrive();
    }
    if (work.tiles == 0) return;
    for (int query = lane; query < work.rows.count; query += kWarpSize) {
      const Row source(p, work.rows, query);
      const int bytes = p.q.dtype == DType::kFloat8 ? D : 2 * D;
      for (int i = 0; i < bytes; i += 128) ptx::prefetch_l2(p.q.at(source.token, source.head) + i);
    }

    for (int tile = 0; tile < work.tiles; ++tile, ++n) {
      box.look_up(p, maps, work, tile);
      const auto copy = [&](auto& ring, KeyTile* tiles, const CUtensorMap& map) {
        ring.wait_until_free(n);
        if (lane == 0) ring.full_barrier(n).expect_bytes(sizeof(KeyTile));
        __syncwarp();
        box.copy(p, tiles[n % shared.kStages], map, ring.full_barrier(n));
      };
      copy(shared.k_ring, shared.k, maps.k);
      copy(shared.v_ring, shared.v, maps.v);
    }
  }
}

// Transposes a tile of V, 16 columns at a time for each warp. The result has the even columns
// first, and each 16 keys in the order 0 1 8 9 2 3 10 11 and so on, in which the consumers hold
// their probabilities. Values of keys outside `kept` become zeros, since an unused slot may hold
// NaN.
template <int D, bool Masked>
__device__ void transpose(uint32_t source, uint32_t target, Range kept) {
  using KeyTile = PrefillShared<D>::KeyTile;
  using TransposedTile = PrefillShared<D>::TransposedTile;
  constexpr int kRuns = kPrefillKeys / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  source += KeyTile::offset(lane, 0), target += TransposedTile::offset(lane % 16, lane / 16);
#pragma unroll 1
  for (int chunk = warp_index() - 1; chunk < D / 16; chunk += kTransposerWarps) {
    uint32_t words[kRuns][4];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      ptx::load_matrices_transposed(words[run], KeyTile::moved(source, run * kWarpSize, chunk));
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint32_t columns[4];
#pragma unroll
      for (int i = 0; i < 4 && Masked; ++i)
        words[run][i] &= mask_of_pair(kept, run * kWarpSize + 8 * i);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        columns[i] = column_of_pairs(words[run][i / 2 * 2], words[run][i / 2 * 2 + 1], i % 2);
      }
      ptx::store_matrices(TransposedTile::moved(target, 16 * chunk, 2 * run), columns);
    }
  }
}

template <int D>
__device__ void transpose_tiles(PrefillShared<D>& shared) {
  uint32_t n = 0;
  shared.for_each_work([&](const Work& work) {
    for (int tile = 0; tile < work.tiles; ++tile, ++n) {
      const int first = work.first_key + tile * kPrefillKeys;
      const Range kept{work.keys.begin - first, work.keys.end - first};
      const uint32_t source = ptx::shared_address(&shared.v[n % shared.kStages]);
      const uint32_t target = ptx::shared_address(&shared.transposed[n % shared.kStages]);
      shared.v_ring.wait_until_full(n);
      shared.transposed_ring.wait_until_free(n);
      if (kept.begin <= 0 && kept.end >= kPrefillKeys) {
        transpose<D, false>(source, target, kept);
      } else {
        transpose<D, true>(source, target, kept);
      }
      wgmma::fence_shared_stores();
      shared.transposed_ring.full_barrier(n).arrive();
      shared.v_ring.free(n);
    }
  });
}

}  // namespace ebbtide::attention
