// Builds the prefill work queue, longest first, and splits the keys of units that exceed a CTA's
// share. It is a counting sort, by one CTA.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "attention/kernels.h"
#include "attention/prefill/units.cuh"
#include "common/launch.cuh"

namespace ebbtide::attention {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize;
constexpr int kBuckets = kThreads;

// Calls visit(work) once for each unit of KV head 0. Runs of 32 units go to the warps round-robin,
// starting at a warp that depends on the sequence, so that both one long sequence and many short
// ones are spread over the CTA.
template <int D, typename Visit>
__device__ void for_each_unit(const Params& p, Visit visit) {
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const auto first_tile = [&](unsigned sequence) -> int {
    return (warp - sequence) % kWarps * kWarpSize;
  };
  for (int base = 0; base < p.sequences; base += kWarpSize) {
    const int index = base + lane;
    const bool ours =
        index < p.sequences && first_tile(index) < row_tiles(p, Sequence(p, index), prefill_rows(D));
    for (unsigned left = __ballot_sync(kAllLanes, ours); left; left &= left - 1) {
      const Sequence sequence(p, base + __ffs(left) - 1);
      for (int tile = first_tile(sequence.index) + lane; tile < row_tiles(p, sequence, prefill_rows(D));
           tile += kThreads) {
        visit(whole_unit(p, sequence.rows(p, 0, tile, prefill_rows(D))));
      }
    }
  }
}

struct Totals {
  int64_t tiles, units;
  int heaviest, most_in_a_thread;

  __device__ Totals operator+(const Totals& other) const {
    return {tiles + other.tiles, units + other.units, max(heaviest, other.heaviest),
            max(most_in_a_thread, other.most_in_a_thread)};
  }
};

template <int D>
__global__ void __launch_bounds__(kThreads)
    prefill_plan_kernel(const __grid_constant__ Params p, const Partials partials,
                        const Queue queue, const int ctas) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Reduce = cub::BlockReduce<Totals, kThreads>;
  __shared__ Scan::TempStorage scan;
  __shared__ Reduce::TempStorage reduce;
  __shared__ Totals total;
  __shared__ int buckets[kBuckets], slots;
  buckets[threadIdx.x] = 0;
  ptx::wait_for_previous_kernel();

  // Total the work. Only overlapping sequences can overfill the queue, and then no work is queued.
  Totals own{};
  Work last;
  for_each_unit<D>(
      p, [&](const Work& unit) { own = own + Totals{unit.tiles, 1, unit.tiles}, last = unit; });
  own.most_in_a_thread = own.units;
  const Totals sum = Reduce(reduce).Reduce(own, [](Totals a, Totals b) { return a + b; });
  if (threadIdx.x == 0) total = sum, slots = 0;
  for (int i = threadIdx.x; p.split_keys && i < partial_slots(ctas); i += kThreads) {
    partials.works[i].part = {};
  }
  __syncthreads();
  if (total.units == 0 || total.units > queue.max_units) {
    if (threadIdx.x == 0) *queue.counts = {};
    return;
  }
  const auto revisit_units = [&](auto visit) {
    if (total.most_in_a_thread > 1) return for_each_unit<D>(p, visit);
    if (own.units) visit(last);
  };
  const int share = p.split_keys
                        ? min((total.tiles * p.kv_heads + ctas - 1) / ctas, int64_t{kUnbounded})
                        : kUnbounded;
  const int bucket_tiles = total.heaviest / kBuckets + 1;
  const auto bucket = [&](int tiles) { return &buckets[kBuckets - 1 - tiles / bucket_tiles]; };

  // Count the entries in each bucket, and scan the counts to find where each bucket starts.
  revisit_units([&](const Work& unit) {
    const int part = prefill_part_tiles(unit.tiles, share);
    atomicAdd(bucket(part), unit.tiles / part);
    if (unit.tiles % part) atomicAdd(bucket(unit.tiles % part), 1);
  });
  __syncthreads();
  int entries;
  Scan(scan).ExclusiveSum(buckets[threadIdx.x], buckets[threadIdx.x], entries);
  __syncthreads();

  // Write the entries into their buckets.
  revisit_units([&](Work unit) {
    const int part = prefill_part_tiles(unit.tiles, share), parts = ceil_div(unit.tiles, part);
    unit.part = {0, parts, parts > 1 ? atomicAdd(&slots, parts * p.kv_heads) : 0};
    for (int left = unit.tiles; left > 0; left -= part) {
      unit.tiles = min(left, part);
      queue.entries[atomicAdd(bucket(unit.tiles), 1)] = unit;
      unit.first_key += part * kPrefillKeys, unit.part.index += 1;
    }
  });
  if (threadIdx.x == 0) *queue.counts = {entries * p.kv_heads, ctas};
}

}  // namespace

cudaError_t run_prefill_plan(const Params& p, const Partials& partials, const Queue& queue,
                             const Device& device, cudaStream_t stream) {
  return with_head_size(p.head_size, [&]<int D>() {
    const Launch shape{.grid = dim3(1), .threads = kThreads, .dependent = true};
    return launch(prefill_plan_kernel<D>, shape, stream, p, partials, queue,
                  device.multiprocessors);
  });
}

}  // namespace ebbtide::attention
