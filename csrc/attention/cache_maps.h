// The TMA tensor maps of the paged KV cache.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "attention/params.h"

namespace ebbtide::attention {

// A map's axes are column, slot, KV head and page. A box of `box_keys` keys never crosses a page.
struct CacheMaps {
  CUtensorMap k, v;
  int box_keys;
};

// Encodes the maps for tiles of `tile_keys` keys. The page size must be a multiple of
// kPageMultiple. With `promotes`, L2 fetches 256 bytes at a time where that wastes none, since DRAM
// serves those faster.
cudaError_t encode_cache_maps(CacheMaps& maps, const Params& p, int tile_keys, bool promotes);

}  // namespace ebbtide::attention
