// The phases of a deferred Mamba-2 CTA whose warps take tiles in turns. rows.cuh has another kind.
//
// A token's output is linear in the checkpoint, the logged entries and the new tokens. The tensor
// cores multiply the checkpoint by C. The others need only C's dot products with their keys, which
// all heads of a group share.
#pragma once

#include "mamba/deferred/share.cuh"
#include "mamba/time_step.cuh"

namespace ebbtide::mamba {

template <typename State, DeferredShape Shape>
struct DeferredShared {
  static constexpr int kKeyBlocks = ceil_div(Shape.dstate, log::kBlockChannels);
  static constexpr int kRowBlocks = Shape.rows / log::kBlockColumns;
  struct alignas(16) Token {
    float b[Shape.dstate], c[Shape.dstate], x[Shape.rows];
    // C's dot products with the logged keys, and then with the step's B.
    float key_dots[2 * log::kMaxEntries];
    float padding[16];  // puts neighbouring tokens in different banks
  };
  struct Head {
    log::Weights<false> weights;
    float steps[Shape.tokens], decays[Shape.tokens], d;
  };

  Token tokens[Shape.tokens];
  Head heads[log::kWarps];
  log::StagedVectors logged_keys[kKeyBlocks], logged_updates[kRowBlocks];
  std::conditional_t<Shape.buffered(), log::TileBuffer<State, Shape.dstate>, char>
      tiles[log::kWarps];
};

template <typename State, DeferredShape Shape>
struct DeferredCta : GroupShare {
  using Shared = DeferredShared<State, Shape>;
  using Tile = log::Tile<State>;
  static constexpr DeferredShape kShape = Shape;
  static constexpr int kThreads = log::kThreads, kWarps = log::kWarps,
                       kTileRows = log::kTileColumns;
  static constexpr int kTokensAtOnce = 4;  // one to each lane of a quad
  static constexpr int kTokenStride = sizeof(typename Shared::Token) / sizeof(float);
  // Conv channels that a thread loads at once. A specialised kernel has registers for them all.
  static constexpr int kConvBatch =
      Shape.specialised ? ceil_div(2 * Shape.dstate + Shape.rows, kThreads) : 1;

  static_assert(Shape.tokens % kTokensAtOnce == 0 && Shape.tokens <= log::kMaxEntries);
  static_assert(!Shape.buffered() || Shape.tokens == kTokensAtOnce);

  Shared& shared;
  const int logged;  // the log row's committed entries

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ Tile tile_at(Position at, int block = 0) const {
    return {p.state.at(sequence.first_slot, head_of(at.own)), p.sizes.dstate, at.within / kTileRows,
            block * log::kBlockChannels};
  }

  // The CTA's conv channels are the group's B, its C, and then x for each CTA row.
  __device__ int key_channels() const { return 2 * p.sizes.dstate; }

  __device__ ConvInput conv_input(int index) const {
    const auto& [groups, group_heads, dim, dstate] = p.sizes;
    if (index >= key_channels()) {
      const auto [own, within] = position_of(index - key_channels());
      return {head_of(own) * dim + within, p.x.at(sequence.first_token, head_of(own), within),
              p.x.stride[0]};
    }
    const int first_b = groups * group_heads * dim + group() * dstate;
    if (index < dstate)
      return {first_b + index, p.b.at(sequence.first_token, group(), index), p.b.stride[0]};
    index -= dstate;
    return {first_b + groups * dstate + index, p.c.at(sequence.first_token, group(), index),
            p.c.stride[0]};
  }

  __device__ void stage_log() const {
#pragma unroll
    for (int i = 0; i < Shared::kKeyBlocks; ++i) {
      shared.logged_keys[i].copy(log_of(0).key(0), p.sizes.dstate, logged, i * log::kBlockChannels);
    }
    const int entry = log::StagedVectors::own_entry();
#pragma unroll
    for (int i = 0; i < Shared::kRowBlocks; ++i) {
      const int cta_row = i * log::kBlockColumns + log::StagedVectors::own_index();
      if (cta_row >= rows()) break;
      const auto [own, within] = position_of(cta_row);
      shared.logged_updates[i].copy_own(log_of(own).update(entry < logged ? entry : 0) + within,
                                        entry < logged);
    }
  }

  // Convolves B, C and x, and stages the heads' scalars and the log. All loads are issued before
  // one is used. Each warp's first tile is requested after them, so that it doesn't delay them.
  __device__ void stage() const {
    stage_log();
    log::Weights<false>::WeightLoader weight_loader;
    TimeStep step;
    Scalar d;
    const bool has_step = warp < heads && lane() < sequence.length;
    if (warp < heads) weight_loader.fetch(log_of(warp), logged);
    if (has_step) {
      step.fetch(p, p.dt.at(sequence.first_token + lane(), head_of(warp)), head_of(warp));
      if (p.d) d.fetch(p.d.at(head_of(warp)), p.d.dtype);
    }

    const int conv_count = key_channels() + rows();
#pragma unroll 1
    for (int first = threadIdx.x;; first += kConvBatch * kThreads) {
      ConvChannel channels[kConvBatch];
#pragma unroll
      for (int i = 0, index = first; i < kConvBatch; ++i, index += kThreads) {
        if (index < conv_count) fetch_conv(channels[i], index);
      }
      if constexpr (Shape.buffered()) {
        if (warp * kTileRows < rows())
          tile_at(position_of(warp * kTileRows)).copy_to(shared.tiles[warp], 0);
      }
#pragma unroll
      for (int i = 0, index = first; i < kConvBatch; ++i, index += kThreads) {
        if (index < conv_count) convolve(channels[i], index);
      }
      if (Shape.specialised || first + kThreads >= conv_count) break;
    }

    auto& head = shared.heads[warp];
    if (warp < heads) weight_loader.stage(head.weights);
    if (has_step) {
      const float size = step.size(p);
      head.steps[lane()] = size, head.decays[lane()] = step.decay(p, size);
      if (lane() == 0) head.d = d.value(p.d.dtype);
    }
    ptx::wait_for_copies();
  }

  __device__ void fetch_conv(ConvChannel& channel, int index) const {
    const ConvInput input = conv_input(index);
    channel.fetch(conv_step(), conv, sequence, input);
    channel.use_scratch(log.conv_scratch, row, input.channel);
  }

  // This leaves the conv history of B and C to write_group(), since the group's other CTAs may
  // still read it.
  __device__ void convolve(ConvChannel& channel, int index) const {
    auto& staged = shared.tokens[0];
    if (index >= key_channels()) {
      return channel.run(conv_step(), conv, sequence.length, &staged.x[index - key_channels()],
                         kTokenStride);
    }
    float* vector = index < p.sizes.dstate ? &staged.b[index] : &staged.c[index - p.sizes.dstate];
    channel.run<ConvResults::kOutputs>(conv_step(), conv, sequence.length, vector, kTokenStride);
  }

  // Takes the dot products of each token's C with every key. Eight lanes take a key: the first half
  // of the warps take the logged keys, and the second half the step's B.
  __device__ void compute_key_dots() const {
    constexpr int kLanes = kThreads / (2 * log::kMaxEntries), kStride = 4 * kLanes;
    const int key = threadIdx.x / kLanes, first_channel = threadIdx.x % kLanes * 4;
    const int new_token = key - log::kMaxEntries;
    if (warp * (kWarpSize / kLanes) - log::kMaxEntries >= sequence.length) return;
    float4 fours[Shape.dstate / kStride] = {};
    const auto for_each_four = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < Shape.dstate / kStride; ++i) {
        if (first_channel + i * kStride < p.sizes.dstate)
          visit(fours[i], first_channel + i * kStride);
      }
    };
    for_each_four([&](float4& four, unsigned channel) {
      if (new_token < 0) {
        const auto& keys = shared.logged_keys[channel / log::kBlockChannels];
        const float2 low = keys.pair(key, channel % log::kBlockChannels);
        const float2 high = keys.pair(key, channel % log::kBlockChannels + 2);
        four = {low.x, low.y, high.x, high.y};
      } else if (new_token < sequence.length) {
        four = reinterpret_cast<const float4&>(shared.tokens[new_token].b[channel]);
      }
    });
#pragma unroll 1
    for (int t = 0; t < sequence.length; ++t) {
      float sum = 0.f;
      for_each_four([&](float4 four, int channel) {
        sum += dot(four, reinterpret_cast<const float4&>(shared.tokens[t].c[channel]));
      });
      sum = warp_reduce_sum<kLanes>(sum);
      if (first_channel == 0) shared.tokens[t].key_dots[key] = sum;
    }
  }

  // Appends the step's updates, scales and decays to the log. A warp takes one token of one head at
  // a time, counting from the last warp.
  __device__ void append_updates(int first_entry) const {
#pragma unroll 1
    for (unsigned item = kWarps - 1 - warp; item < heads * sequence.length; item += kWarps) {
      const int t = item / static_cast<unsigned>(heads), own = item - t * heads;
      const log::HeadLog head = log_of(own);
      const auto& token = shared.tokens[t];
      const float size =
          log::store_normalised<Shared::kKeyBlocks>(nullptr, token.b, p.sizes.dstate, false) *
          log::store_normalised(head.update(first_entry + t), token.x + own * p.sizes.dim,
                                p.sizes.dim);
      if (lane() == 0) {
        head.scale(first_entry + t) = size * shared.heads[own].steps[t];
        head.decay(first_entry + t) = shared.heads[own].decays[t];
      }
    }
  }

  // Writes what the group shares: its logged keys, and the conv history of B and C. Only the last
  // of the group's CTAs to have read the old ones calls this.
  __device__ void write_group(int first_entry) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < key_channels(); index += kThreads) {
      ConvChannel channel;
      fetch_conv(channel, index);
      channel.run<ConvResults::kHistory>(conv_step(), conv, sequence.length, nullptr, 0);
    }
#pragma unroll 1
    for (int t = kWarps - 1 - warp; t < sequence.length; t += kWarps) {
      log::store_normalised<Shared::kKeyBlocks>(log_of(0).key(first_entry + t), shared.tokens[t].b,
                                                p.sizes.dstate);
    }
  }

  // Warps take the tiles round-robin. A buffered kernel loads the next tile while it computes one.
  __device__ void run_tiles(bool writes_back) const {
    constexpr int kTurn = kWarps * kTileRows;
#pragma unroll 1
    for (int turn = 0, cta_row = warp * kTileRows; cta_row < rows(); ++turn, cta_row += kTurn) {
      const Position at = position_of(cta_row);
#pragma unroll 1
      for (int first = 0;; first += kTokensAtOnce) {
        const bool is_last =
            Shape.tokens == kTokensAtOnce || first + kTokensAtOnce >= sequence.length;
        log::Products products;
#pragma unroll 1
        for (int block = 0; block * log::kBlockChannels < p.sizes.dstate; ++block) {
          Tile tile = tile_at(at, block);
          if constexpr (Shape.buffered()) {
            const int phase = turn * Shared::kKeyBlocks + block;
            tile.take_from(shared.tiles[warp], phase);
            if (block + 1 < Shared::kKeyBlocks) {
              tile_at(at, block + 1).copy_to(shared.tiles[warp], phase + 1);
            } else if (cta_row + kTurn < rows()) {
              tile_at(position_of(cta_row + kTurn)).copy_to(shared.tiles[warp], phase + 1);
            }
          } else {
            tile.fetch();
          }
          multiply(products, tile, first, block);
          if (writes_back && is_last) write_back(tile, at, turn, block);
        }
        write_outputs(products, at, turn, first);
        if (is_last) break;
      }
    }
  }

  // Multiplies a tile by four tokens' C. Two quads supply each token's C, so lane n of every quad
  // gets token n's result.
  __device__ void multiply(log::Products& products, const Tile& tile, int first, int block) const {
    const float* c = shared.tokens[first + log::quad() / 2].c + block * log::kBlockChannels;
    tile.for_each_fragment([&](int i) {
      const float4 four =
          reinterpret_cast<const float4*>(c + i * log::kFragmentChannels)[log::quad_lane()];
      products.add<sizeof(State) == 2>(tile.fragment(i), four);
    });
  }

  __device__ void write_back(const Tile& tile, Position at, int turn, int block) const {
    const log::Fold fold(shared.logged_keys[block], shared.logged_updates[turn],
                         shared.heads[at.own].weights, warp);
    const uint3 rng_id =
        make_uint3(head_of(at.own) * kWarps + at.within / kTileRows, sequence.first_slot, 0);
    tile.for_each_fragment(
        [&](int i) { tile.store(i, fold(tile.fragment(i), i), p.rounding, rng_id); });
  }

  // A lane writes one token's outputs for its quad's two rows. Lanes past the last token compute on
  // stale memory, and write nothing.
  __device__ void write_outputs(const log::Products& checkpoint, Position at, int turn,
                                int first) const {
    const auto& head = shared.heads[at.own];
    const auto four_of = [](const float* entries) {
      return reinterpret_cast<const float4*>(entries)[log::quad_lane()];
    };
    log::Products entries;
    entries.add<true>(shared.logged_updates[turn].update_fragment(warp),
                      times(four_of(shared.tokens[first + log::quad() / 2].key_dots),
                            four_of(head.weights.entries)));
    float2 y = {fmaf(head.weights.checkpoint, checkpoint[0], entries[0]),
                fmaf(head.weights.checkpoint, checkpoint[2], entries[2])};

    const int t = first + log::quad_lane();
    if (t >= sequence.length) return;
    const int cta_row = (turn * kWarps + warp) * kTileRows + log::quad_column();
    float2 x;
#pragma unroll 1
    for (int s = 0; s <= t; ++s) {
      x = reinterpret_cast<const float2&>(shared.tokens[s].x[cta_row]);
      const float weight = head.steps[s] * shared.tokens[t].key_dots[log::kMaxEntries + s];
      y = {fmaf(head.decays[s], y.x, weight * x.x), fmaf(head.decays[s], y.y, weight * x.y)};
    }
    char* out = p.out.at(sequence.first_token + t, head_of(at.own), at.within + log::quad_column());
    store_float(out, p.x.dtype, fmaf(head.d, x.x, y.x));
    store_float(out + p.out.stride[2], p.x.dtype, fmaf(head.d, x.y, y.y));
  }
};

}  // namespace ebbtide::mamba
