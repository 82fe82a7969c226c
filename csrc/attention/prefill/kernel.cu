// Prefill on Hopper: a persistent kernel with TMA, warp specialisation and FP8 WGMMA.
#include "attention/kernels.h"
#include "attention/prefetch.cuh"
#include "attention/prefill/consumer.cuh"
#include "attention/prefill/producer.cuh"
#include "common/launch.cuh"

namespace ebbtide::attention {
namespace {

// Registers per thread after setmaxnreg. At launch, all warpgroups divide the same total evenly.
template <int D>
constexpr int kProducerRegisters = prefill_consumers(D) == 2 ? 40 : 32;
template <int D>
constexpr int kConsumerRegisters = prefill_consumers(D) == 2 ? 232 : 160;

template <int D, bool Relays>
__global__ void __launch_bounds__(PrefillShared<D>::kThreads, 1)
    prefill_kernel(const __grid_constant__ Params p, const __grid_constant__ Partials partials,
                   const __grid_constant__ Queue queue, const __grid_constant__ CacheMaps maps) {
  if constexpr (kHasWarpgroupMma) {
    auto& shared = aligned_dynamic_shared<PrefillShared<D>>();
    const int warp = warp_index();
    shared.init(warp, Relays);
    __syncthreads();
    prefetch_inputs(p, maps);
    ptx::wait_for_previous_kernel();
    if (warp <= kTransposerWarps) {
      wgmma::lower_registers_to<kProducerRegisters<D>>();
      warp == 0 ? load_all_tiles(p, partials, queue, maps, shared)
                : transpose_tiles(p, partials, shared);
    } else {
      wgmma::raise_registers_to<kConsumerRegisters<D>>();
      Consumer<D, Relays> consumer(p, shared);
      consumer.finish(shared.works.for_each(
          [&](const Work& work, uint32_t n) { consumer.attend(partials, work, n); }));
    }
  }
}

}  // namespace

cudaError_t run_prefill(const Params& p, const Partials& partials, const Queue& queue,
                        const Device& device, cudaStream_t stream) {
  CacheMaps maps;
  if (const cudaError_t status = encode_cache_maps(maps, p, kPrefillKeys, p.plans_as_decode()))
    return status;
  return with_head_size(p.head_size, [&]<int D>() {
    const Launch shape{.grid = dim3(device.multiprocessors),
                       .threads = PrefillShared<D>::kThreads,
                       .shared_bytes = sizeof(PrefillShared<D>),
                       .dependent = true};
    const bool relays = p.planning == Planning::kRelay;
    return launch(relays ? prefill_kernel<D, true> : prefill_kernel<D, false>, shape, stream, p,
                  partials, queue, maps);
  });
}

}  // namespace ebbtide::attention
