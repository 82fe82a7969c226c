// The TMA tensor maps of the paged KV cache.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "attention/params.h"

namespace ebbtide::attention {

// A map's axes are column, slot, KV head and page. A box of `box_keys` keys never crosses a page.
struct CacheMaps {
  CUtensorMap k, v;
  CUtensorMap k_tail, v_tail;  // with boxes of kPageMultiple keys
  int box_keys;
};

// Small boxes keep a work's last tile from reading far past its keys. But each box takes time to
// start, which is already the limit at head size 64.
EBBTIDE_HOST_DEVICE constexpr bool has_tail_boxes(int head_size) { return head_size > 64; }

// Encodes the maps for tiles of `tile_keys` keys. The page size must be a multiple of
// kPageMultiple.
cudaError_t encode_cache_maps(CacheMaps& maps, const Params& p, int tile_keys, bool is_step);

}  // namespace ebbtide::attention
