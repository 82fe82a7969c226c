#pragma once

#include <cuda_runtime_api.h>

#include "attention/params.h"

namespace ebbtide::attention {

// They are launched in this order. The combine takes the results of those that may split keys.
cudaError_t run_prefill_plan(const Params& p, const Partials& partials, const Queue& queue,
                             const Device& device, cudaStream_t stream);
cudaError_t run_decode(const Params& p, const Partials& partials, const Device& device,
                       cudaStream_t stream);
cudaError_t run_prefill(const Params& p, const Partials& partials, const Queue& queue,
                        const Device& device, cudaStream_t stream);
cudaError_t run_combine(const Params& p, const SplitResults& results, const Device& device,
                        cudaStream_t stream);

// Returns run.operator()<D>() for a head size that the kernels are built for.
template <typename Run>
cudaError_t with_head_size(int head_size, Run run) {
  if (head_size == 64) return run.template operator()<64>();
  if (head_size == 128) return run.template operator()<128>();
  if (head_size == 256) return run.template operator()<256>();
  return cudaErrorInvalidValue;
}

}  // namespace ebbtide::attention
