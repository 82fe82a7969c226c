#include "common/launch.cuh"
#include "state_log/entries.cuh"
#include "state_log/kernels.h"
#include "state_log/planes.cuh"

namespace ebbtide::log {
namespace {

// Moves each cursor past the step's accepted entries. Sequences that start a log in the same step
// would all write back together, so each cuts its first log short by its rank among those in its
// warp. One that starts alone has rank 0 and cuts nothing, whichever row it has.
__global__ void commit_kernel(const Rows rows, const View<1> accepted, const int sequences) {
  const int sequence = blockIdx.x * kThreads + threadIdx.x;
  const int row = sequence < sequences ? row_of(rows, sequence) : kNoRow;
  const auto [committed, pending] = row == kNoRow ? Cursor{} : rows.cursor(row);
  const bool starts = pending.count > 0 && committed.length <= 0;
  const unsigned earlier_lanes = (1u << threadIdx.x % kWarpSize) - 1;
  const int rank = __popc(__ballot_sync(kAllLanes, starts) & earlier_lanes);
  if (pending.count <= 0) return;
  const int wanted = accepted ? load_index(accepted.at(sequence)) : pending.count;
  const int kept = min(max(wanted, 1), pending.count);
  // Reversing the rank's bits keeps neighbouring ranks' cuts apart in a log of small capacity too.
  static_assert(kMaxEntries == 1 << 4);
  const int cut = __brev(rank) >> 28;
  Cursor::Committed next{kept, starts ? cut : 0};
  if (!starts && !pending.folded_layers) next = {committed.length + kept, committed.cut};
  rows.cursor(row) = {next, {}};
}

// A sequence's work in one layer. There is none if `row` is kNoRow.
struct Job {
  int row = kNoRow;
  int source, destination;
  int entries;  // negative if the wanted state precedes the checkpoint, which gives NaN
};

__device__ bool is_slot(const WriteOut& work, int slot) {
  return slot >= 0 && slot < work.pool_slots && slot != work.null_slot;
}

// A job for WriteOut's `last` mode. Each sequence has two: its tracked state, and then the state
// that replaces its checkpoint.
__device__ Job fold_of(const WriteOut& work, int layer, int sequence, bool tracks) {
  if (sequence >= work.sequences || (tracks && !work.destinations)) return {};
  const int source = load_index(work.slots.at(layer, sequence));
  const int destination = tracks ? load_index(work.destinations.at(layer, sequence)) : source;
  const int last = load_index(tracks ? work.tracked.at(sequence) : work.last.at(sequence));
  if (last < 0 || !is_slot(work, source) || !is_slot(work, destination)) return {};
  if (tracks && destination == source) return {};
  return {sequence, source, destination, min(last, work.log.capacity - 1) + 1};
}

__device__ int source_of(const WriteOut& work, int layer, int sequence) {
  return work.slots ? load_index(work.slots.at(layer, sequence)) : sequence;
}

// The exponents of a head's columns, in a log that splits its checkpoints.
__device__ uint8_t* exponents_of(const WriteOut& work, int layer, int row, int head) {
  const auto [key_heads, group, key_dim, value_dim] = work.heads;
  return work.log.exponents_of(row, (layer * key_heads * group + head) * value_dim);
}

__device__ Job job_of(const WriteOut& work, int layer, int head, int sequence) {
  if (sequence >= work.sequences) return {};
  const int row = row_of(work.log.rows, sequence), source = source_of(work, layer, sequence);
  const int destination =
      work.destinations ? load_index(work.destinations.at(layer, sequence)) : source;
  const int rewind = work.rewind ? max(load_index(work.rewind.at(sequence)), 0) : 0;
  if (row == kNoRow || !is_slot(work, source) || !is_slot(work, destination)) return {};
  const auto [committed, pending] = work.log.rows.cursor(row);
  const bool is_folded = work.log.layer + layer < pending.folded_layers;
  const int length = is_folded ? 0 : length_within(committed.length, work.log);
  const auto is_split = [&] { return work.log.exponents && *exponents_of(work, layer, row, head); };
  if (work.destinations ? destination == source : length == 0 && !is_split()) return {};
  return {row, source, destination, max(length - rewind, -1)};
}

// Grid: (members of a key head times shares, key heads, layers times blocks of the state). Often
// few sequences have work, so each CTA searches a share of them. With a CTA for each sequence, most
// would be launched for nothing.
template <typename State, bool PerChannel, int ColumnBlocks>
__global__ void __launch_bounds__(kThreads, 2)
    write_out_kernel(const __grid_constant__ WriteOut work, const int shares) {
  __shared__ StagedVectors keys, updates;
  __shared__ Weights<PerChannel> weights;
  __shared__ struct {
    int row, source, destination, entries;
  } jobs[kThreads];
  __shared__ unsigned busy[kWarps];
  const Heads heads = work.heads;
  const int member = blockIdx.x % heads.group, share = blockIdx.x / heads.group;
  const int key_head = blockIdx.y, warp = warp_index();
  const int layer = blockIdx.z % work.layers;
  const unsigned block = blockIdx.z / work.layers;
  const int channel = block / ColumnBlocks * kBlockChannels, column_block = block % ColumnBlocks;
  const int head = key_head * heads.group + member, tile = column_block * kWarps + warp;
  const bool has_tile = tile * kTileColumns < heads.value_dim;

  // Jobs run in the order of the threads that find them.
  const int stride = (work.last ? kThreads / 2 : kThreads) * shares;
  for (int first = share; first < work.sequences; first += stride) {
    const Job own =
        work.last ? fold_of(work, layer, first + threadIdx.x / 2 * shares, threadIdx.x % 2 == 0)
                  : job_of(work, layer, head, first + threadIdx.x * shares);
    const unsigned found = __ballot_sync(kAllLanes, own.row != kNoRow);
    if (own.row != kNoRow) jobs[threadIdx.x] = {own.row, own.source, own.destination, own.entries};
    if (threadIdx.x % kWarpSize == 0) busy[warp] = found;
    __syncthreads();

    for (int finder = 0; finder < kWarps; ++finder) {
      for (unsigned left = busy[finder]; left; left &= left - 1) {
        const auto job = jobs[finder * kWarpSize + __ffs(left) - 1];
        const HeadLog log(work.log, heads, layer * work.log.rows.count + job.row, key_head, member);
        Tile<State> source(work.pools[layer].at(job.source, head), heads.key_dim, tile, channel);
        const Tile<State> target(work.pools[layer].at(job.destination, head), heads.key_dim, tile,
                                 channel);
        keys.copy(log.key(0), heads.key_dim, job.entries, channel);
        updates.copy(log.update(0), heads.value_dim, job.entries, column_block * kBlockColumns);
        if (PerChannel || warp == 0) {
          typename Weights<PerChannel>::WeightLoader weight_loader;
          weight_loader.fetch(log, job.entries);
          weight_loader.stage(weights);
        }
        uint8_t* exponents = nullptr;
        if constexpr (std::is_same_v<State, float>) {
          if (has_tile && work.log.exponents) {
            exponents = exponents_of(work, layer, job.row, head) + tile * kTileColumns;
          }
          if (has_tile) fetch_plain_or_split(source, exponents);
        } else if (has_tile) {
          source.fetch();
        }
        ptx::wait_for_copies();
        __syncthreads();
        if (has_tile) {
          const Fold fold(keys, updates, weights, warp);
          const float nan = not_a_number();
          const Fragment invalid = {{{nan, nan, nan, nan}, {nan, nan, nan, nan}}};
          const uint3 rng_id = make_uint3(head * ColumnBlocks * kWarps + tile, job.destination,
                                          work.log.layer + layer);
          source.for_each_fragment([&](int i) {
            target.store(i, job.entries < 0 ? invalid : fold(source.fragment(i), i), work.rounding,
                         rng_id);
          });
          if (exponents && !work.destinations) mark_plain(exponents);
        }
        __syncthreads();
      }
    }
    __syncthreads();
  }
}

// Moves `count` entries from `first` on to the front, in each layer and head of a row. An entry has
// `words` words, and a thread takes the same word of them all.
__device__ void move_to_front(const WriteOut& work, void* array, int heads, int words, int row,
                              int first, int count) {
  const Log& log = work.log;
  for (int64_t i = threadIdx.x; i < int64_t{work.layers} * heads * words; i += kThreads) {
    const int64_t layer = i / words / heads, head = i / words % heads;
    uint32_t* word = static_cast<uint32_t*>(array) + i % words +
                     ((layer * log.rows.count + row) * heads + head) * log.capacity * words;
    for (int entry = 0; entry < count; ++entry) word[entry * words] = word[(first + entry) * words];
  }
}

// Empties a sequence's log, with one CTA for each. The entries of a step that awaits its commit
// stay, and move to the front.
__global__ void clear_kernel(const __grid_constant__ WriteOut work) {
  const Log& log = work.log;
  const int row = row_of(log.rows, blockIdx.x);
  if (row == kNoRow || !is_slot(work, source_of(work, 0, blockIdx.x))) return;
  const auto [committed, pending] = log.rows.cursor(row);
  const int first = pending.folded_layers ? 0 : length_within(committed.length, log);
  if (const int count = min(pending.count, log.capacity - first); first > 0 && count > 0) {
    const auto [key_heads, group, key_dim, value_dim] = work.heads;
    const auto move = [&](void* array, int heads, int words) {
      move_to_front(work, array, heads, words, row, first, count);
    };
    move(log.keys, key_heads, key_dim / 2);
    move(log.updates, key_heads * group, value_dim / 2);
    move(log.scales, key_heads * group, 1);
    move(log.decays, key_heads * group, work.per_channel ? key_dim : 1);
  }
  __syncthreads();
  if (threadIdx.x == 0) log.rows.cursor(row) = {{}, {0, pending.count}};
}

}  // namespace

cudaError_t run_commit(const Rows& rows, const View<1>& accepted, int sequences,
                       cudaStream_t stream) {
  return launch(commit_kernel, {ceil_div(sequences, kThreads), kThreads}, stream, rows, accepted,
                sequences);
}

cudaError_t run_write_out(const WriteOut& work, const Device& device, cudaStream_t stream) {
  const int column_blocks = ceil_div(work.heads.value_dim, kBlockColumns);
  const int blocks = ceil_div(work.heads.key_dim, kBlockChannels) * column_blocks;
  dim3 grid(work.heads.group, work.heads.key_heads, work.layers * blocks);
  // A copy to `destinations` usually concerns few sequences, so it gets one share. The other modes
  // may have work for every sequence, and get enough waves of CTAs to keep the tail short.
  constexpr int kWaves = 8;
  const int64_t wanted = work.last || !work.destinations ? kWaves * 2 * device.multiprocessors : 0;
  const int shares =
      std::clamp<int64_t>(wanted / (int64_t{grid.x} * grid.y * grid.z), 1, work.sequences);
  grid.x *= shares;
  const auto run = [&]<typename State, int ColumnBlocks>() {
    return launch(work.per_channel ? write_out_kernel<State, true, ColumnBlocks>
                                   : write_out_kernel<State, false, ColumnBlocks>,
                  {grid, kThreads}, stream, work, shares);
  };
  return with_float_type(work.pools[0].dtype, [&]<typename State>() {
    return column_blocks == 1 ? run.template operator()<State, 1>()
                              : run.template operator()<State, kMaxValueDim / kBlockColumns>();
  });
}

cudaError_t run_clear(const WriteOut& work, cudaStream_t stream) {
  return launch(clear_kernel, {dim3(work.sequences), kThreads}, stream, work);
}

}  // namespace ebbtide::log
