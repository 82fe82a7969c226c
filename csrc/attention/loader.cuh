// The loading warp, which is a CTA's first. Keys come by TMA if pages allow it, and otherwise by
// cp.async. Either way, a tile's pages are looked up before it waits for a stage.
#pragma once

#include "attention/cache_maps.h"
#include "attention/rings.cuh"
#include "attention/rows.cuh"

namespace ebbtide::attention {

// Each lane copies one TMA box of a tile, if there are that many.
template <typename KeyTile>
class BoxCopies {
 public:
  static constexpr int kArrivals = 1;

  // A box with no key that the rows see, or whose page is outside the pool, gets an out-of-bounds
  // page, which TMA fills with zeros.
  __device__ BoxCopies(const Params& p, const CacheMaps& maps, const Work& work, int first_key)
      : row_(threadIdx.x / KeyTile::kBlocks * maps.box_keys), page_(p.pages) {
    const int key = first_key + row_;
    slot_ = p.page_size.remainder(key);
    if (row_ < KeyTile::kHeight && key < work.keys.end && key + maps.box_keys > work.keys.begin) {
      page_ = ptx::load_u32(p.block_table.at(work.rows.sequence, p.page_size.quotient(key)));
    }
  }

  __device__ void copy(const Params& p, const View<3>&, const CUtensorMap& map, int kv_head,
                       KeyTile& tile, ptx::Mbarrier& full) const {
    if (threadIdx.x == 0) full.expect_bytes(sizeof(KeyTile));
    __syncwarp();
    if (row_ >= KeyTile::kHeight) return;
    const int column = threadIdx.x % KeyTile::kBlocks * KeyTile::kBlockWidth;
    const int page = min(page_, static_cast<uint32_t>(p.pages));
    full.tma_load(tile.bytes + KeyTile::offset(row_, column / 16), &map,
                  {column, slot_, kv_head, page});
  }

 private:
  int row_, slot_;
  uint32_t page_;
};

template <typename KeyTile>
class RowCopies {
  static constexpr int kRuns = KeyTile::kHeight / kWarpSize;
  static constexpr int kRowLanes = KeyTile::kBlocks * KeyTile::kBlockChunks;

 public:
  static constexpr int kArrivals = kWarpSize;

  __device__ RowCopies(const Params& p, const CacheMaps&, const Work& work, int first_key)
      : first_key_(first_key) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int key = first_key + run * kWarpSize + threadIdx.x;
      pages_[run] = p.pages;
      if (!work.keys.holds(key)) continue;
      pages_[run] = ptx::load_u32(p.block_table.at(work.rows.sequence, p.page_size.quotient(key)));
    }
  }

  __device__ void copy(const Params& p, const View<3>& cache, const CUtensorMap&, int kv_head,
                       KeyTile& tile, ptx::Mbarrier& full) const {
    const int chunk = threadIdx.x % kRowLanes;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int slot = p.page_size.remainder(first_key_ + run * kWarpSize + threadIdx.x);
      const bool has_page = pages_[run] < static_cast<uint32_t>(p.pages);
      const int64_t own = has_page ? cache.at(pages_[run], slot, kv_head) - cache.data : -1;
#pragma unroll 4
      for (int i = 0; i < kRowLanes; ++i) {
        const int row = i * (kWarpSize / kRowLanes) + threadIdx.x / kRowLanes;
        const int64_t offset = __shfl_sync(kAllLanes, own, row);
        ptx::copy_async(tile.bytes + KeyTile::offset(run * kWarpSize + row, chunk),
                        cache.data + (offset < 0 ? 0 : offset) + 16 * chunk, offset >= 0);
      }
    }
    full.arrive_after_copies();
  }

 private:
  int first_key_;
  uint32_t pages_[kRuns];  // a lane looks up one key in each run of 32
};

// Loads the tiles of each work that `next_work()` gives, up to one with no tiles.
template <typename Copies, typename Shared, typename NextWork>
__device__ void load_tiles(const Params& p, const CacheMaps& maps, Shared& shared,
                           NextWork next_work) {
  for (uint32_t taken = 0, n = 0;; ++taken) {
    Work found = next_work(taken);
    Copies copies(p, maps, found, found.first_key);
    read_scales(p, found);
    const Work& work = shared.works.publish(taken, found);
    if (work.tiles == 0) return;
    for (int tile = 1;; ++tile) {
      const int stage = n % Shared::kStages, kv_head = work.rows.kv_head;
      shared.k_ring.wait_until_free(n);
      if (Shared::kLoadsInPairs) shared.v_ring.wait_until_free(n);
      copies.copy(p, p.k, maps.k, kv_head, shared.k[stage], shared.k_ring.full_barrier(n));
      const Copies same = copies;
      if (tile < work.tiles) {
        copies = Copies(p, maps, work, work.first_key + tile * Shared::KeyTile::kHeight);
      }
      if (!Shared::kLoadsInPairs) shared.v_ring.wait_until_free(n);
      same.copy(p, p.v, maps.v, kv_head, shared.v[stage], shared.v_ring.full_barrier(n));
      ++n;
      if (tile == work.tiles) break;
    }
  }
}

}  // namespace ebbtide::attention
