#include "common/launch.cuh"
#include "log/entries.cuh"
#include "log/kernels.h"

namespace ebbtide::log {
namespace {

__global__ void commit_kernel(const Rows rows, const View<1> accepted, const int sequences) {
  const int sequence = blockIdx.x * kThreads + threadIdx.x;
  const int row = sequence < sequences ? row_of(rows, sequence) : kNoRow;
  if (row == kNoRow) return;
  const auto [committed, pending] = rows.cursors[row];
  if (pending.count <= 0) return;
  const int kept = accepted ? load_index(accepted.at(sequence)) : pending.count;
  const bool has_wrapped = committed.has_wrapped || pending.first < committed.length;
  rows.cursors[row] = {{pending.first + min(max(kept, 1), pending.count), has_wrapped}, {}};
}

// A sequence's work in one layer, if `row` is one.
struct Job {
  int row = kNoRow;
  int source, destination;
  int entries;  // negative for a state from before the checkpoint
};

__device__ Job job_of(const WriteOut& work, int layer, int sequence) {
  if (sequence >= work.sequences) return {};
  const auto usable = [&](int slot) {
    return slot >= 0 && slot < work.pool_slots && slot != work.null_slot;
  };
  const int row = row_of(work.log.rows, sequence);
  const int source = work.slots ? load_index(work.slots.at(layer, sequence)) : sequence;
  const int destination =
      work.destinations ? load_index(work.destinations.at(layer, sequence)) : source;
  const int rewind = work.rewind ? max(load_index(work.rewind.at(sequence)), 0) : 0;
  if (row == kNoRow || !usable(source) || !usable(destination)) return {};
  const int length = length_within(work.log.rows.cursors[row].committed.length, work.log);
  if (work.destinations ? destination == source : length == 0) return {};
  return {row, source, destination, max(length - rewind, -1)};
}

// Grid: (members of a key head, key heads, layers times blocks of the key). Few sequences have work
// in a step, so every CTA looks through them all, where a CTA for each would mostly be launched for
// nothing.
template <typename State, bool PerChannel>
__global__ void __launch_bounds__(kThreads, 2)
    write_out_kernel(const __grid_constant__ WriteOut work) {
  __shared__ StagedVectors keys, updates;
  __shared__ Weights<PerChannel> weights;
  __shared__ struct {
    int row, source, destination, entries;
  } jobs[kThreads];
  __shared__ unsigned busy[kWarps];
  const Heads heads = work.heads;
  const int member = blockIdx.x, key_head = blockIdx.y, warp = warp_index();
  const int layer = blockIdx.z % work.layers, channel = blockIdx.z / work.layers * kBlockChannels;
  const int head = key_head * heads.group + member;
  const bool has_tile = warp * kTileColumns < heads.value_dim;

  for (int first = 0; first < work.sequences; first += kThreads) {
    const Job own = job_of(work, layer, first + threadIdx.x);
    const unsigned found = __ballot_sync(kAllLanes, own.row != kNoRow);
    if (own.row != kNoRow) jobs[threadIdx.x] = {own.row, own.source, own.destination, own.entries};
    if (threadIdx.x % kWarpSize == 0) busy[warp] = found;
    __syncthreads();

    for (int finder = 0; finder < kWarps; ++finder) {
      for (unsigned left = busy[finder]; left; left &= left - 1) {
        const auto job = jobs[finder * kWarpSize + __ffs(left) - 1];
        const HeadLog log(work.log, heads, layer * work.log.rows.count + job.row, key_head, member);
        Tile<State> source(work.pools[layer].at(job.source, head), heads.key_dim, warp, channel);
        const Tile<State> target(work.pools[layer].at(job.destination, head), heads.key_dim, warp,
                                 channel);
        keys.copy(log.key(0), heads.key_dim, job.entries, channel);
        updates.copy(log.update(0), heads.value_dim, job.entries);
        if (warp == 0) {
          typename Weights<PerChannel>::Weigher weigher;
          weigher.fetch(log, job.entries);
          weigher.stage(weights);
        }
        if (has_tile) source.fetch();
        ptx::wait_for_copies();
        __syncthreads();
        if (has_tile) {
          const Folder fold(keys, updates, weights, warp);
          const float nan = not_a_number();
          const Chunk lost = {{{nan, nan, nan, nan}, {nan, nan, nan, nan}}};
          const uint3 name =
              make_uint3(head * kWarps + warp, job.destination, work.first_layer + layer);
          source.for_each_chunk([&](int i) {
            target.store(i, job.entries < 0 ? lost : fold(source.chunk(i), i), work.rounding, name);
          });
        }
        __syncthreads();
      }
    }
    __syncthreads();
  }
}

__global__ void clear_kernel(const __grid_constant__ WriteOut work) {
  const Job job = job_of(work, 0, blockIdx.x * kThreads + threadIdx.x);
  if (job.row != kNoRow) work.log.rows.cursors[job.row] = {};
}

}  // namespace

cudaError_t run_commit(const Rows& rows, const View<1>& accepted, int sequences,
                       cudaStream_t stream) {
  return launch(commit_kernel, {ceil_div(sequences, kThreads), kThreads}, stream, rows, accepted,
                sequences);
}

cudaError_t run_write_out(const WriteOut& work, cudaStream_t stream) {
  const int blocks = ceil_div(work.heads.key_dim, kBlockChannels);
  const dim3 grid(work.heads.group, work.heads.key_heads, work.layers * blocks);
  return with_float_type(work.pools[0].dtype, [&]<typename State>() {
    return launch(work.per_channel ? write_out_kernel<State, true> : write_out_kernel<State, false>,
                  {grid, kThreads}, stream, work);
  });
}

cudaError_t run_clear(const WriteOut& work, cudaStream_t stream) {
  return launch(clear_kernel, {ceil_div(work.sequences, kThreads), kThreads}, stream, work);
}

}  // namespace ebbtide::log
