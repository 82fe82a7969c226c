// Decode and verify: a persistent kernel that streams its share of the keys through shared memory.
#include "attention/decode/consumer.cuh"
#include "attention/decode/stager.cuh"
#include "attention/kernels.h"
#include "attention/loader.cuh"
#include "attention/prefetch.cuh"
#include "attention/stream_k.cuh"
#include "common/launch.cuh"

namespace ebbtide::attention {
namespace {

// A kernel for few rows leaves registers for the combine kernel, which can then wait beside it.
template <int N>
constexpr int kThreadsThatFit = kHasWarpgroupMma ? (N <= 16 ? 512 : 384) : 256;
// Registers per thread after setmaxnreg.
template <int N>
constexpr int kProducerRegisters = N <= 16 ? 64 : 56;
template <int N>
constexpr int kConsumerRegisters = N <= 16 ? 160 : 224;

// The first staging warp also schedules, ahead of the loads: once they fill the memory's queues,
// every lookup takes over a microsecond.
template <int D, int N>
__device__ void schedule_and_stage(const Params& p, const Partials& partials,
                                   DecodeShared<D, N>& shared) {
  const int warp = warp_index() - 1;
  StreamK<decode_keys(D), N> schedule;
  if (warp == 0) clear_stream_k_records(p, partials), schedule.start(p);
  const auto publish = [&](uint32_t n) {
    if (warp > 0) return;
    Work work = schedule.next(p);
    read_scales(p, work);
    shared.works.publish(n, work);
    if (threadIdx.x == kWarpSize && !work.part.is_whole()) {
      partials.works[stream_k_record(work.part)] = work;
    }
  };
  shared.works.for_each(publish, [&](const Work& work, uint32_t n) {
    shared.query_ring.wait_until_free(n);
    QueryStager<D, N> stager(p, shared.queries[n % shared.kQueryStages]);
    if (n > 0) stager.stage(work, warp, kStagingWarps);
    shared.query_ring.full_barrier(n).arrive();
  });
}

// `work` is the CTA's first, which the loading warp finds for itself to start sooner.
template <typename Copies, typename Shared>
__device__ void load_works(const Params& p, const CacheMaps& maps, Shared& shared, Work work) {
  for (uint32_t taken = 0, n = 0; work.tiles > 0; work = shared.works.await(++taken)) {
    load_tiles(p, maps, shared, work, Copies(p, maps, work, work.first_key), n);
    shared.works.await(taken);
    shared.works.ring.free(taken);
  }
}

template <int D, int N>
__global__ void __launch_bounds__(kThreadsThatFit<N>, 1)
    decode_kernel(const __grid_constant__ Params p, const __grid_constant__ Partials partials,
                  const __grid_constant__ CacheMaps maps) {
  if constexpr (arch_for(kCompiledCompute).float8 && N <= max_decode_rows(kHasWarpgroupMma)) {
    using Boxes = BoxCopies<typename DecodeShared<D, N>::KeyTile>;
    using RowsOfKeys = RowCopies<typename DecodeShared<D, N>::KeyTile>;
    auto& shared = aligned_dynamic_shared<DecodeShared<D, N>>();
    const bool has_boxes = arch_for(kCompiledCompute).bulk_copies && maps.box_keys;
    const int warp = warp_index();
    if (warp == 1) shared.init(has_boxes ? Boxes::kArrivals : RowsOfKeys::kArrivals);
    __syncthreads();
    if (warp <= kStagingWarps) {
      if constexpr (kHasWarpgroupMma) wgmma::lower_registers_to<kProducerRegisters<N>>();
      ptx::wait_for_previous_kernel();
      if (warp > 0) return schedule_and_stage(p, partials, shared);
      StreamK<decode_keys(D), N> schedule;
      schedule.start(p);
      const Work first = schedule.next(p);
      if (has_boxes) return load_works<Boxes>(p, maps, shared, first);
      load_works<RowsOfKeys>(p, maps, shared, first);
      ptx::wait_for_copies();
    } else {
      prefetch_inputs(p, maps);
      if constexpr (kHasWarpgroupMma) wgmma::raise_registers_to<kConsumerRegisters<N>>();
      ptx::wait_for_previous_kernel();
      DecodeConsumer<D, N> consumer(p, shared);
      shared.works.for_each(
          [&](const Work& work, uint32_t n) { consumer.attend(partials, work, n); });
    }
  }
}

template <int D, int N>
cudaError_t launch_decode(const Params& p, const Partials& partials, const CacheMaps& maps,
                          const Device& device, cudaStream_t stream) {
  using Hopper = DecodeShared<D, N, true>;
  using Portable = DecodeShared<D, N, false>;
  static_assert(sizeof(Hopper) + kReservedSharedBytes <= kHopperSmSharedBytes);
  static_assert(N > max_decode_rows(false) || sizeof(Portable) <= kPortableSharedBytes);
  if constexpr (next_decode_capacity(N) > N) {
    if (partials.rows > N) {
      return launch_decode<D, next_decode_capacity(N)>(p, partials, maps, device, stream);
    }
  }
  const Launch shape{.grid = dim3(device.multiprocessors),
                     .threads = device.warpgroup_mma ? Hopper::kThreads : Portable::kThreads,
                     .shared_bytes = device.warpgroup_mma ? sizeof(Hopper) : sizeof(Portable),
                     .dependent = arch_for(device.compute).dependent_launch};
  return launch(decode_kernel<D, N>, shape, stream, p, partials, maps);
}

}  // namespace

cudaError_t run_decode(const Params& p, const Partials& partials, const Device& device,
                       cudaStream_t stream) {
  CacheMaps maps{};
  if (arch_for(device.compute).bulk_copies && p.page_size.value % kPageMultiple == 0) {
    if (const auto status = encode_cache_maps(maps, p, decode_keys(p.head_size))) return status;
  }
  return with_head_size(p.head_size, [&]<int D>() {
    return launch_decode<D, next_decode_capacity(0)>(p, partials, maps, device, stream);
  });
}

}  // namespace ebbtide::attention
