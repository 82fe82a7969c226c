// Host entry points of the Mamba-2 kernels. They expect checked arguments.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <optional>

#include "mamba/geometry.h"

namespace ebbtide::mamba {

cudaError_t run_simple(const Update& p, cudaStream_t stream);

// These two need bulk copies.
cudaError_t run_vertical(const Update& p, cudaStream_t stream);
cudaError_t run_horizontal(const Update& p, cudaStream_t stream);

// The deferred step with a thread for each row. It gives nothing if it has no kernel for these
// arguments on this GPU.
std::optional<cudaError_t> run_in_rows(const Step& p, const Conv& conv, const log::Log& log,
                                       const Device& device, cudaStream_t stream);

// The deferred step of any plain state.
cudaError_t run_deferred(const Step& p, const Conv& conv, const log::Log& log, const Device& device,
                         cudaStream_t stream);

// Gives this many bytes of device memory, which must last until the launches are in the stream.
using Allocate = std::function<void*(int64_t)>;

// Without a weight in `conv`, there is no conv.
cudaError_t run_prefill(const Prefill& p, const Conv& conv, const Allocate& allocate,
                        const Device& device, cudaStream_t stream);

}  // namespace ebbtide::mamba
