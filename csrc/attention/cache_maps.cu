#include <numeric>

#include "attention/cache_maps.h"
#include "common/tensor_map.h"

namespace ebbtide::attention {
namespace {

// Whether all of the 256 bytes around a row are read at about the same time: they hold the same
// head's next slots, or the heads of the same group of CTAs.
bool are_neighbours_read(const Params& p, const View<3>& cache) {
  const int row = p.v.data == p.k.data + p.head_size ? 2 * p.head_size : p.head_size;
  const int heads = p.cta_group.value / std::gcd(p.cta_group.value, p.hands_per_head.value);
  return cache.stride[1] == row || (cache.stride[2] == row && heads * row % 256 == 0);
}

cudaError_t encode_map(CUtensorMap& map, const Params& p, const View<3>& cache, int box_keys,
                       bool is_step) {
  const MappedAxis axes[3] = {{p.page_size.value, cache.stride[1]},
                              {p.kv_heads, cache.stride[2]},
                              {p.pages, cache.stride[0]}};
  // DRAM serves rows of 64 bytes faster if L2 fetches 256 at a time. Longer rows lose on an H200.
  const auto promotion = is_step && p.head_size == 64 && are_neighbours_read(p, cache)
                             ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                             : CU_TENSOR_MAP_L2_PROMOTION_NONE;
  return encode_tensor_map(map, cache.data, p.head_size, axes, box_keys, promotion);
}

}  // namespace

cudaError_t encode_cache_maps(CacheMaps& maps, const Params& p, int tile_keys, bool is_step) {
  const auto encode_both = [&](CUtensorMap& k, CUtensorMap& v, int box_keys) {
    const cudaError_t status = encode_map(k, p, p.k, box_keys, is_step);
    return status ? status : encode_map(v, p, p.v, box_keys, is_step);
  };
  maps.box_keys = std::gcd(p.page_size.value, tile_keys);
  const cudaError_t status = encode_both(maps.k, maps.v, maps.box_keys);
  if (status || !has_tail_boxes(p.head_size)) return status;
  return encode_both(maps.k_tail, maps.v_tail, kPageMultiple);
}

}  // namespace ebbtide::attention
