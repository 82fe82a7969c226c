// Kernel launch, in clusters where there is more than one CTA to each.
#pragma once

#include <cuda_runtime.h>

namespace ebbtide {

template <typename... Args>
cudaError_t launch(void (*kernel)(Args...), dim3 grid, int threads, unsigned cluster,
                   cudaStream_t stream, const Args&... args) {
  cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {cluster, 1, 1};
  const cudaLaunchConfig_t config{grid, dim3(threads), 0, stream, &attribute, cluster > 1};
  return cudaLaunchKernelEx(&config, kernel, args...);
}

}  // namespace ebbtide
