// KDA's work on a chunk that doesn't depend on the state, done by one warp.
//
// Entry (t, s) of K K' and Q K' needs each channel's decay from s to t. At any token between them,
// that splits into a factor for t and one for s, and the decayed rows can then go through an MMA.
// The chunk's start serves for all entries while the chunk's total decay is safe to divide by.
// Otherwise each entry splits at the boundary between the two diagonal blocks that it lies between,
// where no factor exceeds 1.
#pragma once

#include "delta/gates.cuh"
#include "delta/prefill/chunk/shared.cuh"
#include "delta/prefill/chunk/work.cuh"

namespace ebbtide::delta::chunk {

template <typename Stage>
class ChannelGatePreparer {
  static constexpr int kTokens = Stage::kTokens;
  static constexpr int kPassChannels = 2 * kWarpSize;  // a lane takes two
  static constexpr int kPasses = kHeadDim / kPassChannels;
  using Tile = KeyTile<kTokens>;
  using Pairs = float2[kTokens];
  using Words = uint32_t[kTokens];

 public:
  __device__ ChannelGatePreparer(const Params& p, const Work<kTokens>& work, int) : p_(p) {
    const Gates& gates = p.gates;
    Scalar a_log, bias[kPasses][2];
    if (gates.a_log) a_log.fetch(gates.a_log.at(work.head), gates.a_log.dtype);
#pragma unroll
    for (int i = 0; i < 2 * kPasses && gates.dt_bias; ++i) {
      bias[i / 2][i % 2].fetch(gates.dt_bias.at(work.head, first_channel(i / 2) + i % 2),
                               gates.dt_bias.dtype);
    }
    rate_ = expf(a_log.value(gates.a_log.dtype));
    gain_ = gates.bounded ? -rate_ * kLog2e : kLog2e;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      offsets_[pass] = {gain_ * bias[pass][0].value(gates.dt_bias.dtype),
                        gain_ * bias[pass][1].value(gates.dt_bias.dtype)};
    }
  }

  template <typename StageHandle>
  __device__ void prepare(const StageHandle& handle, Span span) {
    Stage& stage = handle.stage;
    handle.wait(&StageBarriers::keys_loaded);
    if (span.count < kTokens) clear_past_end(stage, span.count, lane_index());
    __syncwarp();

    const RowValues k_squares = squared_norms(stage.keys()),
                    q_squares = squared_norms(stage.queries());
    const float max_exponent = max_exponent_for(k_squares, q_squares);
    stage_scales(stage, k_squares, q_squares);
    Products products{};
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass)
      decay_channels(stage, pass, span.count, max_exponent, products);

    finish(stage, products);
    handle.publish(&StageBarriers::prepared);
    if (Stage::kCtas > 1 && lane_index() == 0) send_to_peer(stage, handle.barriers.prepared);
  }

 private:
  struct Products {
    float kk[kSums], qk[kSums];
  };

  // Sends the scan's operands to the head's other CTA.
  __device__ static void send_to_peer(Stage& stage, ptx::Mbarrier& prepared) {
    const int other = Shared<Stage>::rank() ^ 1;
    const auto send = [&](const auto&... parts) {
      prepared.expect_bytes_remote(other, (sizeof(parts) + ...));
      (prepared.bulk_copy_remote(other, &parts, sizeof(parts)), ...);
    };
    send(stage.qk, stage.written_keys(), stage.operands, stage.decay, stage.key_dots);
  }

  __device__ static int first_channel(int pass) { return pass * kPassChannels + 2 * lane_index(); }

  // The lane's two channels of token t. Here and in load(), the lane's part of an address is the
  // same for tiles of any height, which saves registers.
  template <typename T, typename AnyTile>
  __device__ static T& pair_at(AnyTile& tile, int pass, int t) {
    constexpr int kBlockBytes = AnyTile::kHeight * kRowBytes, kPassBlocks = sizeof(T) / 4;
    const uint32_t byte = lane_index() * sizeof(T);
    char* const row = tile.bytes + pass * kPassBlocks * kBlockBytes + t * kRowBytes;
    return *reinterpret_cast<T*>(
        row + (byte / kRowBytes * kBlockBytes + (byte % kRowBytes ^ t % 8 * 16)));
  }

  template <typename AnyTile>
  __device__ static void read(Pairs& pairs, AnyTile& tile, int pass) {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if constexpr (sizeof(tile) == sizeof(Tile)) {
        unpack<Bf16>(pair_at<uint32_t>(tile, pass, t), &pairs[t].x);
      } else {
        pairs[t] = pair_at<float2>(tile, pass, t);
      }
    }
  }

  __device__ static void read(Words& words, auto rows, int pass) {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) words[t] = pair_at<uint32_t>(rows.tile, pass, rows.first + t);
  }

  __device__ static void write(auto rows, int pass, int t, uint32_t word, float2 factors) {
    float2 values;
    unpack<Bf16>(word, &values.x);
    const float2 product = ptx::mul2(values, factors);
    pair_at<uint32_t>(rows.tile, pass, rows.first + t) = pack<Bf16>(&product.x);
  }

  // The largest exponent of two by which these q and k can be scaled up or down within bf16's
  // range. 116 admits a chunk whose every gate is -5, the usual lower bound.
  __device__ static float max_exponent_for(RowValues k_squares, RowValues q_squares) {
    const float least = fminf(fminf(k_squares[0], k_squares[2]), fminf(q_squares[0], q_squares[2]));
    const bool moderate = least >= 0x1p-8f && fmaxf(k_squares[0], k_squares[2]) <= 0x1p20f;
    return __all_sync(kAllLanes, moderate) ? 116.f : 64.f;
  }

  // Replaces g with each token's decay. Returns the whole chunk's log decay, in base 2.
  __device__ float2 to_decays(Pairs& g, int pass, int count) const {
    const float2 offset = pass ? offsets_[1] : offsets_[0];
    const auto apply = [&](auto gate) {
#pragma unroll
      for (float2& pair : g)
        pair = {gate(fmaf(pair.x, gain_, offset.x)), gate(fmaf(pair.y, gain_, offset.y))};
    };
    if (!p_.gates.a_log) {
      apply([](float x) { return x; });
    } else if (p_.gates.bounded) {
      const float bound = p_.gates.lower_bound * kLog2e;
      apply([&](float x) { return bound * ptx::reciprocal(1.f + ptx::exp2(x)); });
    } else {
      apply([&](float x) { return -rate_ * softplus_in_base_2(x); });
    }
    if (count < kTokens) {
#pragma unroll
      for (int t = 0; t < kTokens; ++t) g[t] = t < count ? g[t] : float2{};
    }
    float2 total{};
#pragma unroll
    for (float2& pair : g) {
      total.x += pair.x, total.y += pair.y;
      pair = {ptx::exp2(pair.x), ptx::exp2(pair.y)};
    }
    return total;
  }

  // Loads an MMA operand with 16 of the pass's channels, from 16 * step on.
  __device__ static void load(Fragment& words, auto rows, int pass, int step) {
    const uint32_t own = Tile::offset(lane_index() % 16, lane_index() / 16) ^ step * 32;
    const uint32_t first = (pass * rows.tile.kHeight + rows.first) * kRowBytes;
    ptx::load_matrices(words, ptx::shared_address(&rows.tile) + first + own);
  }

  // Multiplies k and q by `columns` transposed, and adds the entries for which wanted(t, s) holds.
  __device__ static void add_products(Products& products, auto k, auto q, auto columns, int pass,
                                      auto wanted) {
    float kk[2][4] = {}, qk[2][4] = {};
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kKeySteps / kPasses; ++step) {
      Fragment k_rows, q_rows, others;
      load(others, columns, pass, step);
      load(k_rows, k, pass, step);
      load(q_rows, q, pass, step);
      add_product_of_rows(kk, k_rows, others);
      add_product_of_rows(qk, q_rows, others);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (wanted(row_of(i), column_of(i))) {
        products.kk[i] += kk[i / 4][i % 4], products.qk[i] += qk[i / 4][i % 4];
      }
    }
  }

  // Calls take(t, factor) for `Count` tokens from `first`. The factor is the product of the decays
  // from `first` through t.
  template <int Count, typename Take>
  __device__ static void with_decay_so_far(const Pairs& decay, int first, Take take) {
    float2 factor = {1.f, 1.f};
#pragma unroll
    for (int t = first; t < first + Count; ++t) take(t, factor = ptx::mul2(factor, decay[t]));
  }

  // The same, but with `factor` times the decays after t, through the last of those tokens.
  template <int Count, typename Take>
  __device__ static void with_decay_to_come(const Pairs& decay, int first, float2 factor,
                                            Take take) {
#pragma unroll
    for (int t = first + Count - 1; t >= first; factor = ptx::mul2(factor, decay[t--]))
      take(t, factor);
  }

  // Adds the entries of the off-diagonal blocks of `Size` tokens, and then of each smaller size.
  // Every round reloads k, since holding it in registers as well would spill.
  template <int Size>
  __device__ static void add_off_diagonal_blocks(Products& products, Stage& stage, int pass,
                                                 const Words& q, const Pairs& decay) {
    const Rows<Tile> keys{stage.written_keys()};
    Words k;
    read(k, stage.keys(), pass);
#pragma unroll
    for (int first = 0; first < kTokens; first += 2 * Size) {
      with_decay_to_come<Size>(decay, first, {1.f, 1.f},
                               [&](int t, float2 factor) { write(keys, pass, t, k[t], factor); });
      with_decay_so_far<Size>(decay, first + Size, [&](int t, float2 factor) {
        write(keys, pass, t, k[t], factor), write(stage.queries(), pass, t, q[t], factor);
      });
    }
    add_products(products, keys, stage.queries(), keys, pass,
                 [](int t, int s) { return in_off_diagonal_block(Size, t, s); });
    if constexpr (Size > 1) add_off_diagonal_blocks<Size / 2>(products, stage, pass, q, decay);
  }

  __device__ void decay_channels(Stage& stage, int pass, int count, float max_exponent,
                                 Products& products) const {
    Pairs decay;
    Words k, q;
    read(decay, stage.g, pass);
    const float2 total = to_decays(decay, pass, count);
    read(q, stage.queries(), pass);
    stage.decay[first_channel(pass)] = ptx::exp2(total.x);
    stage.decay[first_channel(pass) + 1] = ptx::exp2(total.y);

    __syncwarp();  // all of this pass's g has been read
    const bool in_range = __all_sync(kAllLanes, fminf(total.x, total.y) >= -max_exponent);
    if (!in_range) {
      add_products(products, stage.keys(), stage.queries(), stage.keys(), pass,
                   [](int t, int s) { return t == s; });
      add_off_diagonal_blocks<kTokens / 2>(products, stage, pass, q, decay);
    }
    read(k, stage.keys(), pass);
    const Rows<Tile> keys{stage.written_keys()};
    const auto write_key = [&](int t, float2 factor) { write(keys, pass, t, k[t], factor); };
    with_decay_so_far<kTokens>(decay, 0, [&](int t, float2 factor) {
      write(stage.keys(), pass, t, k[t], factor), write(stage.queries(), pass, t, q[t], factor);
    });
    if (in_range) {
      with_decay_to_come<kTokens>(decay, 0, {ptx::exp2(-total.x), ptx::exp2(-total.y)}, write_key);
      add_products(products, stage.keys(), stage.queries(), keys, pass,
                   [](int t, int s) { return t >= s; });
    }
    with_decay_to_come<kTokens>(decay, 0, {1.f, 1.f}, write_key);
  }

  __device__ void stage_scales(Stage& stage, RowValues k_squares, RowValues q_squares) const {
    const RowValues k_scale = {k_scale_of(p_, k_squares[0]), k_scale_of(p_, k_squares[2])};
    const RowValues beta = stage.beta.rows(0);
    stage.operands.read_scale.set_rows(0, k_scale);
    stage.operands.write_scale.set_rows(0, {k_scale[0] * beta[0], k_scale[2] * beta[2]});
    stage.operands.out_scale.set_rows(0,
                                      {q_scale_of(p_, q_squares[0]), q_scale_of(p_, q_squares[2])});
  }

  __device__ static void finish(Stage& stage, const Products& products) {
    Operands<kTokens>& operands = stage.operands;
    const RowValues k_scale = operands.read_scale.rows(0), q_scale = operands.out_scale.rows(0);
    const ColumnValues scale = operands.write_scale.columns(0);
    Fragment words, inverse;
    round_to<Bf16>(words, [&](int i) { return q_scale[i] * scale[i] * products.qk[i]; });
    operands.scores.at(0, 0).store(words);
    const auto key_dot = [&](int i) { return -k_scale[i] * scale[i] * products.kk[i]; };
    round_to<Bf16>(words, key_dot);
    stage.key_dots.store(words);
    round_to<__half>(words, key_dot);
    invert_block(inverse, words, opaque_lane());
    operands.solve.at(0, 0).store(inverse);
    const bool overflowed = has_overflowed(inverse);
    if (lane_index() == 0) operands.solve_overflowed = overflowed;
  }

  const Params& p_;
  float rate_;
  float gain_;  // a gate's argument, in base 2, is g * gain + offset
  float2 offsets_[kPasses];
};

}  // namespace ebbtide::delta::chunk
