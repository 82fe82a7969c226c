// What a deferred CTA in rounds or in teams keeps in shared memory.
#pragma once

#include "delta/gates.cuh"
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
  // The general kernel for wide heads has room for only one block of the logged updates at a time.
  static constexpr bool kStagesAllUpdates = kColumnBlocks == 1 || Shape.buffered();
  static constexpr int kUpdateBlocks = kStagesAllUpdates ? Shape.heads * kColumnBlocks : 1;
  // It has none for the out gates, and a CTA in teams keeps them in registers.
  static constexpr bool kStagesOutGates = kColumnBlocks == 1 && !Shape.in_teams();
  // The warps that share a token's products with the logged keys. KDA has room for fewer.
  static constexpr int kLoggedParts = PerChannel ? 2 : log::kWarps;

  struct alignas(16) Vectors {
    float q[kKeyDim + 16], k[kKeyDim + 16];
  };
  // KDA's q and k, times the decay since the step began. A CTA in teams has no further head that
  // needs the plain q, so it decays q in place.
  struct alignas(16) Decayed {
    float q[Shape.in_teams() ? 1 : Shape.tokens][kKeyDim], padding[16], k[Shape.tokens][kKeyDim];
  };
  using Columns = float[kValueDim + 8];

  Vectors vectors[Shape.tokens];
  std::conditional_t<PerChannel, Decayed, char> decayed;
  // The partial dot products of a token's k or q with the logged keys.
  alignas(16) float logged[kLoggedParts][2 * Shape.tokens][log::kMaxEntries];
  typename PlainGates<PerChannel>::Gates gates[kItems];
  TokenFactors factors[kItems];
  // [t][s]: the dot products of token t's k and q with token s's decayed k.
  float2 key_dots[kItems][Shape.tokens + 1];
  alignas(16) Columns values[kItems];  // v, which solve() replaces with o
  alignas(16) Columns updates[kItems];
  std::conditional_t<kStagesOutGates, float4[kItems][kWarpSize], char> out_gate;
  log::StagedVectors logged_keys[Shape.sizes.key_blocks()], logged_updates[kUpdateBlocks];
  log::Weights<PerChannel> weights[Shape.heads];
  ptx::ClusterMbarrier keys_barrier;
  std::conditional_t<Shape.buffered(), log::TileBuffer<State, kKeyDim>, char>
      tiles[kValueDim / log::kTileColumns];

  // What multiplies the state before the step: token t's q or k, decayed for KDA.
  __device__ float* operand(int t, bool is_q) {
    if constexpr (PerChannel) {
      return !is_q ? decayed.k[t] : Shape.in_teams() ? vectors[t].q : decayed.q[t];
    } else {
      return is_q ? vectors[t].q : vectors[t].k;
    }
  }
};

}  // namespace ebbtide::delta
