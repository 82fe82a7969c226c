// The arithmetic of the CTAs in rounds and in teams, so that both give a sequence the same bits.
//
// Each warp multiplies its tile of the checkpoint by the tokens' k and q. What the log and the new
// tokens add to that needs only the dot products of their keys. KDA's decays differ by channel,
// so they go into the operands of those products, where GDN's multiply the results.
//
// A wide head has up to two blocks of columns and two of key channels.
#pragma once

#include "delta/deferred/shared.cuh"
#include "delta/staging.cuh"

namespace ebbtide::delta {

template <typename State, bool PerChannel, DeferredShape Shape>
struct DeferredCta {
  using Shared = DeferredShared<State, PerChannel, Shape>;
  using Tile = log::Tile<State>;
  static constexpr bool kWide = Shape.sizes.wide();
  static constexpr int kKeyBlocks = Shape.sizes.key_blocks(), kColumnBlocks = Shared::kColumnBlocks;
  static constexpr int kThreads = log::kThreads, kWarps = log::kWarps, kHeads = Shape.heads;
  static constexpr int kGateChannels = PlainGates<PerChannel>::kGateChannels;
  static constexpr int kTokensAtOnce = 4;  // their k and q fill an MMA's eight columns

  static_assert(kBlockWidth == log::kBlockChannels && kBlockWidth == log::kBlockColumns);
  static_assert(Shape.tokens % kTokensAtOnce == 0 && Shape.tokens <= log::kMaxEntries);
  static_assert(Shape.specialised || !Shape.buffered(), "a buffer holds the widest tile");
  static_assert(kHeads == 1 || (Shape.buffered() && !PerChannel && !kWide));
  static_assert(kKeyBlocks == 1 || (!Shape.buffered() && !PerChannel));
  static_assert(kColumnBlocks == (kWide ? 2 : 1));

  const Params& p;
  const Conv& conv;
  const Norm& norm;
  const log::Log& log;
  Shared& shared;
  const Sequence sequence;
  const int row;     // of the log
  int logged;        // the row's committed entries
  const int warp;    // within its team
  int first_member;  // the round's first value head, within the key head's group

  __device__ static int key_head() { return blockIdx.y; }
  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  __device__ unsigned items() const { return sequence.length * kHeads; }
  __device__ int token_of(unsigned item) const { return sequence.first_token + item / kHeads; }
  __device__ int member_of(unsigned item) const { return first_member + item % kHeads; }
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
    return shared.logged_updates[Shared::kStagesAllUpdates ? head + block : 0];
  }

  __device__ void copy_logged_updates(int head, int block) const {
    logged_updates(head, block)
        .copy(log_of(head).update(0), p.value_dim, logged, block * kBlockWidth);
  }

  __device__ log::Fold<PerChannel> fold_for(int head, int block, int key_block = 0) const {
    return {shared.logged_keys[key_block], logged_updates(head, block), shared.weights[head], warp};
  }

  // Calls visit(tile, key block) for the warp's tiles in a block of columns. With one block of
  // keys, its tile is `held`, in registers or a buffer. Two wouldn't fit, so each use loads them.
  template <typename Held, typename Visit>
  __device__ void for_each_key_block(const Held& held, int head, int block, Visit visit) const {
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

  // One warp stages an item's operands, if they differ from its q and k. Returns the lane's q.
  __device__ float4 stage_operands(unsigned item) const {
    const int t = item / kHeads;
    const float4 plain_q = four_of(shared.vectors[t].q, p.key_dim);
    if constexpr (PerChannel) {
      float4 q = plain_q, k = four_of(shared.vectors[t].k, p.key_dim);
#pragma unroll 4
      for (int s = t; s >= 0; --s) {
        const float4 decay = four_of(shared.gates[s].decay, p.key_dim);
        q = times(q, decay), k = times(k, decay);
      }
      reinterpret_cast<float4*>(shared.operand(t, true))[lane()] = q;
      reinterpret_cast<float4*>(shared.operand(t, false))[lane()] = k;
    }
    return plain_q;
  }

  // The same warp takes the dot products of the item's k and q with the step's keys up to its own.
  // It goes backwards through the tokens, applying each one's decay as it passes.
  __device__ void compute_key_dots(unsigned item, float4 q) const {
    const int t = item / kHeads, head = item % kHeads;
    float4 k = four_of(shared.vectors[t].k, p.key_dim);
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
    if (lane() == 0) {
      const float beta = shared.gates[item].beta;
      shared.factors[item] = {q_scale_of(p, q_norm), k_scale_of(p, k_norm), beta, decay};
    }
  }

  // The lane's four channels in one fragment of a vector.
  __device__ static float4 channels_of(const float* vector, int fragment) {
    return reinterpret_cast<const float4*>(vector +
                                           fragment * log::kFragmentChannels)[log::quad_lane()];
  }

  // The lane's part of an MMA's B operand, for one fragment of channels. Each quad supplies the k
  // or q of one of the four tokens from `first` on.
  __device__ float4 vector_fragment(int first, int fragment) const {
    return channels_of(shared.operand(first + log::quad() / 2, log::quad() % 2), fragment);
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

  __device__ void store_logged(const log::Products& products, int part, int first) const {
#pragma unroll
    for (int is_q = 0; is_q < 2; ++is_q) {
      float* row = shared.logged[part][2 * (first + log::quad_lane()) + is_q];
      reinterpret_cast<float2*>(row)[log::quad()] = {products[is_q], products[is_q + 2]};
    }
  }

  // Multiplies the logged keys by the step's operands. For GDN, each warp takes one fragment of
  // each block of channels. For KDA, it takes half of the channels for four tokens.
  __device__ void multiply_logged_keys() const {
    if constexpr (PerChannel) {
      constexpr int kParts = Shared::kLoggedParts, kFragments = kWarps / kParts;
      const int part = warp % kParts, first = warp / kParts * kTokensAtOnce;
      if (first >= sequence.length) return;
      log::Products products;
#pragma unroll
      for (int n = 0, i = part * kFragments; n < kFragments; ++n, ++i) {
        if (p.key_dim < kBlockWidth && i * log::kFragmentChannels >= p.key_dim) break;
        log::Fragment keys = shared.logged_keys[0].key_fragment(i);
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          keys.multiply_column(e, channels_of(shared.weights[0].entries[2 * log::quad() + e], i));
        }
        products.add<false>(keys, vector_fragment(first, i));
      }
      store_logged(products, part, first);
    } else {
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
        store_logged(products, warp, first);
      });
    }
  }

  // Multiplies the checkpoint by the operands of four tokens.
  template <typename Held>
  __device__ log::Products multiply_checkpoint(const Held& tile, int head, int block,
                                               int first) const {
    log::Products products;
    for_each_key_block(tile, head, block, [&](const auto& source, int key_block) {
      source.for_each_fragment([&](int i) {
        float4 x = vector_fragment(first, key_block * kWarps + i);
        if constexpr (PerChannel) x = times(x, channels_of(shared.weights[head].checkpoint, i));
        products.add<sizeof(State) == 2>(source.fragment(i), x);
      });
    });
    return products;
  }

  // Adds the log's part to those products, which makes them the state's before the step. A barrier
  // must come between multiply_logged_keys() and this.
  __device__ float4 add_log(const log::Products& own, int head, int block, int first) const {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < Shared::kLoggedParts; ++i) {
      if (!PerChannel && i * log::kFragmentChannels >= p.key_dim) continue;
      const float* row = shared.logged[i][2 * first + log::quad()];
      const float4 term = reinterpret_cast<const float4*>(row)[log::quad_lane()];
      sum = i ? float4{sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w} : term;
    }
    float checkpoint_weight = 1.f;
    if constexpr (!PerChannel) {
      checkpoint_weight = shared.weights[head].checkpoint;
      sum = times(sum, channels_of(shared.weights[head].entries, 0));
    }
    log::Products entries;
    entries.add<true>(logged_updates(head, block).update_fragment(warp), sum);
    const auto total = [&](int i) { return fmaf(checkpoint_weight, own[i], entries[i]); };
    return {total(0), total(1), total(2), total(3)};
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

  // Starts the loads of the lane's out gate in one block of an item's columns.
  __device__ OutGate fetch_out_gate(unsigned item, int block) const {
    OutGate gate;
    if (const int column = block * kBlockWidth + lane() * 4; column < p.value_dim) {
      gate.fetch(p, norm, norm.z.at(token_of(item), key_head(), member_of(item), column), column);
    }
    return gate;
  }

  // One warp normalises and writes an item's output. gate(block) gives the lane's out gate.
  template <typename Gate>
  __device__ void write_output(unsigned item, Gate gate) const {
    char* out = p.out.at(token_of(item), key_head(), member_of(item), lane() * 4);
    if constexpr (kWide) {
      write_normed(out, p, norm, shared.values[item], {gate(0), gate(1)});
    } else {
      write_normed(out, p, norm, shared.values[item], gate(0));
    }
  }

  // Appends the step's entries to the log. Each warp takes whole items, counting from the last
  // warp. The group's last value head writes the keys that all share, so its CTA must know that
  // its peers have staged the old ones.
  __device__ void append(int first_entry) const {
#pragma unroll 1
    for (unsigned item = kWarps - 1 - warp; item < items(); item += kWarps) {
      const int t = item / kHeads, entry = first_entry + t;
      const log::HeadLog head = log_of(item % kHeads);
      const float scale =
          log::store_normalised<kKeyBlocks>(head.key(entry), shared.vectors[t].k, p.key_dim,
                                            member_of(item) == p.group - 1) *
          log::store_normalised<kColumnBlocks>(head.update(entry), shared.updates[item],
                                               p.value_dim);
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
