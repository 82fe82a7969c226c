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
      : is_tail_(has_tail_boxes(KeyTile::kBlocks * KeyTile::kBlockWidth) &&
                 work.keys.end - first_key <= KeyTile::kHeight - kPageMultiple),
        page_(p.pages) {
    const int key = first_key + row(maps), end = key + box_keys(maps);
    slot_ = p.page_size.remainder(key);
    if (row(maps) < KeyTile::kHeight && key < work.keys.end && end > work.keys.begin) {
      page_ = ptx::load_u32(p.block_table.at(work.rows.sequence, p.page_size.quotient(key)));
    }
  }

  __device__ void copy(const Params& p, const CacheMaps& maps, bool values, int kv_head,
                       KeyTile& tile, ptx::Mbarrier& full) const {
    if (threadIdx.x == 0) full.expect_bytes(sizeof(KeyTile));
    __syncwarp();
    if (row(maps) >= KeyTile::kHeight) return;
    const int column = threadIdx.x % KeyTile::kBlocks * KeyTile::kBlockWidth;
    const int page = min(page_, static_cast<uint32_t>(p.pages));
    const auto load = [&](const CUtensorMap& map) {
      full.tma_load(tile.bytes + KeyTile::offset(row(maps), column / 16), &map,
                    {column, slot_, kv_head, page});
    };
    is_tail_ ? load(values ? maps.v_tail : maps.k_tail) : load(values ? maps.v : maps.k);
  }

 private:
  __device__ int box_keys(const CacheMaps& maps) const {
    return is_tail_ ? kPageMultiple : maps.box_keys;
  }

  __device__ int row(const CacheMaps& maps) const {
    return threadIdx.x / KeyTile::kBlocks * box_keys(maps);
  }

  bool is_tail_;
  int slot_;
  uint32_t page_;
};

// What is copied for a key that no row sees, or whose page is outside the pool.
alignas(128) static __device__ const char kZeroRow[256] = {};

// A team of neighbouring lanes copies a block of a row at once. Each of its lanes looks up one of
// the team's rows in every run of 32, and hands the address to the others.
template <typename KeyTile>
class RowCopies {
  static constexpr int kRuns = KeyTile::kHeight / kWarpSize;
  static constexpr int kTeamLanes = KeyTile::kBlockChunks, kTeams = kWarpSize / kTeamLanes;

 public:
  static constexpr int kArrivals = kWarpSize;

  __device__ RowCopies(const Params& p, const CacheMaps&, const Work& work, int first_key)
      : own_key_(first_key + member() * kTeams + team()) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int key = own_key_ + run * kWarpSize;
      pages_[run] = p.pages;
      if (!work.keys.holds(key)) continue;
      pages_[run] = ptx::load_u32(p.block_table.at(work.rows.sequence, p.page_size.quotient(key)));
    }
  }

  __device__ void copy(const Params& p, const CacheMaps&, bool values, int kv_head, KeyTile& tile,
                       ptx::Mbarrier& full) const {
    const View<3>& cache = values ? p.v : p.k;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int slot = p.page_size.remainder(own_key_ + run * kWarpSize);
      const bool has_page = pages_[run] < static_cast<uint32_t>(p.pages);
      const char* own = has_page ? cache.at(pages_[run], slot, kv_head) : kZeroRow;
#pragma unroll
      for (int i = 0; i < kTeamLanes; ++i) {
        const auto source = reinterpret_cast<const uint4*>(
            __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), i, kTeamLanes));
        const int row = run * kWarpSize + i * kTeams;
        char* const target = tile.bytes + KeyTile::offset(row % 8 + team(), member());
#pragma unroll
        for (int chunk = 0; chunk < KeyTile::kBlocks * kTeamLanes; chunk += kTeamLanes) {
          ptx::copy_async(target + KeyTile::offset(row / 8 * 8, chunk), source + member() + chunk);
        }
      }
    }
    full.arrive_after_copies();
  }

 private:
  __device__ static int team() { return threadIdx.x / kTeamLanes; }
  __device__ static int member() { return threadIdx.x % kTeamLanes; }

  int own_key_;
  uint32_t pages_[kRuns];
};

// Loads a work's tiles, starting with the one that `copies` has looked up. `n` counts the CTA's.
template <typename Copies, typename Shared>
__device__ void load_tiles(const Params& p, const CacheMaps& maps, Shared& shared, const Work& work,
                           Copies copies, uint32_t& n) {
  // The phase before an mbarrier's first counts as complete, so the first tiles don't wait.
  const auto limit_flight = [&](Pipeline<Shared::kStages>& ring) {
    if (Shared::kTilesInFlight < Shared::kStages) ring.wait_until_full(n - Shared::kTilesInFlight);
  };
#pragma unroll 1
  for (int tile = 1;; ++tile) {
    const int stage = n % Shared::kStages, kv_head = work.rows.kv_head;
    shared.k_ring.wait_until_free(n);
    limit_flight(shared.k_ring);
    copies.copy(p, maps, false, kv_head, shared.k[stage], shared.k_ring.full_barrier(n));
    const Copies same = copies;
    if (tile < work.tiles) {
      copies = Copies(p, maps, work, work.first_key + tile * Shared::KeyTile::kHeight);
    }
    shared.v_ring.wait_until_free(n);
    limit_flight(shared.v_ring);
    same.copy(p, maps, true, kv_head, shared.v[stage], shared.v_ring.full_barrier(n));
    ++n;
    if (tile == work.tiles) return;
  }
}

}  // namespace ebbtide::attention
