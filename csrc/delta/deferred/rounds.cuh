// A CTA of the deferred step that has one team of warps, and holds the state in registers.
//
// It takes its value heads in rounds. The heads of a round share the staging of q, k and the logged
// keys, and a cluster shares the conv of q and k as in the fused step.
#pragma once

#include "delta/conv.cuh"
#include "delta/deferred/cta.cuh"

namespace ebbtide::delta {

template <typename State, bool PerChannel, DeferredShape Shape>
struct CtaInRounds : DeferredCta<State, PerChannel, Shape> {
  using Base = DeferredCta<State, PerChannel, Shape>;
  using Base::key_head, Base::lane, Base::items, Base::token_of, Base::member_of, Base::has_tile,
      Base::tile_of, Base::log_of, Base::key_at, Base::copy_logged_updates;
  using Base::kWide, Base::kKeyBlocks, Base::kThreads, Base::kWarps, Base::kHeads,
      Base::kGateChannels;
  using Base::p, Base::conv, Base::norm, Base::log, Base::shared, Base::sequence, Base::row,
      Base::logged, Base::warp, Base::first_member;
  using typename Base::Shared, typename Base::Tile;

  static constexpr DeferredShape kShape = Shape;
  static constexpr int kHeadBytes = Shared::kKeyDim * Shared::kValueDim * sizeof(State);
  static constexpr int kConvChannels =
      ceil_div(2 * Shared::kKeyDim + kHeads * Shared::kValueDim, kThreads);
  static_assert(!Shape.in_teams());

  const DeferredPlan& plan;

  __device__ static int rank() { return blockIdx.x; }
  __device__ int first_key() const { return rank() * plan.key_share; }
  __device__ int own_keys() const { return min(plan.key_share, 2 * p.key_dim - first_key()); }

  // Convolves `keys` channels of q | k and the heads' v, and stages the gates and the log. All
  // loads are issued before one is used. The first head's state is requested after them, so that it
  // doesn't delay them.
  __device__ void stage(int keys) const {
#pragma unroll
    for (int i = 0; i < kKeyBlocks; ++i) {
      shared.logged_keys[i].copy(log_of(0).key(0), p.key_dim, logged, i * kBlockWidth);
    }
#pragma unroll
    for (int i = 0; i < Shared::kUpdateBlocks; ++i) {
      copy_logged_updates(i, 0);
    }

    // To spread the loads, the conv takes threads from the first up and the gates from the last
    // down. The log's weights take the warps below the last, or all warps for KDA.
    const unsigned weights_head = PerChannel ? 0 : kWarps - 2 - warp;
    typename log::Weights<PerChannel>::WeightLoader weight_loader;
    if (weights_head < kHeads) weight_loader.fetch(log_of(weights_head), logged);

    GateChannel<PlainGates<PerChannel>> gate;
    unsigned gate_index = kThreads - 1 - threadIdx.x;
    const auto fetch_gate = [&] {
      const unsigned item = gate_index / kGateChannels, channel = gate_index % kGateChannels;
      const bool has_gate = item < items() && channel < p.key_dim;
      if (has_gate) gate.fetch(p, token_of(item), key_head(), member_of(item), channel);
      return has_gate;
    };
    bool has_gate = fetch_gate();

    OutGate out_gate;
    unsigned out_item = warp;
    const auto next_out_gate = [&] {
      const bool has_gate = out_item < items() && lane() * 4 < p.value_dim;
      if (has_gate) {
        const char* z = norm.z.at(token_of(out_item), key_head(), member_of(out_item), lane() * 4);
        out_gate.fetch(p, norm, z, lane() * 4);
      }
      return has_gate;
    };
    bool has_out_gate = Shared::kStagesOutGates && next_out_gate();

    ConvChannel channels[kConvChannels];
    const int conv_count = keys + kHeads * p.value_dim;
    const auto head_of = [&](unsigned column) { return kHeads > 1 ? column / p.value_dim : 0; };
    const auto within = [&](unsigned column) {
      return kWide ? column : column & (p.value_dim - 1);
    };
#pragma unroll
    for (int i = 0, index = threadIdx.x; i < kConvChannels; ++i, index += kThreads) {
      if (index >= conv_count) break;
      const int member = first_member + head_of(index - keys);
      const ConvInput input =
          index < keys
              ? key_input<kWide>(p, p.key_dim, sequence, key_head(), first_key() + index)
              : value_input(p, p.key_dim, sequence, key_head(), member, within(index - keys));
      channels[i].fetch(conv_step(p), conv, sequence, input);
      channels[i].use_scratch(log.conv_scratch, row, input.channel);
    }
    if constexpr (Shape.buffered()) {
      tile_of(0).copy_to(shared.tiles[warp], 0);
    } else if (has_tile()) {
      tile_of(0).prefetch();
    }

#pragma unroll
    for (int i = 0, index = threadIdx.x; i < kConvChannels; ++i, index += kThreads) {
      if (index >= conv_count) break;
      float* staged = index < keys ? key_at(0, first_key() + index)
                                   : &shared.values[head_of(index - keys)][within(index - keys)];
      const int bytes =
          index < keys ? sizeof(shared.vectors[0]) : kHeads * sizeof(shared.values[0]);
      channels[i].run(conv_step(p), conv, sequence.length, staged, bytes / sizeof(float));
    }
    if (weights_head < kHeads) weight_loader.stage(shared.weights[weights_head]);
#pragma unroll 1
    for (;; has_gate = fetch_gate()) {
      if (has_gate) {
        gate.stage(shared.gates[gate_index / kGateChannels], p.gates, gate_index % kGateChannels);
      }
      gate_index += kThreads;
      if (!PerChannel || gate_index >= items() * kGateChannels) break;
    }
    if constexpr (Shared::kStagesOutGates) {
#pragma unroll 1
      for (; has_out_gate; has_out_gate = Shared::kItems > kWarps && next_out_gate()) {
        shared.out_gate[out_item][lane()] = out_gate.value(p, norm);
        out_item += kWarps;
      }
    }
    ptx::wait_for_copies();
  }

  // Sends this CTA's channels of q | k to the cluster's other CTAs, and waits for theirs. Warp n
  // sends to CTA n, four channels to a lane. A peer sends only after it has staged the logged keys.
  __device__ void exchange_keys() const {
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
      const unsigned key = block * kBlockWidth + lane() * 4;
      if (warp < plan.cluster && warp != rank() && key < own_keys()) {
#pragma unroll 1
        for (int t = 0; t < sequence.length; ++t) {
          shared.keys_barrier.send(key_at(t, first_key() + key), warp);
        }
      }
    }
    shared.keys_barrier.wait();
  }

  // The round's first call holds the barrier that ends compute_key_dots() and
  // multiply_logged_keys(), as late as it can.
  __device__ void run_tile(const Tile& tile, int head, int block) const {
    this->for_each_four_tokens([&](int first) {
      const log::Products own = this->multiply_checkpoint(tile, head, block, first);
      if (head + block + first == 0) __syncthreads();
      this->solve(this->add_log(own, head, block, first), head, block, first);
    });
  }

  __device__ void write_back(const Tile& tile, int head, int block) const {
    this->for_each_key_block(tile, head, block, [&](const Tile& source, int key_block) {
      const auto fold = this->fold_for(head, block, key_block);
      const Tile target = tile_of(head, block, key_block);
      source.for_each_fragment([&](int i) {
        target.store(i, fold(source.fragment(i), i));
        // This keeps ptxas from loading all fragments' keys at once, which would spill.
        if constexpr (kWide) __syncwarp();
      });
    });
  }

  // Runs the round's narrow heads. A buffered kernel loads the next head's state while it computes
  // one.
  __device__ void run_heads(Tile& tile, bool writes_back) const {
#pragma unroll 1
    for (int head = 0; head < kHeads; ++head) {
      if constexpr (Shape.buffered()) {
        tile.take_from(shared.tiles[warp], head);
        if (head < kHeads - 1) tile_of(head + 1).copy_to(shared.tiles[warp], head + 1);
      }
      run_tile(tile, head, 0);
      if (writes_back && has_tile()) write_back(tile, head, 0);
    }
  }

  // Runs the round's one wide head.
  __device__ void run_wide_head(bool writes_back) const {
#pragma unroll 1
    for (int block = 0; block * kBlockWidth < p.value_dim; ++block) {
      if (block > 0) {
        __syncthreads();
        copy_logged_updates(0, block);
        ptx::wait_for_copies();
        __syncthreads();
      }
      // Every warp runs the first block, which holds a barrier.
      if (block > 0 && !has_tile(block)) break;
      Tile tile = tile_of(0, block);
      if (kKeyBlocks == 1 && has_tile(block)) tile.fetch();
      run_tile(tile, 0, block);
      if (writes_back && has_tile(block)) write_back(tile, 0, block);
    }
  }

  // Each warp takes whole items.
  __device__ void write_outputs() const {
#pragma unroll 1
    for (unsigned item = warp; item < items(); item += kWarps) {
      this->write_output(item, [&](int block) {
        if constexpr (Shared::kStagesOutGates) {
          return shared.out_gate[item][lane()];
        } else {
          return this->fetch_out_gate(item, block).value(p, norm);
        }
      });
    }
  }
};

}  // namespace ebbtide::delta
