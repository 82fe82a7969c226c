// One decode or verify step of a layer in one launch: conv, gates, delta rule and gated RMSNorm.
//
// Grid: (cluster, key heads, sequences). Two things tie a cluster's CTAs together:
//  - Value heads share their key head's q and k, whose conv history is updated in place. So each
//    such channel is convolved by one CTA alone, which sends the result to the others.
//  - The norm spans a head. CTAs that split one send their columns to the first of them.
// Without clusters, one CTA does all of a key head's work.
#pragma once

#include "common/launch.cuh"
#include "delta/conv.cuh"
#include "delta/specialisation.h"
#include "delta/staging.cuh"

namespace ebbtide::delta {

template <typename Tile, HeadSizes Sizes>
struct StepShared {
  typename Tile::Keys keys[kStagedTokens];
  typename Tile::Gates gates[kStagedItems];
  // v, which the recurrence replaces with o.
  alignas(16) float values[kStagedItems][Sizes.value_dim];
  // The norm's weight times the activated z, for each block of each item.
  float4 out_gate[kStagedItems * Sizes.column_blocks()][kWarpSize];
  char* destination[kStagedTokens];  // slot for the state after each token, or null
  ptx::ClusterMbarrier keys_barrier;
  ptx::ClusterMbarrier out_barrier;
};

// `Sizes` are the largest that the kernel takes. The general kernel for wide heads pads shorter
// keys with zeros, and the others have a tile of the keys' own size.
template <typename StateTile, bool Specialised, HeadSizes Sizes>
struct StepCta {
  using Tile = StateTile;
  using Shared = StepShared<Tile, Sizes>;
  static constexpr bool kSpecialised = Specialised;
  static constexpr int kKeyDim = Tile::kKeyDim, kValueDim = Sizes.value_dim;
  static constexpr int kKeyBlocks = Sizes.key_blocks(), kColumnBlocks = Sizes.column_blocks();
  static constexpr bool kWide = Sizes.wide();
  static constexpr bool kPadded = kWide && !Specialised;
  static constexpr int kThreads = kMaxWarps * kWarpSize;
  // Channels that a thread convolves in a pass. Tiles of many columns are used with small clusters,
  // where each CTA has more channels.
  static constexpr int kConvChannels = Tile::kColumns <= 4                     ? 1
                                       : Specialised && Tile::kStateBytes == 2 ? 3
                                                                               : 2;
  static constexpr int kCtasPerSm =
      !kWide && Tile::kColumns <= 4 && Tile::kGateChannels == 1 ? 3 : 2;

  static_assert(kKeyDim <= Sizes.key_dim, "a warp's sends must cover half of q | k");
  static_assert(kValueDim / 2 <= kBlockWidth, "a warp must send its part of a head at once");
  static_assert(Tile::kAdjacentChannels >= 4,
                "a send moves four channels that are staged together");
  static_assert(sizeof(Shared) <= kPortableSharedBytes);

  const Params& p;
  const Conv& conv;
  const Norm& norm;
  const StepPlan& plan;
  Shared& shared;
  const Sequence sequence;
  const int warp;
  const int part;  // which of the CTAs that split a head

  // The round's value heads, as members of the key head.
  int first_member;
  int members;

  __device__ static int rank() { return blockIdx.x; }
  __device__ static int key_head() { return blockIdx.y; }
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int key_dim(const Params& p) { return kPadded ? p.key_dim : kKeyDim; }
  __device__ int first_column() const { return part * plan.columns; }
  __device__ int items() const { return members * sequence.length; }
  __device__ int first_key() const { return rank() * plan.key_share; }
  __device__ int own_keys() const {
    return max(0, min(plan.key_share, 2 * key_dim(p) - first_key()));
  }

  // Divides in float, which is exact for such small numbers and takes far fewer instructions than
  // an integer division.
  __device__ static int quotient(int dividend, int divisor) {
    return __float2int_rz(__fdividef(dividend + 0.5f, divisor));
  }

  // A column's `index` runs through all of the round's heads. For narrow heads, plan.columns is a
  // power of two.
  __device__ int round_columns() const { return members * plan.columns; }
  __device__ int head_of(int index) const {
    return kWide ? quotient(index, plan.columns) : index >> (31 - __clz(plan.columns));
  }
  __device__ int column_of(int index) const {
    return first_column() +
           (kWide ? index - head_of(index) * plan.columns : index & (plan.columns - 1));
  }
  __device__ int64_t offset_in_slot(int index) const {
    const uint32_t head = key_head() * p.group + first_member + head_of(index);
    return head * p.state.stride[1] + column_of(index) * (key_dim(p) * Tile::kStateBytes);
  }

  __device__ int head_of_item(int item) const { return quotient(item, sequence.length); }

  // An item's token and member.
  __device__ int2 locate(int item) const {
    const int head = head_of_item(item);
    return {sequence.first_token + item - head * sequence.length, first_member + head};
  }

  __device__ void fetch(Tile& tile, int index) const {
    if (index < round_columns()) {
      tile.fetch(p.state.at(sequence.start_slot) + offset_in_slot(index), key_dim(p));
    }
  }

  __device__ void prefetch(int index) const {
    if (index < round_columns()) {
      Tile::prefetch(p.state.at(sequence.start_slot) + offset_in_slot(index), key_dim(p));
    }
  }

  // Where a channel of q | k is staged.
  __device__ static int key_position(const Params& p, unsigned key) {
    if (kPadded && key >= key_dim(p)) key += kKeyDim - key_dim(p);
    return key / kKeyDim * kKeyDim + Tile::position_of(key % kKeyDim);
  }

  // The round convolves `keys` channels of q | k, then its columns of v. `index` counts both.
  __device__ void fetch_conv(ConvChannel& channel, int index, int keys) const {
    const int column = index - keys;
    channel.fetch(conv_step(p), conv, sequence,
                  index < keys
                      ? key_input<kWide>(p, key_dim(p), sequence, key_head(), first_key() + index)
                      : value_input(p, key_dim(p), sequence, key_head(),
                                    first_member + head_of(column), column_of(column)));
  }

  __device__ void run_conv(ConvChannel& channel, int index, int keys) const {
    const int column = index - keys;
    float* staged = index < keys
                        ? &shared.keys[0].qk[key_position(p, first_key() + index)]
                        : &shared.values[head_of(column) * sequence.length][column_of(column)];
    const int stride = index < keys ? sizeof(typename Tile::Keys) / sizeof(float) : kValueDim;
    channel.run(conv_step(p), conv, sequence.length, staged, stride);
  }

  // Stages the round's inputs. A pass issues all of its loads before it uses one, so it waits for
  // memory once; released models need a single pass. To spread the loads, the conv takes threads
  // from the first up, the gates from the last down, and the destinations from the middle.
  //
  // The first tile is only prefetched: its loads would share a scoreboard with the inputs', and
  // stall the conv until the state had arrived.
  __device__ void stage(int keys) const {
    const int conv_count = keys + round_columns(), gate_count = items() * Tile::kGateChannels;
    const int out_gate_count = part == 0 ? items() * kColumnBlocks : 0;
    // All of a warp's out gates are in the same block of their items.
    const int column = warp % kColumnBlocks * kBlockWidth + lane() * 4;
    const int from_last = kThreads - 1 - threadIdx.x;
#pragma unroll 1
    for (int pass = 0;; ++pass) {
      const int first_conv = pass * kConvChannels * kThreads + threadIdx.x;
      const unsigned gate_index = pass * kThreads + from_last;
      const int gate_item = gate_index / Tile::kGateChannels;
      const int gate_channel = gate_index % Tile::kGateChannels;
      const int out_block = pass * kMaxWarps + (2 * kMaxWarps - 2 - warp) % kMaxWarps;
      const bool has_gate = gate_index < gate_count;
      const bool has_out_gate = out_block < out_gate_count && column < p.value_dim;

      ConvChannel channels[kConvChannels];
      GateChannel<Tile> gate;
      OutGate out_gate;
#pragma unroll
      for (int i = 0, index = first_conv; i < kConvChannels; ++i, index += kThreads) {
        if (index < conv_count) fetch_conv(channels[i], index, keys);
      }
      if (has_gate) {
        const auto [token, member] = locate(gate_item);
        // The padding's zeros need a finite decay, so it gets the last channel's.
        gate.fetch(p, token, key_head(), member,
                   kPadded ? min(gate_channel, key_dim(p) - 1) : gate_channel);
      }
      if (has_out_gate) {
        const auto [token, member] = locate(out_block / kColumnBlocks);
        out_gate.fetch(p, norm, norm.z.at(token, key_head(), member, column), column);
      }
      if (pass == 0) prefetch(warp * Tile::kColumns);

#pragma unroll
      for (int i = 0, index = first_conv; i < kConvChannels; ++i, index += kThreads) {
        if (index < conv_count) run_conv(channels[i], index, keys);
      }
      if (has_gate) gate.stage(shared.gates[gate_item], p.gates, gate_channel);
      if (has_out_gate) shared.out_gate[out_block][lane()] = out_gate.value(p, norm);

      const int done = (pass + 1) * kThreads;
      if (done * kConvChannels >= conv_count && done >= gate_count &&
          done >= out_gate_count * kWarpSize) {
        break;
      }
    }
    if (const unsigned t = threadIdx.x - kThreads / 2; t < sequence.length) {
      shared.destination[t] = pool_destination(p, sequence, t);
    }
  }

  // Sends this CTA's channels of q | k to the cluster's other CTAs, and waits for theirs. A warp
  // sends to one peer at a time, four channels to a lane.
  __device__ void exchange_keys() const {
#pragma unroll 1
    for (int peer = warp; peer < plan.cluster; peer += kMaxWarps) {
#pragma unroll
      for (int block = 0; block < kKeyBlocks; ++block) {
        const int key = block * kBlockWidth + lane() * 4;
        if (peer == rank() || key >= own_keys()) continue;
#pragma unroll 1
        for (int t = 0; t < sequence.length; ++t) {
          shared.keys_barrier.send(&shared.keys[t].qk[key_position(p, first_key() + key)], peer);
        }
      }
    }
    shared.keys_barrier.wait();
  }

  // One warp fills the padding of a token's q and k with zeros.
  __device__ void pad_keys(int t) const {
#pragma unroll 1
    for (int channel = key_dim(p) + lane(); channel < kKeyDim; channel += kWarpSize) {
      float* q = &shared.keys[t].qk[Tile::position_of(channel)];
      q[0] = q[kKeyDim] = 0.f;
    }
    __syncwarp();
  }

  __device__ void stage_key_norms() const {
#pragma unroll 1
    for (int t = warp; t < sequence.length; t += kMaxWarps) {
      if constexpr (kPadded) pad_keys(t);
      KeySums sums;
#pragma unroll
      for (int i = 0; i < kKeyDim; i += kWarpSize) {
        if (i + lane() < kKeyDim) {
          sums.add(shared.keys[t].qk[i + lane()], shared.keys[t].qk[kKeyDim + i + lane()]);
        }
      }
      sums.stage(shared.keys[t], p);
    }
  }

  // Runs every token over each of the warp's tiles, with the next tile's loads in flight.
  __device__ void run_recurrence(Tile& next) const {
    const int stride = kMaxWarps * Tile::kColumns;
#pragma unroll 1
    for (int index = warp * Tile::kColumns; index < round_columns(); index += stride) {
      Tile tile = next;
      tile.widen_fetched();
      fetch(next, index + stride);
      const int first_item = head_of(index) * sequence.length, column = column_of(index);
      const int64_t offset = offset_in_slot(index);
#pragma unroll 1
      for (int t = 0; t < sequence.length; ++t) {
        const int item = first_item + t;
        const float output =
            tile.step(shared.keys[t], shared.gates[item], &shared.values[item][column]);
        if (char* destination = shared.destination[t]) tile.store(destination + offset, key_dim(p));
        __syncwarp();  // every lane has read its v
        if (Tile::has_output()) shared.values[item][column + Tile::output_column()] = output;
      }
    }
  }

  __device__ void send_outputs() const {
    if (lane() * 4 >= plan.columns) return;
#pragma unroll 1
    for (int t = warp; t < sequence.length; t += kMaxWarps) {
      shared.out_barrier.send(&shared.values[t][first_column() + lane() * 4], rank() - part);
    }
  }

  __device__ void write_outputs(bool split) const {
#pragma unroll 1
    for (int item = warp; item < items(); item += kMaxWarps) {
      const auto [token, member] = locate(item);
      char* out = p.out.at(token, key_head(), member, lane() * 4);
      if (split) shared.out_barrier.wait();
      if constexpr (kWide) {
        write_normed(out, p, norm, shared.values[item],
                     {shared.out_gate[2 * item][lane()], shared.out_gate[2 * item + 1][lane()]});
      } else {
        write_normed(out, p, norm, shared.values[item], shared.out_gate[item][lane()]);
      }
    }
  }
};

template <typename Cta>
__global__ void __launch_bounds__(Cta::kThreads, Cta::kCtasPerSm)
    step_kernel(Params p, Conv conv, Norm norm, const StepPlan plan) {
  using Tile = typename Cta::Tile;
  using Shared = typename Cta::Shared;
  constexpr bool kSpecialised = Cta::kSpecialised;
  p.gates.per_channel = Tile::kGateChannels > 1;
  if constexpr (kSpecialised) specialise(p, conv, norm, HeadSizes{Cta::kKeyDim, Cta::kValueDim});
  // Wide heads may need more than the limit on static shared memory.
  __shared__ std::conditional_t<Cta::kWide, char, Shared> fixed;
  Shared& shared = Cta::kWide ? dynamic_shared<Shared>() : reinterpret_cast<Shared&>(fixed);
  constexpr bool kHasClusters = arch_for(kCompiledCompute).max_cluster > 1;
  const bool clustered = kHasClusters && plan.cluster > 1;
  const bool split = kHasClusters && plan.splits > 1;

  if (clustered) {
    if (threadIdx.x == 0) {
      shared.keys_barrier.init();
      shared.out_barrier.init();
    }
    ptx::cluster_arrive_relaxed();
  }
  const int warp = warp_index();
  const int part = blockIdx.x & (plan.splits - 1);
  const int begin_member = (blockIdx.x >> (31 - __clz(plan.splits))) * plan.heads;
  const int end_member = begin_member + plan.heads;

  const Sequence sequence = load_sequence(p.routing, blockIdx.z);
  if (clustered) ptx::cluster_wait();
  Cta cta{p, conv, norm, plan, shared, sequence, warp, part};

  // The whole cluster takes these exits together.
  if (sequence.length == 0) return;
  if (sequence.start_slot == kNoSlot || sequence.first_slot == kNoSlot ||
      sequence.length > p.routing.max_length) {
#pragma unroll 1
    for (int member = begin_member; member < end_member; ++member) {
      fill_skipped(p, sequence, cta.key_head(), member, cta.first_column(), plan.columns);
    }
    return;
  }

  // A CTA waits for every byte that it is sent, so it never exits while a peer is writing to it.
  if (clustered && threadIdx.x == 0) {
    const int bytes_per_channel = sequence.length * sizeof(float);
    shared.keys_barrier.expect_bytes((2 * cta.key_dim(p) - cta.own_keys()) * bytes_per_channel);
    if (split && part == 0) {
      shared.out_barrier.expect_bytes((p.value_dim - plan.columns) * bytes_per_channel);
    }
  }

  const int heads_per_round = kSpecialised ? plan.heads : cta.head_of_item(kStagedItems);
#pragma unroll 1
  for (int member = begin_member;; member += heads_per_round) {
    const bool first_round = member == begin_member;
    cta.first_member = member;
    cta.members = kSpecialised ? plan.heads : min(heads_per_round, end_member - member);

    cta.stage(first_round ? cta.own_keys() : 0);
    Tile tile;
    cta.fetch(tile, warp * Tile::kColumns);
    __syncthreads();
    if (first_round) {
      if (clustered) cta.exchange_keys();
      cta.stage_key_norms();
      __syncthreads();
    }

    cta.run_recurrence(tile);
    __syncthreads();
    if (part == 0) {
      cta.write_outputs(split);
    } else {
      cta.send_outputs();
    }
    if (kSpecialised || member + cta.members == end_member) return;
    __syncthreads();
  }
}

template <typename Tile, bool Specialised, HeadSizes Sizes = HeadSizes{}>
cudaError_t launch_step(const Params& p, const Conv& conv, const Norm& norm, const StepPlan& plan,
                        cudaStream_t stream) {
  const dim3 grid(plan.cluster, p.key_heads, p.routing.sequences);
  const size_t dynamic_bytes = Sizes.wide() ? sizeof(StepShared<Tile, Sizes>) : 0;
  return launch(step_kernel<StepCta<Tile, Specialised, Sizes>>,
                {grid, kMaxWarps * kWarpSize, plan.cluster, dynamic_bytes}, stream, p, conv, norm,
                plan);
}

}  // namespace ebbtide::delta
