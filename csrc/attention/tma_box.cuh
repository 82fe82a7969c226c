// One lane's TMA box of a tile of keys or values.
#pragma once

#include "attention/cache_maps.h"
#include "common/ptx.cuh"

namespace ebbtide::attention {

template <typename KeyTile>
class TmaBox {
 public:
  // An index past the tile's boxes copies nothing.
  __device__ TmaBox(const CacheMaps& maps, int index)
      : row_(index / KeyTile::kBlocks * maps.box_keys),
        column_(index % KeyTile::kBlocks * KeyTile::kBlockWidth) {}

  // Finds the box's page. A box with no key that the rows see, or whose page is outside the pool,
  // gets an out-of-bounds page, which TMA fills with zeros.
  __device__ void look_up(const Params& p, const CacheMaps& maps, const Work& work, int tile) {
    const int key = work.first_key + tile * KeyTile::kHeight + row_;
    slot_ = p.page_size.remainder(key), head_ = work.rows.kv_head, page_ = p.pages;
    if (row_ < KeyTile::kHeight && key < work.keys.end && key + maps.box_keys > work.keys.begin) {
      page_ = ptx::load_u32(p.block_table.at(work.rows.sequence, p.page_size.quotient(key)));
    }
  }

  __device__ void copy(const Params& p, KeyTile& tile, const CUtensorMap& map,
                       ptx::Mbarrier& barrier) const {
    if (row_ >= KeyTile::kHeight) return;
    const int page = min(page_, static_cast<uint32_t>(p.pages));
    barrier.tma_load(tile.bytes + KeyTile::offset(row_, column_ / 16), &map,
                     {column_, slot_, head_, page});
  }

 private:
  int row_, column_;
  int slot_, head_;
  uint32_t page_;
};

}  // namespace ebbtide::attention
