// The simple algorithm for an engine's usual call: the specialised layout, with up to four tokens
// and states that go to the pool, rounded to nearest.
//
// Each lane loads its own channels of B and C, so there is no shared memory and no barrier. The
// sums have the order of recurrence.cuh, and so the same bits.
#pragma once

#include "mamba/update/dispatch.cuh"
#include "mamba/update/recurrence.cuh"

namespace ebbtide::mamba {

// A lane's channels of one token's B or C, zero past dstate.
template <typename Rows>
class OwnChannels {
 public:
  __device__ void fetch(const Rows& rows, const char* vector) {
#pragma unroll
    for (int i = 0; i < Rows::kValues; i += Rows::kVector)
      if (rows.has_value(i))
        ptx::load_words(words_[i / Rows::kVector], vector + 2 * Rows::channel(i));
  }

  // The four channels that multiply the lane's state values from i on.
  __device__ float4 four(int i) const {
    const uint32_t* words = words_[i / Rows::kVector] + i % Rows::kVector / 2;
    float values[4];
    unpack<__nv_bfloat16>(words[0], values), unpack<__nv_bfloat16>(words[1], values + 2);
    return {values[0], values[1], values[2], values[3]};
  }

 private:
  uint32_t words_[Rows::kValues / Rows::kVector][Rows::kVector / 2] = {};
};

// The register limit. A lane's B and C need more registers for more tokens and longer rows.
constexpr int direct_registers(int dstate, int tokens) {
  if (dstate <= kUsualStateSize) return tokens == 1 ? 64 : 128;
  return tokens == 1 ? 80 : 168;
}

template <typename State, int DState, int Tokens>
__global__ void __maxnreg__(direct_registers(DState, Tokens)) direct_kernel(Update p) {
  using Tile = Rows<sizeof(State), direct_tile(DState)>;
  constexpr int kRows = Tile::kShape.rows(),
                kLaneBytes = kRows * DState * sizeof(State) / kWarpSize;
  constexpr int kDepth = Tile::kDepth, kLanes = Tile::kLanes, kRun = kLanes / kDepth;
  static_assert(Tokens <= kRun);
  specialise(p), p.sizes.dstate = DState;
  if constexpr (Tokens == 1) specialise_single_token(p);
  const int head = blockIdx.y, n = blockIdx.z, group = p.group_heads.divide(head);
  Route route(p, n);
  if (!has_work(p, route, head)) return;

  // With one token the inputs are few, so the state is loaded first. With several, the inputs go
  // first, or they would queue behind the state.
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  Tile rows(p, thread / kWarpSize * kRows);
  rows.assume_all_present();
  const auto fetch_state = [&] {
    route.find_slots(p);
    const StateRef source = StateRef::in(p.pool, route.source, 0, head);
    if (Tokens > 1 && source.states) ptx::prefetch_l2(source.states + thread * kLaneBytes);
    rows.fetch(source);
  };
  if (Tokens == 1) fetch_state();

  // A lane works out the scalars of one row and token. A short sequence repeats its last token.
  const int last = route.length - 1, own_token = min(static_cast<int>(threadIdx.x % kRun), last);
  const int token = route.first_token + own_token, row = rows.row(Tile::lane() / kRun);
  const Index fetched_destination = route.fetch_destination(p, own_token);
  TimeStep step;
  Scalar fetched_x, skip;
  step.fetch(p, p.dt.at(n, token, head), head);
  fetched_x.fetch(p.x.at(n, token, head, row), p.x.dtype);
  if (p.d) skip.fetch(p.d.at(head), p.d.dtype);
  OwnChannels<Tile> b[Tokens], c[Tokens];
#pragma unroll
  for (int t = 0; t < Tokens; ++t) {
    b[t].fetch(rows, p.b.at(n, route.first_token + min(t, last), group));
    c[t].fetch(rows, p.c.at(n, route.first_token + min(t, last), group));
  }
  if (Tokens > 1) fetch_state();

  const float x = fetched_x.value(p.x.dtype), dt = step.size(p);
  const float input = dt * x, decay = step.decay(p, dt);
  const int destination = route.destination(p, own_token, fetched_destination);
  const auto of_token = [](auto own, int t) {
    return Tokens == 1 ? own : __shfl_sync(kAllLanes, own, t);
  };
  rows.template unpack_as<State>();
  float y = 0.f;
#pragma unroll
  for (int t = 0; t < Tokens; ++t) {
    if (t > 0 && t > last) break;
    const float token_decay = of_token(decay, t);
    const int slot = of_token(destination, t);
    float inputs[kDepth], decays[kDepth], sums[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d)
      inputs[d] = __shfl_sync(kAllLanes, input, d * kRun + t, kLanes), decays[d] = token_decay;
    advance_rows(rows, inputs, decays, sums,
                 [&](int i) { return Fours{b[t].four(i), c[t].four(i)}; });
    if (slot != kNoSlot) rows.template store_as<State>({p.pool.states.at(slot, 0, head)});
    const float sum = warp_reduce_scatter<kLanes>(sums);
    if (own_token == t) y = sum;
  }
  if (threadIdx.x % kRun <= last)
    store_float(p.out.at(n, token, head, row), p.x.dtype, y + __fmul_rn(skip.value(p.d.dtype), x));
}

inline bool has_aligned_channels(const View<4>& v) {
  return (reinterpret_cast<uintptr_t>(v.data) | v.stride[0] | v.stride[1] | v.stride[2]) % 16 == 0;
}

inline bool is_direct(const Update& p) {
  return can_specialise(p) && p.pool.states.dtype != DType::kInt16 &&
         p.routing.max_length <= kPassTokens && !p.snapshots.states && !p.rounding.seed &&
         p.sizes.dim % direct_tile(p.sizes.dstate).rows() == 0 && has_aligned_channels(p.b) &&
         has_aligned_channels(p.c);
}

template <int DState>
cudaError_t launch_direct(const Update& p, cudaStream_t stream) {
  const bool decodes = is_single_token(p);
  const UpdatePlan plan = direct_plan(p.sizes, decodes ? 1 : kPassTokens);
  return with_float_type(p.pool.states.dtype, [&]<typename State>() {
    return launch(
        decodes ? direct_kernel<State, DState, 1> : direct_kernel<State, DState, kPassTokens>,
        {grid_of(p, plan.parts), plan.warps * kWarpSize}, stream, p);
  });
}

}  // namespace ebbtide::mamba
