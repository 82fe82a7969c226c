// Merges split-KV partial results into outputs. A unit gets one CTA for each of its parts, and they
// divide its columns equally, so every CTA reads the same amount however many parts there are.
#include "attention/kernels.h"
#include "attention/sums.cuh"
#include "common/launch.cuh"

namespace ebbtide::attention {
namespace {

constexpr int kMinThreads = 256, kMaxThreads = 512;
constexpr int kLoadsInFlight = 5;

template <int D>
__global__ void __launch_bounds__(kMaxThreads, 2)
    combine_kernel(const __grid_constant__ Params p, const __grid_constant__ Partials partials) {
  ptx::wait_for_previous_kernel();
  const Work work = partials.works[blockIdx.x];
  const Part& part = work.part;
  if (part.is_whole()) return;

  // A warp takes `width` float4s of columns at a time, and `ways` lanes divide the parts of each.
  int ways = 1, width = kWarpSize;
  while (ways * kLoadsInFlight < part.count && width > 1) ways *= 2, width /= 2;
  const int lane = threadIdx.x % kWarpSize, vecs = work.rows.count * D / 4;
  const int share = ceil_div(vecs, part.count), end = min((part.index + 1) * share, vecs);
  for (int first = part.index * share + warp_index() * width; first < end;
       first += blockDim.x / kWarpSize * width) {
    const int vec = first + (lane & (width - 1)), row = vec / (D / 4), column = vec * 4 % D;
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

cudaError_t run_combine(const Params& p, const Partials& partials, const Device& device,
                        cudaStream_t stream) {
  return with_head_size(p.head_size, [&]<int D>() {
    const Launch shape{.grid = dim3(partials.slots),
                       .threads = partials.rows * D / 8 > kMinThreads ? kMaxThreads : kMinThreads,
                       .dependent = arch_for(device.compute).dependent_launch};
    return launch(combine_kernel<D>, shape, stream, p, partials);
  });
}

}  // namespace ebbtide::attention
