// Prefill on Hopper: a persistent kernel with TMA, warp specialisation and FP8 WGMMA.
#include "attention/kernels.h"
#include "attention/prefetch.cuh"
#include "attention/prefill/consumer.cuh"
#include "attention/prefill/producer.cuh"
#include "attention/prefill/two_part_consumer.cuh"
#include "common/launch.cuh"

namespace ebbtide::attention {
namespace {

// Registers per thread after setmaxnreg. At launch, all warpgroups divide the same total evenly.
template <int Consumers>
constexpr int kProducerRegisters = Consumers == 2 ? 40 : 32;
template <int Consumers>
constexpr int kConsumerRegisters = Consumers == 2 ? 232 : 160;

template <int D, typename AnyConsumer, typename Shared = AnyConsumer::Shared>
__global__ void __launch_bounds__(Shared::kThreads, 1)
    prefill_kernel(const __grid_constant__ Params p, const __grid_constant__ Partials partials,
                   const __grid_constant__ Queue queue, const __grid_constant__ CacheMaps maps) {
  if constexpr (kHasWarpgroupMma) {
    auto& shared = aligned_dynamic_shared<Shared>();
    const int warp = warp_index();
    shared.init(warp);
    __syncthreads();
    if (warp == 2 && p.planning == Planning::kAsDecode) {
      prefetch_first_keys<typename Shared::KeyTile>(p, maps);
    }
    if (warp == 2 && p.planning == Planning::kQueue) prefetch_first_entry(p, queue);
    prefetch_inputs(p, maps);
    // The decode kernel has other sequences, so each SM goes on as soon as its CTA there has ended.
    p.follows_decode() ? ptx::start_beside_previous_kernel()
                       : ptx::wait_for_previous_kernel_alone();
    if (warp <= kTransposerWarps) {
      wgmma::lower_registers_to<kProducerRegisters<Shared::kConsumers>>();
      warp == 0 ? load_all_tiles(p, partials, queue, maps, shared) : transpose_tiles<D>(p, shared);
      ptx::wait_for_previous_kernel_alone();
    } else {
      wgmma::raise_registers_to<kConsumerRegisters<Shared::kConsumers>>();
      AnyConsumer consumer(p, shared);
      shared.works.for_each([&](const Work& work, uint32_t) { consumer.attend(partials, work); });
      consumer.finish();
    }
  }
}

}  // namespace

cudaError_t run_prefill(const Params& p, const Partials& partials, const Queue& queue,
                        const Device& device, cudaStream_t stream) {
  CacheMaps maps;
  const bool is_step = p.planning == Planning::kAsDecode;
  if (const cudaError_t status = encode_cache_maps(maps, p, kPrefillKeys, is_step)) return status;
  return with_head_size(p.head_size, [&]<int D>() {
    const auto launch_with = [&]<typename AnyConsumer>() {
      const Launch shape{.grid = dim3(device.multiprocessors),
                         .threads = AnyConsumer::Shared::kThreads,
                         .shared_bytes = sizeof(typename AnyConsumer::Shared),
                         .dependent = true};
      return launch(prefill_kernel<D, AnyConsumer>, shape, stream, p, partials, queue, maps);
    };
    return partials.rows == kTwoPartRows ? launch_with.template operator()<TwoPartConsumer<D>>()
                                         : launch_with.template operator()<Consumer<D>>();
  });
}

}  // namespace ebbtide::attention
