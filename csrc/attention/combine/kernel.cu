// Turns partial results into outputs. There is a CTA for each part, which takes an equal share of
// its unit's columns. So each reads the same amount, however many parts a unit has.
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
  ptx::follow_previous_kernel();
  const Work work = partials.works[blockIdx.x];
  const Part& part = work.part;
  if (part.is_whole()) return;

  // A warp takes `width` quads of columns at a time, and `ways` of its lanes share each one's
  // parts.
  int ways = 1, width = kWarpSize;
  while (ways * kLoadsInFlight < part.count && width > 1) ways *= 2, width /= 2;
  const int lane = threadIdx.x % kWarpSize, quads = work.rows.count * D / 4;
  const int share = ceil_div(quads, part.count), end = min((part.index + 1) * share, quads);
  for (int first = part.index * share + warp_index() * width; first < end;
       first += blockDim.x / kWarpSize * width) {
    const int quad = first + (lane & (width - 1)), row = quad / (D / 4), column = quad * 4 % D;
    Sums total;
    for (int next = lane * ways / kWarpSize; next < part.count && quad < end;) {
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
    if (lane < width && quad < end) total.write_output(p, work, row, column);
  }
}

}  // namespace

cudaError_t run_combine(const Params& p, const Partials& partials, const Device& device,
                        cudaStream_t stream) {
  return with_head_size(p.head_size, [&]<int D>() {
    const Launch shape{.grid = dim3(partial_slots(device.multiprocessors)),
                       .threads = partials.rows * D / 8 > kMinThreads ? kMaxThreads : kMinThreads,
                       .early = arch_for(device.compute).early_launch};
    return launch(combine_kernel<D>, shape, stream, p, partials);
  });
}

}  // namespace ebbtide::attention
