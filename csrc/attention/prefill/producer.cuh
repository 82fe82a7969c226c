// The prefill kernel's producers: a warp that takes work from the queue and starts its TMA loads,
// and the warps that transpose V.
#pragma once

#include "attention/loader.cuh"
#include "attention/prefill/shared.cuh"
#include "attention/prefill/units.cuh"
#include "attention/schedule.cuh"
#include "common/mma.cuh"

namespace ebbtide::attention {

// The CTA's one unit. A sequence's last rows, which see the most keys, come first.
__device__ inline Work find_work(const Params& p) {
  const int unit_rows = p.unit_rows;
  int unit = blockIdx.x / p.kv_heads;
  for (int base = 0; base < p.sequences; base += kWarpSize) {
    const int index = base + threadIdx.x;
    const int own = index < p.sequences ? row_tiles(p, Sequence(p, index), unit_rows) : 0;
    for (unsigned left = __ballot_sync(kAllLanes, own); left; left &= left - 1) {
      const int lane = __ffs(left) - 1, tiles = __shfl_sync(kAllLanes, own, lane);
      if (unit < tiles) {
        const Sequence sequence(p, base + lane);
        return whole_unit(p,
                          sequence.rows(p, blockIdx.x % p.kv_heads, tiles - 1 - unit, unit_rows));
      }
      unit -= tiles;
    }
  }
  return {};
}

__device__ inline Work take_work(const Params& p, const Queue& queue, bool first) {
  if (p.planning == Planning::kOneUnit) return first ? find_work(p) : Work{};
  const int items = queue.counts->items;
  int item = blockIdx.x;
  // A CTA asks once after each of its items, so the count ends at 0, ready for the next layer.
  if (!first && threadIdx.x == 0) item = gridDim.x + atomicInc(&queue.counts->taken, items - 1);
  item = __shfl_sync(kAllLanes, item, 0);
  if (item >= items) return {};
  Work work = queue.entries[item / p.kv_heads];
  work.rows.kv_head = item % p.kv_heads;
  work.part.first_slot += work.rows.kv_head * work.part.count;
  return work;
}

// Tells the combine kernel of a part. Each lane copies a word, since registers are few.
__device__ inline void record(const Params& p, const Partials& partials, const Work& work) {
  const int index = p.planning == Planning::kAsDecode ? step_record(work.part) : work.part.slot();
  if (threadIdx.x >= sizeof(Work) / 4) return;
  reinterpret_cast<uint32_t*>(&partials.works[index])[threadIdx.x] =
      reinterpret_cast<const uint32_t*>(&work)[threadIdx.x];
}

// Publishes, records and loads each work that `next_work()` gives, up to one with no tiles.
template <typename Shared, typename NextWork>
__device__ void load_works(const Params& p, const Partials& partials, const CacheMaps& maps,
                           Shared& shared, NextWork next_work) {
  for (uint32_t taken = 0, n = 0;; ++taken) {
    Work found = next_work(taken);
    const BoxCopies<typename Shared::KeyTile> copies(p, maps, found, found.first_key);
    read_scales(p, found);
    const Work& work = shared.works.publish(taken, found);
    if (work.tiles == 0) return release_records();
    if (!work.part.is_whole()) record(p, partials, work);
    load_tiles(p, maps, shared, work, copies, n);
  }
}

template <typename Shared>
__device__ void load_all_tiles(const Params& p, const Partials& partials, const Queue& queue,
                               const CacheMaps& maps, Shared& shared) {
  if (p.planning == Planning::kAsDecode) {
    clear_step_records(p, partials);
    StepSchedule<kPrefillKeys> schedule;
    schedule.start(p);
    load_works(p, partials, maps, shared, [&](uint32_t) { return schedule.next(p); });
  } else {
    load_works(p, partials, maps, shared, [&](uint32_t n) { return take_work(p, queue, n == 0); });
  }
}

// Brings a work's queries to L2 while the previous work ends.
template <int D>
__device__ void prefetch_queries(const Params& p, const Work& work) {
  for (int row = threadIdx.x - kWarpSize; row < work.rows.count;
       row += kTransposerWarps * kWarpSize) {
    const Row source(p, work.rows, row);
    const int bytes = p.q.dtype == DType::kFloat8 ? D : 2 * D;
    for (int i = 0; i < bytes; i += 128) ptx::prefetch_l2(p.q.at(source.token, source.head) + i);
  }
}

// Transposes a tile of V, 16 columns at a time for each warp. The result has the even columns
// first, and each 16 keys in the order 0 1 8 9 2 3 10 11 and so on, in which the consumers hold
// their probabilities.
template <int D, typename Shared>
__device__ void transpose(uint32_t source, uint32_t target) {
  using KeyTile = Shared::KeyTile;
  using TransposedTile = Shared::TransposedTile;
  constexpr int kRuns = kPrefillKeys / kWarpSize;
  const int lane = ptx::fresh_thread_index() % kWarpSize;
  source += KeyTile::offset(lane, 0), target += TransposedTile::offset(lane % 16, lane / 16);
#pragma unroll 1
  for (int chunk = warp_index() - 1; chunk < D / 16; chunk += kTransposerWarps) {
    uint32_t words[kRuns][4];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      ptx::load_matrices_transposed(words[run], KeyTile::moved(source, run * kWarpSize, chunk));
    }
    const uint32_t rows = TransposedTile::moved(target, 16 * chunk, 0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint32_t columns[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        columns[i] = column_of_pairs(words[run][i / 2 * 2], words[run][i / 2 * 2 + 1], i % 2);
      }
      ptx::store_matrices(TransposedTile::moved(rows, 0, 2 * run), columns);
    }
  }
}

template <int D, typename Shared>
__device__ void transpose_tiles(const Params& p, Shared& shared) {
  uint32_t n = 0;
  shared.works.for_each([&](const Work& work, uint32_t ordinal) {
    if (ordinal > 0) prefetch_queries<D>(p, work);
    n = uniform(n);
    for (int tile = 0, tiles = uniform(work.tiles); tile < tiles; ++tile, ++n) {
      const int first = work.first_key + tile * kPrefillKeys;
      const Range kept{work.keys.begin - first, work.keys.end - first};
      auto& values = shared.v[n % shared.kStages];
      shared.v_ring.wait_until_full(n);
      if (kept.begin > 0 || kept.end < kPrefillKeys)
        clear_values(values, kept, warp_index() - 1, kTransposerWarps);
      shared.transposed_ring.wait_until_free(n);
      transpose<D, Shared>(ptx::shared_address(&values),
                           ptx::shared_address(&shared.transposed[n % shared.kStages]));
      wgmma::fence_shared_stores();
      shared.transposed_ring.full_barrier(n).arrive();
      shared.v_ring.free(n);
    }
  });
}

}  // namespace ebbtide::attention
