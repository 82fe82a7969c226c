#include <cudaTypedefs.h>

#include <numeric>

#include "attention/cache_maps.h"

namespace ebbtide::attention {
namespace {

cudaError_t describe(CUtensorMap& map, const Params& p, const View<3>& cache, int box_keys) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;

  const int sizes[3] = {p.page_size.value, p.kv_heads, p.pages}, axes[3] = {1, 2, 0};
  cuuint64_t extents[4] = {static_cast<cuuint64_t>(p.head_size)}, strides[3];
  for (int i = 0; i < 3; ++i) {
    extents[i + 1] = sizes[i];
    strides[i] = sizes[i] > 1 ? cache.stride[axes[i]] : p.head_size;  // which may be unaligned
  }
  const cuuint32_t width = lesser(p.head_size, 128);
  const cuuint32_t box[4] = {width, static_cast<cuuint32_t>(box_keys), 1, 1},
                   steps[4] = {1, 1, 1, 1};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, cache.data, extents, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             width == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace

cudaError_t describe_cache(CacheMaps& maps, const Params& p, int tile_keys) {
  maps.box_keys = std::gcd(p.page_size.value, tile_keys);
  if (const cudaError_t status = describe(maps.k, p, p.k, maps.box_keys)) return status;
  return describe(maps.v, p, p.v, maps.box_keys);
}

}  // namespace ebbtide::attention
