// Launches the kernels of Mamba-2's prefill.
#include <climits>
#include <utility>

#include "mamba/kernels.h"
#include "mamba/prefill/history.cuh"
#include "mamba/prefill/prepare.cuh"
#include "mamba/prefill/scan.cuh"
#include "mamba/prefill/updates.cuh"

namespace ebbtide::mamba {
namespace prefill {
namespace {

template <typename T, int Width>
class Launcher {
 public:
  Launcher(const Prefill& p, const Conv& conv, const Plan& plan, const Allocate& allocate,
           const Device& device, cudaStream_t stream)
      : work_{p, conv, plan},
        dependent_(arch_for(device.compute).dependent_launch),
        stream_(stream) {
    constexpr int64_t kAlignment = 128;
    int64_t used = 0;
    uintptr_t memory = 0;
    const auto take = [&](int64_t bytes) {
      return memory +
             std::exchange(used, used + (bytes + kAlignment - 1) / kAlignment * kAlignment);
    };
    Workspace<T, Width>::of(p, conv, plan, take);  // only to count the bytes
    memory = reinterpret_cast<uintptr_t>(allocate(std::exchange(used, 0)));
    work_.workspace = Workspace<T, Width>::of(p, conv, plan, take);
  }

  cudaError_t run() const {
    const auto& [p, conv, plan, workspace] = work_;
    if (conv.weight) {
      const dim3 grid(ceil_div(conv_channels(p.sizes), kThreads), p.routing.sequences);
      const Launch shape{.grid = grid, .threads = kThreads, .dependent = dependent_};
      const cudaError_t status =
          launch(history_kernel<T>, shape, stream_, p, conv, workspace.taps, workspace.histories);
      if (status) return status;
    }
    const unsigned parts = ceil_div(p.sizes.group_heads, kPreparedHeads);
    const int64_t chunks = plan.first_chunk(p.routing.sequences, p.routing.tokens);
    if (const cudaError_t status = in_ctas(prepare_kernel<T, Width>, work_, chunks * parts,
                                           {.threads = kThreads, .dependent = dependent_}, parts))
      return status;
    if (const cudaError_t status = plan.cuts > 0 ? find_updates() : cudaSuccess) return status;
    if constexpr (kIsNarrowBf16<T, Width>) {
      if (plan.warp_blocks == 2) return scan<2>();
    }
    return scan<1>();
  }

 private:
  template <int Blocks, Pass P>
  static constexpr size_t kRingBytes = sizeof(typename Ring<T, Width, Blocks, P>::Stages);

  // Launched as dependents, this kernel's CTAs and the plain scan's would crowd on a few SMs.
  cudaError_t find_updates() const {
    Work<T, Width> work = work_;
    work.plan = work.plan.with_warp_blocks(1);
    return in_ctas(updates_kernel<T, Width>, work, int64_t{2} * work.plan.cuts * work.plan.parts,
                   {.threads = kThreads, .shared_bytes = kRingBytes<1, Pass::kUpdates>});
  }

  template <int Blocks>
  cudaError_t scan() const {
    const int64_t ctas = int64_t{work_.plan.cuts + work_.p.routing.sequences} * work_.plan.parts;
    if constexpr (kIsNarrowBf16<T, Width> && Blocks == 1) {
      constexpr size_t kBytes = sizeof(typename Helpers<T, Width>::Shared);
      if (work_.plan.has_helpers)
        return in_ctas(
            scan_kernel<T, Width, 1, true>, work_, ctas,
            {.threads = kHelpedThreads, .shared_bytes = kBytes, .dependent = dependent_});
    }
    constexpr size_t kBytes = kRingBytes<Blocks, Pass::kOutputs>;
    static_assert(kBytes <= kPortableSharedBytes);
    return in_ctas(scan_kernel<T, Width, Blocks, false>, work_, ctas,
                   {.threads = kThreads, .shared_bytes = kBytes});
  }

  template <typename Kernel, typename... Others>
  cudaError_t in_ctas(Kernel kernel, const Work<T, Width>& work, int64_t each_group, Launch shape,
                      Others... others) const {
    const int64_t ctas = each_group * work_.p.sizes.groups;
    if (ctas > INT_MAX) return cudaErrorInvalidConfiguration;
    shape.grid = dim3(ctas);
    return launch(kernel, shape, stream_, work, others...);
  }

  Work<T, Width> work_;
  const bool dependent_;
  const cudaStream_t stream_;
};

}  // namespace
}  // namespace prefill

cudaError_t run_prefill(const Prefill& p, const Conv& conv, const Allocate& allocate,
                        const Device& device, cudaStream_t stream) {
  const bool is_bf16 = p.x.dtype == DType::kBFloat16;
  const prefill::Plan plan = prefill::plan_for(p.sizes, p.routing.sequences, p.routing.tokens,
                                               bool(p.prompts.checkpoint_offsets), is_bf16, device);
  const auto run = [&]<int Width>() {
    if (is_bf16)
      return prefill::Launcher<__nv_bfloat16, Width>(p, conv, plan, allocate, device, stream).run();
    return prefill::Launcher<__half, Width>(p, conv, plan, allocate, device, stream).run();
  };
  if (plan.width == 64) return run.operator()<64>();
  return plan.width == 128 ? run.operator()<128>() : run.operator()<256>();
}

}  // namespace ebbtide::mamba
