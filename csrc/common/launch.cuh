// Kernel launch, and the choice of a kernel by a run-time type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "common/view.h"

namespace ebbtide {

struct Launch {
  dim3 grid;
  int threads;
  int cluster = 1;
  size_t shared_bytes = 0;  // dynamic
  // Programmatic dependent launch. The kernel must call ptx::wait_for_previous_kernel().
  bool dependent = false;
};

template <typename... Args>
cudaError_t launch(void (*kernel)(Args...), const Launch& shape, cudaStream_t stream,
                   const Args&... args) {
  if (shape.shared_bytes) {
    const cudaError_t status = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes);
    if (status != cudaSuccess) return status;
  }
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes[count] = {cudaLaunchAttributeClusterDimension};
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  if (shape.dependent) {
    attributes[count] = {cudaLaunchAttributeProgrammaticStreamSerialization};
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), shape.shared_bytes,
                                  stream,     attributes,          count};
  return cudaLaunchKernelEx(&config, kernel, args...);
}

template <typename Shared>
__device__ inline Shared& dynamic_shared() {
  extern __shared__ __align__(128) char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

// Returns run.operator()<T>() for the fp32, bf16 or fp16 type that `dtype` names.
template <typename Run>
cudaError_t with_float_type(DType dtype, Run run) {
  switch (dtype) {
    case DType::kFloat32:
      return run.template operator()<float>();
    case DType::kBFloat16:
      return run.template operator()<__nv_bfloat16>();
    case DType::kFloat16:
      return run.template operator()<__half>();
    default:
      return cudaErrorInvalidValue;
  }
}

}  // namespace ebbtide
