// TMA's descriptions of the cache.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "attention/params.h"

namespace ebbtide::attention {

// Their axes are column, slot, KV head and page. A box never crosses a page.
struct CacheMaps {
  CUtensorMap k, v;
  int box_keys;
};

// For tiles of `tile_keys` keys. The page size must be a multiple of kPageMultiple.
cudaError_t describe_cache(CacheMaps& maps, const Params& p, int tile_keys);

}  // namespace ebbtide::attention
