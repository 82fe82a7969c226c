// What a CTA of the deferred step keeps in shared memory.
#pragma once

#include "delta/tile.cuh"
#include "state_log/entries.cuh"

namespace ebbtide::delta {

// Stands in for a Tile as GateChannel's parameter, so that gates are staged in channel order.
template <bool PerChannel>
struct PlainGates {
  static constexpr int kGateChannels = PerChannel ? kBlockWidth : 1;
  using Gates = TokenGates<kGateChannels>;
  __device__ static int position_of(int channel) { return channel; }
};

// Item t * heads + h is token t of head h. Rows are padded to avoid bank conflicts.
template <typename State, bool PerChannel, DeferredShape Shape>
struct DeferredShared {
  static constexpr int kItems = Shape.tokens * Shape.heads;
  static constexpr int kKeyDim = Shape.sizes.key_dim, kValueDim = Shape.sizes.value_dim;
  static constexpr int kColumnBlocks = Shape.sizes.column_blocks();
  // The general kernel for wide heads has no room for the out gates, nor for more than one block of
  // the logged updates. It loads those when it needs them.
  static constexpr bool kStagesAll = kColumnBlocks == 1 || Shape.buffered();
  static constexpr int kUpdateBlocks = kStagesAll ? Shape.heads * kColumnBlocks : 1;
  static constexpr int kOutGates = kItems * kColumnBlocks;

  struct alignas(16) Vectors {
    float q[kKeyDim + 16], k[kKeyDim + 16];
  };
  struct alignas(16) Factors {
    float q_scale, k_scale, beta;
    float decay;  // the decay since the step began; 1 where it differs by channel
  };
  using Columns = float[kValueDim + 8];

  Vectors vectors[Shape.tokens];
  union {
    // KDA: q and k, times the decay since the step began.
    Vectors decayed[PerChannel ? Shape.tokens : 1];
    // GDN: each warp's partial dot products of a token's k or q with the logged keys.
    float logged[PerChannel ? 1 : log::kWarps][2 * Shape.tokens][log::kMaxEntries];
  };
  typename PlainGates<PerChannel>::Gates gates[kItems];
  Factors factors[kItems];
  // [t][s]: the dot products of token t's k and q with token s's decayed k.
  float2 key_dots[kItems][Shape.tokens + 1];
  alignas(16) Columns values[kItems];  // v, which solve() replaces with o
  alignas(16) Columns updates[kItems];
  std::conditional_t<kStagesAll, float4[kOutGates][kWarpSize], char> out_gate;
  log::StagedVectors logged_keys[Shape.sizes.key_blocks()], logged_updates[kUpdateBlocks];
  log::Weights<PerChannel> weights[Shape.heads];
  ptx::ClusterMbarrier keys_barrier;
  std::conditional_t<Shape.buffered(), log::TileBuffer<State, kKeyDim>, char>
      tiles[kValueDim / log::kTileColumns];
};

}  // namespace ebbtide::delta
