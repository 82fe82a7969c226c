// Kernel launch with the attributes that the compiled architecture supports.
#pragma once

#include <cuda_runtime.h>

#include "common/arch.h"

namespace ebbtide {

// The kernel must call ptx::wait_for_previous_kernel() before it touches global memory.
template <typename... Args>
cudaError_t launch(void (*kernel)(Args...), const Device& device, dim3 grid, int threads,
                   int cluster, cudaStream_t stream, const Args&... args) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
#ifndef NO_PDL
  if (arch_for(device.compute).dependent_launch) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
#endif
  if (cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{grid, dim3(threads), 0, stream, attributes, count};
  return cudaLaunchKernelEx(&config, kernel, args...);
}

}  // namespace ebbtide
