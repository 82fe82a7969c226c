// Encodes TMA tensor maps.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <cstdint>

namespace ebbtide {

struct MappedAxis {
  int size;
  int64_t stride;  // in bytes
};

// Looks up a function of the driver API. Returns null if the driver lacks it.
template <typename Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return reinterpret_cast<Function>(function);
}

// Gives the thread a CUDA context. The runtime API does that on demand, but the driver API doesn't.
// A context that the thread already has stays, since it may not be the primary one.
inline cudaError_t ensure_context() {
  static const auto get_current = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  if (get_current && get_current(&context) == CUDA_SUCCESS && context) return cudaSuccess;
  int device;
  const cudaError_t status = cudaGetDevice(&device);
  return status ? status : cudaSetDevice(device);
}

// Encodes a map of rows of `row_bytes` dense bytes, along three more axes. A box has `box_rows`
// rows of the first axis, and lands in shared memory as one block of a SwizzledTile.
inline cudaError_t encode_tensor_map(
    CUtensorMap& map, void* data, int row_bytes, const MappedAxis (&axes)[3], int box_rows,
    CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_NONE) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (!encode) return cudaErrorInsufficientDriver;
  if (const cudaError_t status = ensure_context()) return status;

  cuuint64_t extents[4] = {static_cast<cuuint64_t>(row_bytes)}, strides[3];
  for (int i = 0; i < 3; ++i) {
    extents[i + 1] = axes[i].size;
    // An axis of size 1 may have an unaligned stride, which TMA would refuse.
    strides[i] = axes[i].size > 1 ? axes[i].stride : row_bytes;
  }
  const cuuint32_t width = row_bytes < 128 ? row_bytes : 128;
  const cuuint32_t box[4] = {width, static_cast<cuuint32_t>(box_rows), 1, 1},
                   steps[4] = {1, 1, 1, 1};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, data, extents, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             width == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B, promotion,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace ebbtide
