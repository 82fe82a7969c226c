// Merges split-KV partial results into outputs. A unit gets one CTA for each of its parts, and they
// divide its columns equally, so every CTA reads the same amount however many parts there are.
#include "attention/kernels.h"
#include "attention/sums.cuh"
#include "common/launch.cuh"

namespace ebbtide::attention {
namespace {

// With up to kFewColumns in a unit's rows, the CTAs are small enough to wait beside a decode CTA.
constexpr int kMinThreads = 128, kMaxThreads = 512, kFewColumns = 2048;
constexpr int kLoadsInFlight = 5;

template <int D>
__global__ void __launch_bounds__(kMaxThreads, 2)
    combine_kernel(const __grid_constant__ Params p, const __grid_constant__ SplitResults results) {
  ptx::launch_dependents();             // This kernel is too short to hide the next one's launch.
  ptx::start_beside_previous_kernel();  // It has released its records.
  const Partials& partials = results.of_kernel[blockIdx.y];
  if (partials.works[blockIdx.x].part.is_whole()) {
    // One CTA always waits, so that this kernel ends after the previous one.
    if (blockIdx.x == 0) ptx::wait_for_previous_kernel_alone();
    return;
  }
  const Work work = partials.works[blockIdx.x];
  const Part& part = work.part;
  ptx::wait_for_previous_kernel_alone();

  // A warp takes `width` float4s of columns at a time, and `ways` lanes divide the parts of each.
  const int way_bits = min(32 - __clz((part.count - 1) / kLoadsInFlight), 5);
  const int ways = 1 << way_bits, width = kWarpSize >> way_bits;
  const int lane = threadIdx.x % kWarpSize, end = work.rows.count * D / 4;
  for (int first = (warp_index() * part.count + part.index) * width; first < end;
       first += blockDim.x / kWarpSize * part.count * width) {
    const uint32_t vec = first + (lane & (width - 1)), row = vec / (D / 4), column = vec * 4 % D;
    Sums total;
    for (int next = lane * ways / kWarpSize; next < part.count && vec < end;) {
      Sums parts[kLoadsInFlight + 1] = {total};
#pragma unroll
      for (int i = 1; i <= kLoadsInFlight; ++i, next += ways) {
        if (next >= part.count) continue;
        const int slot = part.first_slot + next;
        parts[i] = {partials.stats[slot * partials.rows + row],
                    partials.columns<D>(slot, row, column)};
      }
      total = Sums::of(parts);
    }
    for (int mask = width; mask < kWarpSize; mask *= 2) {
      total = Sums::of({total, total.from_lane(mask)});
    }
    if (lane < width && vec < end) total.write_output(p, work, row, column);
  }
}

}  // namespace

cudaError_t run_combine(const Params& p, const SplitResults& results, const Device& device,
                        cudaStream_t stream) {
  const int rows = results.of_kernel[results.kernels - 1].rows;
  return with_head_size(p.head_size, [&]<int D>() {
    const Launch shape{.grid = dim3(partial_slots(device.multiprocessors), results.kernels),
                       .threads = rows * D <= kFewColumns ? kMinThreads : kMaxThreads,
                       .dependent = arch_for(device.compute).dependent_launch};
    return launch(combine_kernel<D>, shape, stream, p, results);
  });
}

}  // namespace ebbtide::attention
