// The decode kernel's loading warp. Keys come by TMA if pages allow it, and otherwise by cp.async.
// Either way, a tile's pages are looked up while the tile before it waits for a stage.
#pragma once

#include "attention/decode/shared.cuh"
#include "attention/tma_box.cuh"

namespace ebbtide::attention {

// Copies a tile by TMA. As with RowCopies, every lane arrives at `full` once for a stage, and lane
// 0 arrives a second time.
template <int D>
struct BoxCopies {
  TmaBox<DecodeKeys<D>> box;

  __device__ BoxCopies(const Params& p, const CacheMaps& maps, const Work& work, int tile)
      : box(maps, threadIdx.x % kWarpSize / 2) {
    box.look_up(p, maps, work, tile);
  }

  __device__ void copy(const Params& p, const CacheMaps& maps, const Work&, Stage<D>& stage,
                       ptx::Mbarrier& full) const {
    const int lane = threadIdx.x % kWarpSize;
    if (lane == 0) full.expect_bytes(sizeof(stage));
    full.arrive();
    __syncwarp();
    box.copy(p, lane % 2 ? stage.tiles.v : stage.tiles.k, lane % 2 ? maps.v : maps.k, full);
  }
};

template <int D>
struct RowCopies {
  static constexpr int kRuns = decode_keys(D) / kWarpSize, kRowLanes = D / 16;
  uint32_t pages[kRuns], slots[kRuns];  // a lane looks up one key in each run of 32

  __device__ RowCopies(const Params& p, const CacheMaps&, const Work& work, int tile) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int key = work.first_key + (tile * kRuns + run) * kWarpSize + threadIdx.x % kWarpSize;
      slots[run] = p.page_size.remainder(key), pages[run] = p.pages;
      if (!work.keys.holds(key)) continue;
      pages[run] = ptx::load_u32(p.block_table.at(work.rows.sequence, p.page_size.quotient(key)));
    }
  }

  __device__ void copy(const Params& p, const CacheMaps&, const Work& work, Stage<D>& stage,
                       ptx::Mbarrier& full) const {
    const int lane = threadIdx.x % kWarpSize, chunk = lane % kRowLanes;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll 4
      for (int row = lane / kRowLanes, i = 0; i < kRowLanes; ++i, row += kWarpSize / kRowLanes) {
        const uint32_t entry = __shfl_sync(kAllLanes, pages[run], row);
        const uint32_t slot = __shfl_sync(kAllLanes, slots[run], row);
        const bool wanted = entry < static_cast<uint32_t>(p.pages);
        const uint32_t offset = DecodeKeys<D>::offset(run * kWarpSize + row, chunk);
        const auto source = [&](const View<3>& cache) {
          return cache.at(wanted ? entry : 0, slot, work.rows.kv_head) + 16 * chunk;
        };
        ptx::copy_async(stage.tiles.k.bytes + offset, source(p.k), wanted);
        ptx::copy_async(stage.tiles.v.bytes + offset, source(p.v), wanted);
      }
    }
    full.arrive_after_copies();
    if (lane == 0) full.arrive();
  }
};

template <int D>
__device__ void copy_queries(const Params& p, const Rows& rows, Stage<D>& stage) {
  // log2 of the 16-byte chunks in a row
  const int bits = __ffs(p.q.dtype == DType::kFloat8 ? D / 16 : D / 8) - 1;
  for (int i = threadIdx.x % kWarpSize; i < rows.count << bits; i += kWarpSize) {
    const int row = i >> bits, byte = 16 * (i - (row << bits));
    const Row source(p, rows, row);
    ptx::copy_async(stage.query(row, byte), p.q.at(source.token, source.head) + byte);
  }
}

template <int D, typename Copies>
__device__ void load_share(const Params& p, const Partials& partials, const CacheMaps& maps,
                           DecodeSchedule<D>& schedule, DecodeShared<D>& shared) {
  RingPosition ring;
  const bool is_leader = threadIdx.x % kWarpSize == 0;
  // A CTA needs two records for the combine kernel. Only the first and last work of its share can
  // be parts of a split unit, and only the last can be a unit's first part.
  Work* const records = partials.works + 2 * blockIdx.x;
  if (is_leader && p.split_keys) records[0].part = records[1].part = {};

  while (true) {
    DecodeWork work = schedule.next(p);
    Copies next(p, maps, work, 0);
    read_scales(p, work);
    shared.empty[ring.stage].wait(ring.phase - 1);
    copy_queries(p, work.rows, shared.stages[ring.stage]);
    shared.full[ring.stage].arrive_after_copies();
    if (is_leader) shared.works[ring.stage] = work, shared.full[ring.stage].arrive();
    ring.advance();
    if (work.tiles == 0) return ptx::wait_for_copies();

    for (int tile = 0; tile < work.tiles; ++tile, ring.advance()) {
      const Copies copies = next;
      if (tile + 1 < work.tiles) next = Copies(p, maps, work, tile + 1);
      shared.empty[ring.stage].wait(ring.phase - 1);
      copies.copy(p, maps, work, shared.stages[ring.stage], shared.full[ring.stage]);
    }
    if (is_leader && !work.part.is_whole()) records[work.part.index == 0] = work;
  }
}

}  // namespace ebbtide::attention
