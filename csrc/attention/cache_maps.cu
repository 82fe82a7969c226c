#include <numeric>

#include "attention/cache_maps.h"
#include "common/tensor_map.h"

namespace ebbtide::attention {
namespace {

cudaError_t encode_map(CUtensorMap& map, const Params& p, const View<3>& cache, int box_keys) {
  const MappedAxis axes[3] = {{p.page_size.value, cache.stride[1]},
                              {p.kv_heads, cache.stride[2]},
                              {p.pages, cache.stride[0]}};
  return encode_tensor_map(map, cache.data, p.head_size, axes, box_keys);
}

}  // namespace

cudaError_t encode_cache_maps(CacheMaps& maps, const Params& p, int tile_keys) {
  maps.box_keys = std::gcd(p.page_size.value, tile_keys);
  if (const cudaError_t status = encode_map(maps.k, p, p.k, maps.box_keys)) return status;
  return encode_map(maps.v, p, p.v, maps.box_keys);
}

}  // namespace ebbtide::attention
