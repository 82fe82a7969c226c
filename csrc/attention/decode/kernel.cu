// Decode and verify: a persistent kernel that streams its share of the keys through shared memory.
#include "attention/decode/consumer.cuh"
#include "attention/decode/stager.cuh"
#include "attention/kernels.h"
#include "attention/loader.cuh"
#include "attention/prefetch.cuh"
#include "attention/schedule.cuh"
#include "common/launch.cuh"

namespace ebbtide::attention {
namespace {

// A kernel for few rows leaves registers for the combine kernel, which can then wait beside it.
template <int N>
constexpr int kThreadsThatFit = kHasWarpgroupMma ? (N <= 16 ? 512 : 384) : 256;
// Registers per thread after setmaxnreg.
template <int D, int N>
constexpr int kConsumerRegisters = N <= 16            ? 160
                                   : N * D < 48 * 256 ? 216
                                                      : 224;
template <int D, int N>
constexpr int kProducerRegisters = (N <= 16 ? 384 : 504) - 2 * kConsumerRegisters<D, N>;

// Named barriers, after those of the consumers.
constexpr int kProducersMayStart = 4, kConsumersMayStart = 5;

// The first staging warp also schedules, ahead of the loads: once they fill the memory's queues,
// every lookup is slow. It stages only the rows that are too many for the other two, which swap
// places at each work.
template <int D, int N>
__device__ void schedule_and_stage(const Params& p, const Partials& partials,
                                   DecodeShared<D, N>& shared,
                                   StepSchedule<decode_keys(D)>& schedule, const Work& first) {
  const auto publish = [&](uint32_t n, Work work) {
    read_scales(p, work);
    shared.works.publish(n, work);
    if (threadIdx.x == kWarpSize && !work.part.is_whole()) {
      partials.works[step_record(work.part)] = work;
    }
  };
  const int warp = warp_index();
  if (warp == 1) clear_step_records(p, partials), publish(0, first);
  shared.works.for_each([&](const Work& work, uint32_t n) {
    shared.query_ring.wait_until_free(n);
    QueryStager<D, N> stager(p, shared.queries[n % shared.kQueryStages]);
    if (n > 0) stager.stage(work, warp == 1 ? 2 : (warp + n) % 2, kStagingWarps);
    shared.query_ring.full_barrier(n).arrive();
    if (warp == 1) publish(n + 1, schedule.next(p));
  });
  if (warp == 1) release_records();
}

// `work` is the CTA's first, which the loading warp has found for itself, to start sooner.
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
    using KeyTile = DecodeShared<D, N>::KeyTile;
    using Boxes = BoxCopies<KeyTile>;
    using RowsOfKeys = RowCopies<KeyTile>;
    auto& shared = aligned_dynamic_shared<DecodeShared<D, N>>();
    const bool has_boxes = arch_for(kCompiledCompute).bulk_copies && maps.box_keys;
    const int warp = warp_index();
    if (warp <= kStagingWarps) {
      if constexpr (kHasWarpgroupMma) wgmma::lower_registers_to<kProducerRegisters<D, N>>();
      if (warp == 2) prefetch_first_keys<KeyTile>(p, maps);
      ptx::wait_for_previous_kernel_alone();
      StepSchedule<decode_keys(D)> schedule;
      Work first;
      if (warp < 2) schedule.start(p), first = schedule.next(p);
      ptx::named_barrier(kProducersMayStart, 2 * wgmma::kThreads);
      if (warp > 0) {
        schedule_and_stage(p, partials, shared, schedule, first);
      } else if (has_boxes) {
        load_works<Boxes>(p, maps, shared, first);
      } else {
        load_works<RowsOfKeys>(p, maps, shared, first);
        ptx::wait_for_copies();
      }
    } else {
      // The mbarriers are made while the producers find the first work.
      if (warp < 8) {
        shared.init(warp - 4, has_boxes ? Boxes::kArrivals : RowsOfKeys::kArrivals);
        ptx::arrive_at_barrier(kProducersMayStart, 2 * wgmma::kThreads);
      }
      prefetch_inputs(p, maps);
      if constexpr (kHasWarpgroupMma) wgmma::raise_registers_to<kConsumerRegisters<D, N>>();
      ptx::named_barrier(kConsumersMayStart, shared.kConsumers * wgmma::kThreads);
      ptx::wait_for_previous_kernel_alone();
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
    if (const auto status = encode_cache_maps(maps, p, decode_keys(p.head_size), true))
      return status;
  }
  return with_head_size(p.head_size, [&]<int D>() {
    return launch_decode<D, next_decode_capacity(0)>(p, partials, maps, device, stream);
  });
}

}  // namespace ebbtide::attention
