// The phases of a CTA of the deferred step.
//
// Each warp multiplies its tile of the checkpoint by the tokens' k and q. What the log and the new
// tokens add to that needs only the dot products of their keys. A decay for each channel doesn't
// factor out of those, so KDA folds the log into the tile before it multiplies.
//
// A wide head has up to two blocks of columns and two of key channels. A warp takes a tile in each.
#pragma once

#include "delta/conv.cuh"
#include "delta/deferred/shared.cuh"
#include "delta/specialisation.h"
#include "delta/staging.cuh"

namespace ebbtide::delta {

template <typename State, bool PerChannel, DeferredShape Shape>
struct DeferredCta {
  using Shared = DeferredShared<State, PerChannel, Shape>;
  using Tile = log::Tile<State>;
  static constexpr DeferredShape kShape = Shape;
  static constexpr bool kWide = Shape.sizes.wide();
  static constexpr int kKeyBlocks = Shape.sizes.key_blocks(), kColumnBlocks = Shared::kColumnBlocks;
  static constexpr int kHeadBytes = Shared::kKeyDim * Shared::kValueDim * sizeof(State);
  static constexpr int kThreads = log::kThreads, kWarps = log::kWarps, kHeads = Shape.heads;
  static constexpr int kGateChannels = PlainGates<PerChannel>::kGateChannels;
  static constexpr int kTokensAtOnce = 4;  // their k and q fill an MMA's eight columns
  static constexpr int kConvChannels =
      ceil_div(2 * Shared::kKeyDim + kHeads * Shared::kValueDim, kThreads);
  // OLMo's heads are small in 16 bits, so it takes a third CTA to keep enough bytes in flight.
  static constexpr int kCtasPerSm = kWide && Shape.buffered() && sizeof(State) == 2 ? 3 : 2;

  static_assert(kBlockWidth == log::kBlockChannels && kBlockWidth == log::kBlockColumns);
  static_assert(Shape.tokens % kTokensAtOnce == 0 && Shape.tokens <= log::kMaxEntries);
  static_assert(Shape.specialised || !Shape.buffered(), "a buffer holds the widest tile");
  static_assert(kHeads == 1 || (Shape.buffered() && !PerChannel && !kWide));
  static_assert(kKeyBlocks == 1 || (!Shape.buffered() && !PerChannel));
  static_assert(kColumnBlocks == (kWide ? 2 : 1));
  static_assert(!kWide ||
                kCtasPerSm * (sizeof(Shared) + kReservedSharedBytes) <= kHopperSmSharedBytes);

  const Params& p;
  const Conv& conv;
  const Norm& norm;
  const log::Log& log;
  const DeferredPlan& plan;
  Shared& shared;
  const Sequence sequence;
  const int row, logged;  // the sequence's log row, and its committed entries
  const int warp;
  int first_member;  // the round's first value head, within the key head's group

  __device__ static int rank() { return blockIdx.x; }
  __device__ static int key_head() { return blockIdx.y; }
  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  __device__ unsigned items() const { return sequence.length * kHeads; }
  __device__ int token_of(unsigned item) const { return sequence.first_token + item / kHeads; }
  __device__ int member_of(unsigned item) const { return first_member + item % kHeads; }
  __device__ int first_key() const { return rank() * plan.key_share; }
  __device__ int own_keys() const { return min(plan.key_share, 2 * p.key_dim - first_key()); }
  __device__ int tile_index(int block) const { return block * kWarps + warp; }
  __device__ bool has_tile(int block = 0) const {
    return tile_index(block) * log::kTileColumns < p.value_dim;
  }

  __device__ Tile tile_of(int head, int block = 0, int key_block = 0) const {
    const int value_head = key_head() * p.group + first_member + head;
    return {p.state.at(sequence.first_slot, value_head), p.key_dim, tile_index(block),
            key_block * kBlockWidth};
  }

  __device__ log::HeadLog log_of(int head) const {
    return {
        log, {p.key_heads, p.group, p.key_dim, p.value_dim}, row, key_head(), first_member + head};
  }

  // A round has several heads or several blocks, never both.
  __device__ log::StagedVectors& logged_updates(int head, int block) const {
    return shared.logged_updates[Shared::kStagesAll ? head + block : 0];
  }

  __device__ void copy_logged_updates(int head, int block) const {
    logged_updates(head, block)
        .copy(log_of(head).update(0), p.value_dim, logged, block * kBlockWidth);
  }

  __device__ log::Fold<PerChannel> fold_for(int head, int block, int key_block = 0) const {
    return {shared.logged_keys[key_block], logged_updates(head, block), shared.weights[head], warp};
  }

  // Calls visit(tile, key block) for the warp's tiles in a block of columns. With one block of
  // keys, its tile is `held` in registers. Two wouldn't fit there, so each use loads them.
  template <typename Visit>
  __device__ void for_each_key_block(const Tile& held, int head, int block, Visit visit) const {
    if constexpr (kKeyBlocks == 1) {
      visit(held, 0);
    } else {
#pragma unroll 1
      for (int key_block = 0; key_block * kBlockWidth < p.key_dim; ++key_block) {
        Tile tile = tile_of(head, block, key_block);
        if (has_tile(block)) tile.fetch();
        visit(tile, key_block);
      }
    }
  }

  // Where a channel of q | k is staged.
  __device__ float* key_at(int t, int key) const {
    return key < p.key_dim ? &shared.vectors[t].q[key] : &shared.vectors[t].k[key - p.key_dim];
  }

  __device__ static float4 four_of(const float* vector, int size) {
    return lane() * 4 < size ? reinterpret_cast<const float4*>(vector)[lane()] : float4{};
  }

  // Adds the second block of channels, if there is one, to a lane's part of a dot product.
  __device__ static float with_second_block(const Params& p, float sum, const float* a,
                                            const float* b) {
    if constexpr (kKeyBlocks > 1) {
      const int size = max(p.key_dim - kBlockWidth, 0);
      sum += dot(four_of(a + kBlockWidth, size), four_of(b + kBlockWidth, size));
    }
    return sum;
  }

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
      copy_logged_updates(kWide ? 0 : i, kWide ? i : 0);
    }

    // To spread the loads, the conv takes threads from the first up and the gates from the last
    // down. The log's weights take the warps below the last.
    const unsigned weights_head = kWarps - 2 - warp;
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
    unsigned out_block = warp;  // counts through all items' blocks
    const auto fetch_out_gate = [&] {
      const unsigned item = out_block / kColumnBlocks;
      const unsigned first = out_block % kColumnBlocks * kBlockWidth;
      const bool has_gate = item < items() && first + lane() * 4 < p.value_dim;
      if (has_gate) {
        const char* z = norm.z.at(token_of(item), key_head(), member_of(item), first + lane() * 4);
        out_gate.fetch(p, norm, z, first + lane() * 4);
      }
      return has_gate;
    };
    bool has_out_gate = Shared::kStagesAll && fetch_out_gate();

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
      if (kWide && has_tile(1)) tile_of(0, 1).copy_to(shared.tiles[tile_index(1)], 0);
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
    if constexpr (Shared::kStagesAll) {
#pragma unroll 1
      for (; has_out_gate; has_out_gate = Shared::kOutGates > kWarps && fetch_out_gate()) {
        shared.out_gate[out_block][lane()] = out_gate.value(p, norm);
        out_block += kWarps;
      }
    }
    ptx::wait_for_copies();
  }

  // Sends this CTA's channels of q | k to the cluster's other CTAs, and waits for theirs. Warp n
  // sends to CTA n, four channels to a lane.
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

  // One warp takes the dot products of an item's k and q with the step's keys up to its own. It
  // goes backwards through the tokens, applying each one's decay as it passes.
  __device__ void compute_key_dots(unsigned item) const {
    const int t = item / kHeads, head = item % kHeads;
    float4 q = four_of(shared.vectors[t].q, p.key_dim), k = four_of(shared.vectors[t].k, p.key_dim);
    const float q_norm =
        warp_reduce_sum(with_second_block(p, dot(q, q), shared.vectors[t].q, shared.vectors[t].q));
    float k_norm, decay = 1.f;
#pragma unroll 1
    for (int latest = t; latest >= 0; latest -= 4) {
      float sums[8] = {};
#pragma unroll
      for (int i = 0, s = latest; i < 4; ++i, --s) {
        if (s < 0) break;
        const float4 key = four_of(shared.vectors[s].k, p.key_dim);
        const float* decays = shared.gates[s * kHeads + head].decay;
        sums[2 * i] =
            decay * with_second_block(p, dot(k, key), shared.vectors[t].k, shared.vectors[s].k);
        sums[2 * i + 1] =
            decay * with_second_block(p, dot(q, key), shared.vectors[t].q, shared.vectors[s].k);
        if constexpr (PerChannel) {
          const float4 by = four_of(decays, p.key_dim);
          k = times(k, by), q = times(q, by);
        } else {
          decay *= decays[0];
        }
      }
      const float sum = warp_reduce_scatter(sums);
      if (latest == t) k_norm = sum;  // valid in lanes 0 to 3
      if (const int s = latest - lane() / 8; s >= 0 && lane() % 4 == 0) {
        (&shared.key_dots[item][s].x)[lane() / 4 % 2] = sum;
      }
    }
    if constexpr (PerChannel) {
      reinterpret_cast<float4*>(shared.decayed[t].q)[lane()] = q;
      reinterpret_cast<float4*>(shared.decayed[t].k)[lane()] = k;
    }
    if (lane() == 0) {
      const float beta = shared.gates[item].beta;
      shared.factors[item] = {q_scale_of(p, q_norm), k_scale_of(p, k_norm), beta, decay};
    }
  }

  // The lane's part of an MMA's B operand, for one fragment of channels. Each quad supplies the k
  // or q of one of the four tokens from `first` on.
  __device__ float4 vector_fragment(int first, int fragment) const {
    const auto& vectors = (PerChannel ? shared.decayed : shared.vectors)[first + log::quad() / 2];
    const float* vector = log::quad() % 2 ? vectors.q : vectors.k;
    return reinterpret_cast<const float4*>(vector +
                                           fragment * log::kFragmentChannels)[log::quad_lane()];
  }

  template <typename Visit>
  __device__ void for_each_four_tokens(Visit visit) const {
#pragma unroll 1
    for (int first = 0;;) {
      visit(first);
      first += kTokensAtOnce;
      if (Shape.tokens == kTokensAtOnce || first >= sequence.length) break;
    }
  }

  // Multiplies the logged keys by the step's k and q. Each warp takes one fragment of each block of
  // channels.
  __device__ void multiply_logged_keys() const {
    if (warp * log::kFragmentChannels >= p.key_dim) return;
    const log::Fragment keys = shared.logged_keys[0].key_fragment(warp);
    for_each_four_tokens([&](int first) {
      log::Products products;
      products.add<true>(keys, vector_fragment(first, warp));
#pragma unroll
      for (int i = 1, fragment = kWarps + warp; i < kKeyBlocks; ++i, fragment += kWarps) {
        if (fragment * log::kFragmentChannels >= p.key_dim) break;
        products.add<true>(shared.logged_keys[i].key_fragment(warp),
                           vector_fragment(first, fragment));
      }
#pragma unroll
      for (int is_q = 0; is_q < 2; ++is_q) {
        float* row = shared.logged[warp][2 * (first + log::quad_lane()) + is_q];
        reinterpret_cast<float2*>(row)[log::quad()] = {products[is_q], products[is_q + 2]};
      }
    });
  }

  // Multiplies the state before the step by four tokens' k and q, giving the layout of Products.
  // The round's first call holds the barrier that ends compute_key_dots() and
  // multiply_logged_keys(), as late as it can.
  __device__ float4 multiply(const Tile& tile, int head, int block, int first) const {
    log::Products own;
    if constexpr (PerChannel) {
      if (head + block + first == 0) __syncthreads();
      const auto fold = fold_for(head, block);
      tile.for_each_fragment(
          [&](int i) { own.add<false>(fold(tile.fragment(i), i), vector_fragment(first, i)); });
      return {own[0], own[1], own[2], own[3]};
    } else {
      for_each_key_block(tile, head, block, [&](const Tile& source, int key_block) {
        source.for_each_fragment([&](int i) {
          own.add<sizeof(State) == 2>(source.fragment(i),
                                      vector_fragment(first, key_block * kWarps + i));
        });
      });
      if (head + block + first == 0) __syncthreads();
      float4 sum = {};
      tile.for_each_fragment([&](int i) {
        const float* row = shared.logged[i][2 * first + log::quad()];
        const float4 term = reinterpret_cast<const float4*>(row)[log::quad_lane()];
        sum = i ? float4{sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w} : term;
      });
      const auto& weights = shared.weights[head];
      log::Products entries;
      entries.add<true>(
          logged_updates(head, block).update_fragment(warp),
          times(sum, reinterpret_cast<const float4*>(weights.entries)[log::quad_lane()]));
      const auto total = [&](int i) { return fmaf(weights.checkpoint, own[i], entries[i]); };
      return {total(0), total(1), total(2), total(3)};
    }
  }

  // Computes the outputs and updates of four tokens by forward substitution. Each lane of a quad
  // takes one token, for the quad's two columns. Lanes past the last token or column compute on
  // stale memory, and no valid lane uses their results.
  __device__ void solve(float4 products, int head, int block, int first) const {
    const int t = first + log::quad_lane(), item = t * kHeads + head;
    const int column = tile_index(block) * log::kTileColumns + log::quad_column();
    const auto [q_scale, k_scale, beta, decay] = shared.factors[item];
    float2& value = reinterpret_cast<float2&>(shared.values[item][column]);
    const float2 v = value;
    float2 along_k = {decay * products.x, decay * products.z};
    float2 along_q = {decay * products.y, decay * products.w};
    const auto add = [](float2& sum, float weight, float2 update) {
      sum = {fmaf(weight, update.x, sum.x), fmaf(weight, update.y, sum.y)};
    };
    const auto own_update = [&] {
      return float2{beta * k_scale * (v.x - k_scale * along_k.x),
                    beta * k_scale * (v.y - k_scale * along_k.y)};
    };

#pragma unroll 1
    for (int s = 0; s < first; ++s) {
      const float2 key_dot = shared.key_dots[item][s];
      const float2 update = reinterpret_cast<float2&>(shared.updates[s * kHeads + head][column]);
      add(along_k, key_dot.x, update), add(along_q, key_dot.y, update);
    }
#pragma unroll
    for (int i = 0, s = first; i < kTokensAtOnce; ++i, ++s) {
      if (s >= sequence.length) break;
      const float2 key_dot = shared.key_dots[item][s], own = own_update();
      const float2 update = {__shfl_sync(kAllLanes, own.x, i, 4),
                             __shfl_sync(kAllLanes, own.y, i, 4)};
      if (s < t) add(along_k, key_dot.x, update);
      if (s <= t) add(along_q, key_dot.y, update);
    }
    reinterpret_cast<float2&>(shared.updates[item][column]) = own_update();
    value = {q_scale * along_q.x, q_scale * along_q.y};
    __syncwarp();
  }

  __device__ void write_back(const Tile& tile, int head, int block) const {
    for_each_key_block(tile, head, block, [&](const Tile& source, int key_block) {
      const auto fold = fold_for(head, block, key_block);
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
        if (head + 1 < kHeads) tile_of(head + 1).copy_to(shared.tiles[warp], head + 1);
      }
      for_each_four_tokens(
          [&](int first) { solve(multiply(tile, head, 0, first), head, 0, first); });
      if (writes_back && has_tile()) write_back(tile, head, 0);
    }
  }

  // Runs the round's one wide head. A buffered kernel has requested all of its state already.
  __device__ void run_wide_head(bool writes_back) const {
#pragma unroll 1
    for (int block = 0; block * kBlockWidth < p.value_dim; ++block) {
      if (!Shared::kStagesAll && block > 0) {
        __syncthreads();
        copy_logged_updates(0, block);
        ptx::wait_for_copies();
        __syncthreads();
      }
      // Every warp runs the first block, which holds a barrier.
      if (block > 0 && !has_tile(block)) break;
      Tile tile = tile_of(0, block);
      if constexpr (Shape.buffered()) {
        tile.take_from(shared.tiles[tile_index(block)], 0);
      } else if (kKeyBlocks == 1 && has_tile(block)) {
        tile.fetch();
      }
      for_each_four_tokens(
          [&](int first) { solve(multiply(tile, 0, block, first), 0, block, first); });
      if (!writes_back || !has_tile(block)) continue;
      // Reading the buffer again frees the tile's registers for the solve.
      if constexpr (Shape.buffered()) tile.take_from(shared.tiles[tile_index(block)], 0);
      write_back(tile, 0, block);
    }
  }

  __device__ float4 out_gate_of(unsigned item, int block) const {
    if constexpr (Shared::kStagesAll) {
      return shared.out_gate[item * kColumnBlocks + block][lane()];
    } else {
      OutGate gate;
      if (const int column = block * kBlockWidth + lane() * 4; column < p.value_dim) {
        gate.fetch(p, norm, norm.z.at(token_of(item), key_head(), member_of(item), column), column);
      }
      return gate.value(p, norm);
    }
  }

  // Normalises and writes the outputs. Each warp takes whole items.
  __device__ void write_outputs() const {
#pragma unroll 1
    for (unsigned item = warp; item < items(); item += kWarps) {
      char* out = p.out.at(token_of(item), key_head(), member_of(item), lane() * 4);
      if constexpr (kWide) {
        write_normed(out, p, norm, shared.values[item],
                     {out_gate_of(item, 0), out_gate_of(item, 1)});
      } else {
        write_normed(out, p, norm, shared.values[item], shared.out_gate[item][lane()]);
      }
    }
  }

  // Appends the step's entries to the log. Each warp takes whole items, counting from the last
  // warp. The group's last value head writes the keys that all share. That is safe because its CTA
  // has received q | k from every peer, and a peer sends only after it has staged the old keys.
  __device__ void append(int first_entry) const {
#pragma unroll 1
    for (unsigned item = kWarps - 1 - warp; item < items(); item += kWarps) {
      const int t = item / kHeads, entry = first_entry + t;
      const log::HeadLog head = log_of(item % kHeads);
      uint16_t* key = member_of(item) == p.group - 1 ? head.key(entry) : nullptr;
      const float scale = log::store_normalised<kKeyBlocks>(key, shared.vectors[t].k, p.key_dim) *
                          log::store_normalised<kColumnBlocks>(head.update(entry),
                                                               shared.updates[item], p.value_dim);
      if (lane() == 0) head.scale(entry) = scale;
      if constexpr (PerChannel) {
        float4* decays = reinterpret_cast<float4*>(head.channel_decays(entry));
        if (lane() * 4 < p.key_dim) decays[lane()] = four_of(shared.gates[item].decay, p.key_dim);
      } else if (lane() == 0) {
        head.decay(entry) = shared.gates[item].decay[0];
      }
    }
  }
};

}  // namespace ebbtide::delta
