// Builds the prefill work queue, longest first, and splits the keys of units that exceed a CTA's
// share. It is a counting sort, by one CTA.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "attention/kernels.h"
#include "attention/prefill/units.cuh"
#include "common/launch.cuh"

namespace ebbtide::attention {
namespace {

// More warps would only queue to repeat the same instructions.
constexpr int kThreads = 256, kBuckets = kThreads;
using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// Calls visit(work, ordinal) once for each unit of KV head 0, of which there may be `max_units`.
// Returns their number, or more if there are too many. Every thread of the CTA must call this.
template <typename Visit>
__device__ int for_each_unit(const Params& p, int max_units, Visit visit) {
  __shared__ cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>::TempStorage scan;
  __shared__ int starts[kThreads];  // the ordinal of each sequence's first unit
  int done = 0;
  for (int base = 0; base < p.sequences; base += kThreads) {
    const int index = base + threadIdx.x;
    const int64_t own = index < p.sequences ? row_tiles(p, Sequence(p, index), p.unit_rows) : 0;
    int64_t earlier, all;
    cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>(scan).ExclusiveSum(own, earlier,
                                                                                     all);
    if (done + all > max_units) return max_units + 1;
    starts[threadIdx.x] = done + earlier;
    __syncthreads();
    for (int ordinal = done + threadIdx.x; ordinal < done + all; ordinal += kThreads) {
      int owner = 0;
#pragma unroll
      for (int step = kThreads / 2; step; step /= 2)
        owner += starts[owner + step] <= ordinal ? step : 0;
      const Sequence sequence(p, base + owner);
      visit(whole_unit(p, sequence.rows(p, 0, ordinal - starts[owner], p.unit_rows)), ordinal);
    }
    done += all;
    __syncthreads();
  }
  return done;
}

struct Totals {
  int64_t tiles;
  int heaviest;

  __device__ Totals operator+(const Totals& other) const {
    return {tiles + other.tiles, max(heaviest, other.heaviest)};
  }
};

__global__ void __launch_bounds__(kThreads)
    prefill_plan_kernel(const __grid_constant__ Params p, const Partials partials,
                        const Queue queue, const int ctas) {
  using Reduce = cub::BlockReduce<Totals, kThreads>;
  __shared__ Scan::TempStorage scan;
  __shared__ Reduce::TempStorage reduce;
  __shared__ PrefillSplit split;
  __shared__ int buckets[kBuckets], bucket_bits, slots;
  buckets[threadIdx.x] = 0;
  ptx::wait_for_previous_kernel();

  // Total the work. Only overlapping sequences can overfill the queue, and then no work is queued.
  Totals own{};
  Work last;
  int last_ordinal = -1;
  const int units = for_each_unit(p, queue.max_units, [&](const Work& unit, int ordinal) {
    own = own + Totals{unit.tiles, unit.tiles}, last = unit, last_ordinal = ordinal;
  });
  for (int i = threadIdx.x; p.split_keys && i < partial_slots(ctas); i += kThreads) {
    partials.works[i].part = {};
  }
  if (units == 0 || units > queue.max_units) {
    if (threadIdx.x == 0) *queue.counts = {};
    return;
  }
  const Totals all = Reduce(reduce).Reduce(own, [](Totals a, Totals b) { return a + b; });
  if (threadIdx.x == 0) {
    split = p.split_keys ? PrefillSplit::of(all.tiles, units, all.heaviest, p.kv_heads, ctas)
                         : PrefillSplit{};
    bucket_bits = 32 - __clz(all.heaviest / kBuckets), slots = 0;
  }
  __syncthreads();
  const auto bucket = [&](int tiles) { return &buckets[kBuckets - 1 - (tiles >> bucket_bits)]; };
  // Calls visit(work, tiles) for each unit, with the tiles in each of its parts.
  const auto revisit_units = [&](auto visit) {
    const auto with_part = [&](const Work& unit, int ordinal) {
      visit(unit, ordinal < split.units ? prefill_part_tiles(unit.tiles, split.share) : unit.tiles);
    };
    if (max(units, p.sequences) > kThreads) {
      for_each_unit(p, queue.max_units, with_part);
    } else if (last_ordinal >= 0) {
      with_part(last, last_ordinal);
    }
  };

  // Count the entries in each bucket, and scan the counts to find where each bucket starts.
  revisit_units([&](const Work& unit, int part) {
    for (int left = unit.tiles; left > 0; left -= part) atomicAdd(bucket(min(left, part)), 1);
  });
  __syncthreads();
  int entries;
  Scan(scan).ExclusiveSum(buckets[threadIdx.x], buckets[threadIdx.x], entries);
  __syncthreads();

  // Write the entries into their buckets.
  revisit_units([&](Work unit, int part) {
    const int parts = part < unit.tiles ? ceil_div(unit.tiles, part) : 1;
    unit.part = {0, parts, parts > 1 ? atomicAdd(&slots, parts * p.kv_heads) : 0};
    for (int left = unit.tiles; left > 0; left -= part) {
      unit.tiles = min(left, part);
      queue.entries[atomicAdd(bucket(unit.tiles), 1)] = unit;
      unit.first_key += part * kPrefillKeys, unit.part.index += 1;
    }
  });
  if (threadIdx.x == 0) *queue.counts = {entries * p.kv_heads, 0};
}

}  // namespace

cudaError_t run_prefill_plan(const Params& p, const Partials& partials, const Queue& queue,
                             const Device& device, cudaStream_t stream) {
  const Launch shape{.grid = dim3(1), .threads = kThreads, .dependent = true};
  return launch(prefill_plan_kernel, shape, stream, p, partials, queue, device.multiprocessors);
}

}  // namespace ebbtide::attention
