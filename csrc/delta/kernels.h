// Host entry points of the delta-rule kernels. They expect checked arguments.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "delta/params.h"
#include "state_log/log.h"

namespace ebbtide::delta {

cudaError_t run_recurrent(const Params& p, const Scratch& scratch, const Prefill& prefill,
                          const Device& device, cudaStream_t stream);

// The dtype of the prefill conv's output. It is never fp16, which a sum of fp16 inputs can
// overflow.
constexpr DType convolved_type(DType inputs) {
  return inputs == DType::kBFloat16 ? inputs : DType::kFloat32;
}

// Writes the conv's output to `out`, a dense [tokens, channels] of convolved_type(), and updates
// the conv state.
cudaError_t run_prompt_conv(const Params& p, const Prefill& prefill, const Conv& conv, void* out,
                            const Device& device, cudaStream_t stream);

// Writes the gated norm of `input` to p.out. `input` is laid out as v, in fp32, or in bf16 if q is.
cudaError_t run_prompt_norm(const Params& p, const View<4>& input, const Norm& norm,
                            const Device& device, cudaStream_t stream);

cudaError_t run_step(const Params& p, const Conv& conv, const Norm& norm, const Device& device,
                     cudaStream_t stream);

// The deferred step with a CTA for each value head. It gives nothing if it has no kernel for these
// arguments on this GPU.
std::optional<cudaError_t> run_in_heads(const Params& p, const Conv& conv, const Norm& norm,
                                        const log::Log& log, const Device& device,
                                        cudaStream_t stream);

// The deferred step of any plain state.
cudaError_t run_deferred(const Params& p, const Conv& conv, const Norm& norm, const log::Log& log,
                         const Device& device, cudaStream_t stream);

}  // namespace ebbtide::delta
