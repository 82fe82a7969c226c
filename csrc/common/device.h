#pragma once

#include <cuda_runtime_api.h>

#include "common/arch.h"

namespace ebbtide {

// Describes the current CUDA device. Only the first call for a device queries the driver.
cudaError_t describe_current_device(Device& device);

}  // namespace ebbtide
