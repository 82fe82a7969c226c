#include <numeric>

#include "attention/cache_maps.h"
#include "common/tensor_map.h"

namespace ebbtide::attention {
namespace {

// Whether all of the 256 bytes around a row are read at about the same time: they hold the same
// head's next slots, or the heads of the same group of CTAs.
bool are_neighbours_read(const Params& p, const View<3>& cache) {
  const int row = p.v.data == p.k.data + p.head_size ? 2 * p.head_size : p.head_size;
  return cache.stride[1] == row || (cache.stride[2] == row && p.cta_group.value * row % 256 == 0);
}

cudaError_t encode_map(CUtensorMap& map, const Params& p, const View<3>& cache, int box_keys,
                       bool promotes) {
  const MappedAxis axes[3] = {{p.page_size.value, cache.stride[1]},
                              {p.kv_heads, cache.stride[2]},
                              {p.pages, cache.stride[0]}};
  const auto promotion = promotes && are_neighbours_read(p, cache)
                             ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                             : CU_TENSOR_MAP_L2_PROMOTION_NONE;
  return encode_tensor_map(map, cache.data, p.head_size, axes, box_keys, promotion);
}

}  // namespace

cudaError_t encode_cache_maps(CacheMaps& maps, const Params& p, int tile_keys, bool promotes) {
  maps.box_keys = std::gcd(p.page_size.value, tile_keys);
  if (const cudaError_t status = encode_map(maps.k, p, p.k, maps.box_keys, promotes)) return status;
  return encode_map(maps.v, p, p.v, maps.box_keys, promotes);
}

}  // namespace ebbtide::attention
