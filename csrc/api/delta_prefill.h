// A delta-rule prefill, checked and ready to choose its kernels and launch them.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <vector>

#include "api/delta_arguments.h"
#include "delta/kernels.h"
#include "delta/prefill/chunk/kernel.h"

namespace ebbtide::delta {

struct PromptArguments {
  const OptionalTensor &has_initial_state, &checkpoint_offsets, &checkpoint_slots;
  const std::string& algorithm;
};

// Launches the recurrence, with the conv before it and the norm after it where they are wanted.
// Intermediate buffers come from torch's allocator, so a CUDA graph keeps them.
class PrefillLauncher {
 public:
  PrefillLauncher(const Tensor& anchor, const Prefill& prefill, const Device& device,
                  cudaStream_t stream)
      : anchor_(anchor), prefill_(prefill), device_(device), stream_(stream) {}

  cudaError_t in_chunks(const Params& p, const Conv& conv, const Norm& norm) {
    chunk::Segments segments = chunk::segments_of(p, device_);
    if (segments.count > 1) {
      const int64_t boundaries = int64_t{p.routing.sequences} * segments.heads * segments.count;
      segments.boundaries = static_cast<chunk::SegmentBoundary*>(
          allocate(boundaries * sizeof(chunk::SegmentBoundary)));
    }
    const bool fused = chunk::should_fuse_norm(p, segments, norm, device_);
    return with_conv_and_norm(p, conv, fused ? Norm{} : norm, p.q.dtype, [&](const Params& inner) {
      return chunk::run(inner, prefill_, segments, fused ? norm : Norm{}, device_, stream_);
    });
  }

  cudaError_t token_by_token(const Params& p, const Conv& conv, const Norm& norm) {
    return with_conv_and_norm(p, conv, norm, DType::kFloat32, [&](const Params& inner) {
      return run_recurrent(inner, {}, prefill_, device_, stream_);
    });
  }

  // Launches both kernels, and each takes the sequences that suit it. Only the device knows whether
  // a batch of short sequences has a long one among them.
  cudaError_t by_length(const Params& p, const Conv& conv, const Norm& norm) {
    Prefill prefill = prefill_;
    prefill.splits_by_length = true;
    const chunk::Segments unsplit{1, p.key_heads * p.group};
    return with_conv_and_norm(p, conv, norm, p.q.dtype, [&](const Params& inner) {
      const cudaError_t status = run_recurrent(inner, {}, prefill, device_, stream_);
      return status ? status : chunk::run(inner, prefill, unsplit, {}, device_, stream_);
    });
  }

 private:
  // `readout` is the dtype in which outputs reach the norm. It must have at least bf16's range.
  template <typename Recurrence>
  cudaError_t with_conv_and_norm(const Params& p, const Conv& conv, const Norm& norm, DType readout,
                                 Recurrence recurrence) {
    const auto size_of = [](DType dtype) -> int64_t { return dtype == DType::kFloat32 ? 4 : 2; };
    const auto values_at = [&](void* first, int64_t token_stride, DType dtype) -> View<4> {
      const int64_t size = size_of(dtype), head = p.value_dim * size;
      return {static_cast<char*>(first), {token_stride, p.group * head, head, size}, dtype};
    };
    Params inner = p;
    if (conv.weight) {
      const DType dtype = convolved_type(p.q.dtype);
      const int64_t size = size_of(dtype);
      const int64_t row = conv_channels(p) * size, keys = p.key_heads * (p.key_dim * size);
      char* const results = static_cast<char*>(allocate(p.routing.tokens * row));
      if (const cudaError_t status = run_prompt_conv(p, prefill_, conv, results, device_, stream_))
        return status;
      inner.q = inner.k = {results, {row, p.key_dim * size, size}, dtype};
      inner.k.data += keys;
      inner.v = values_at(results + 2 * keys, row, dtype);
    }
    if (!norm.z) return recurrence(inner);
    const int64_t row = p.key_heads * (p.group * (p.value_dim * size_of(readout)));
    inner.out = conv.weight && inner.v.dtype == readout
                    ? inner.v
                    : values_at(allocate(p.routing.tokens * row), row, readout);
    if (const cudaError_t status = recurrence(inner)) return status;
    return run_prompt_norm(p, inner.out, norm, device_, stream_);
  }

  void* allocate(int64_t bytes) {
    return memory_.emplace_back(torch::stable::new_empty(anchor_, {bytes}, ScalarType::Byte))
        .data_ptr();
  }

  const Tensor& anchor_;
  const Prefill& prefill_;
  const Device& device_;
  const cudaStream_t stream_;
  std::vector<Tensor> memory_;
};

class PrefillCall {
 public:
  PrefillCall(const CommonArguments& in, const PromptArguments& prompts,
              const std::optional<ConvArguments>& conv, const std::optional<NormArguments>& norm)
      : state_(in.state),
        chosen_(prompts.algorithm == "chunked"),
        automatic_(prompts.algorithm == "auto") {
    if (in.slots) in("slots", *in.slots).shaped({kAny});
    HeadLayout heads;
    std::tie(p_, heads) = params_of(in);
    if (norm) norm_ = norm_of(in, p_, heads, *norm);
    if (!norm) p_.out = output_of(in, p_, heads);
    if (conv) conv_ = conv_of(in, p_, *conv);
    prefill_ = {prompts_of(in.routing(), p_.routing.sequences, prompts.has_initial_state,
                           prompts.checkpoint_offsets, prompts.checkpoint_slots)};

    require(chosen_ || automatic_ || prompts.algorithm == "recurrent",
            "algorithm must be 'auto', 'chunked' or 'recurrent', got '", prompts.algorithm, "'");
    if (has_work()) unmet_requirement_ = chunk::unmet_requirement(p_, conv_, norm_);
    require(!chosen_ || !unmet_requirement_, "algorithm 'chunked' needs ", unmet_requirement_);
  }

  bool has_work() const { return delta::has_work(p_); }

  cudaError_t operator()(const Device& device, cudaStream_t stream) const {
    require(!chosen_ || device.warpgroup_mma,
            "algorithm 'chunked' needs a Hopper GPU and a build for 9.0a");
    const Routing& routing = p_.routing;
    const bool may_chunk = chosen_ || (automatic_ && !unmet_requirement_ && device.warpgroup_mma);
    PrefillLauncher launcher(state_, prefill_, device, stream);
    if (chosen_ || (may_chunk && chunk::is_worth_chunks(routing.tokens, routing.sequences,
                                                        p_.gates.per_channel))) {
      return launcher.in_chunks(p_, conv_, norm_);
    }
    return may_chunk && routing.cu_seqlens && routing.tokens >= chunk::kLongPrompt
               ? launcher.by_length(p_, conv_, norm_)
               : launcher.token_by_token(p_, conv_, norm_);
  }

 private:
  const Tensor& state_;
  const bool chosen_, automatic_;            // `algorithm` is "chunked", or is "auto"
  const char* unmet_requirement_ = nullptr;  // why the chunked kernel can't run, if it can't
  Params p_;
  Conv conv_{};
  Norm norm_{};
  Prefill prefill_;
};

}  // namespace ebbtide::delta
