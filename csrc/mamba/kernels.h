// Host entry points of the Mamba-2 kernels. They expect checked arguments.
#pragma once

#include <cuda_runtime_api.h>

#include "mamba/geometry.h"

namespace ebbtide::mamba {

cudaError_t run_simple(const Update& p, cudaStream_t stream);

// These two need bulk copies.
cudaError_t run_vertical(const Update& p, cudaStream_t stream);
cudaError_t run_horizontal(const Update& p, cudaStream_t stream);

cudaError_t run_deferred(const Step& p, const Conv& conv, const log::Log& log, const Device& device,
                         cudaStream_t stream);

}  // namespace ebbtide::mamba
