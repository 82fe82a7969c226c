// A CTA of the deferred step that takes one value head of 128 by 128, with a thread for each
// channel and column. It is small, so that several on an SM cover each other's waits.
//
//   A thread for each channel   convolves q, k and v; its warp multiplies the logged keys
//   A warp for each token       makes the operands, and the dot products of the step's keys
//   A thread for each column    solves, once its warp has multiplied the state
//   A warp for each token       writes the output, and appends to the log
//
// With two teams of four warps, the first has the channels and the second the columns. They share
// the tokens and the tiles. A sequence gets the same bits either way.
#pragma once

#include "delta/conv.cuh"
#include "delta/staging.cuh"
#include "state_log/channel_weights.cuh"
#include "state_log/readout.cuh"

namespace ebbtide::delta {

template <typename State, bool PerChannel, int Tokens>
struct HeadShared {
  // Operand 2t is token t's k, and the next one its q. KDA's include the decay up to that token.
  log::Readout<State, log::kChannelWarps, 2 * Tokens> readout;
  log::Weights<PerChannel> weights;
  // The plain k and q in that order, then the state's products with them, then the update and o.
  log::Vector vectors[2 * Tokens];
  TokenFactors factors[Tokens];
  // [t][s]: the dot products of token t's k and q with token s's decayed k.
  alignas(16) float2 key_dots[Tokens][Tokens];
  alignas(16) float decays[Tokens][PerChannel ? kBlockWidth : 1];
  float key_sizes[Tokens];
};

template <typename State, bool PerChannel, HeadShape Shape>
struct HeadCta {
  static constexpr HeadShape kShape = Shape;
  static constexpr bool kPerChannel = PerChannel;
  static constexpr int kTokens = Shape.tokens, kTeams = Shape.teams;
  using Shared = HeadShared<State, PerChannel, kTokens>;
  using Channel = ConvChannelFor<kTokens>;
  static constexpr int kTeamWarps = log::kChannelWarps, kWarps = kTeams * kTeamWarps;
  static constexpr int kThreads = kWarps * kWarpSize, kTiles = log::kWarpTiles / kTeams;
  static constexpr int kCtasPerSm =
      std::min(hopper_ctas_per_sm(sizeof(Shared)),
               kTeams == 1                                                     ? 5
               : fits_three_in_teams(kTokens, log::kFormOf<State>, PerChannel) ? 3
                                                                               : 2);
  static constexpr int kTurns = ceil_div(kTokens, kWarps);  // a warp's tokens in each of its jobs
  // The first team is idle during the solve, so it writes its history then if it has the registers.
  static constexpr bool kWritesLate = kTeams > 1 && kTokens < 8;
  // It appends a verify's keys then too. A decode has a spare warp for its key, earlier.
  static constexpr bool kAppendsLate = kWritesLate && kTokens > 1;
  static_assert(!kAppendsLate || kTokens <= kTeamWarps);

  // The warp that has each of the first token's jobs. A decode's go to different warps. With two
  // teams, one has the dot products, which take longest.
  enum Job {
    kDots = 0,
    kUpdate = 0,
    kOperands = kTokens == 1 ? 1 : kWarps / 2,
    kKey = kTokens == 1 ? 2 : (kAppendsLate ? 0 : kWarps / 2),
    kOutput = kTokens == 1 ? 3 : kWarps / 2,
  };

  const Params& p;
  const Conv& conv;
  const Norm& norm;
  const log::Log& log;
  Shared& shared;
  const Sequence sequence;
  const int row;  // of the log
  const unsigned warp;

  __device__ static int member() { return blockIdx.x; }
  __device__ static int key_head() { return blockIdx.y; }
  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  // The thread's channel and column, and its warp within its team.
  __device__ static unsigned own() { return threadIdx.x % kBlockWidth; }
  __device__ int team_warp() const { return warp % kTeamWarps; }
  __device__ bool has_channel() const { return kTeams == 1 || warp < kTeamWarps; }
  __device__ bool has_column() const { return kTeams == 1 || warp >= kTeamWarps; }
  __device__ int head() const { return key_head() * p.group + member(); }
  __device__ bool writes_keys() const { return member() == p.group - 1; }

  __device__ log::HeadLog head_log() const {
    return {log, {p.key_heads, p.group, kBlockWidth, kBlockWidth}, row, key_head(), member()};
  }

  __device__ log::TilePlace place_of(int tile) const {
    return {p.state.at(sequence.first_slot, head()) + tile * shared.readout.kTileBytes,
            log.exponents_of(row, head() * kBlockWidth + tile * log::kTileColumns)};
  }

  // Calls visit(token, turn) for the warp's tokens. Later ones have more dot products, so the
  // turns alternate in direction.
  template <typename Visit>
  __device__ void for_each_token(Job job, Visit visit) const {
#pragma unroll
    for (int turn = 0, place = (warp - job) & (kWarps - 1); turn < kTurns; ++turn) {
      const int t = turn * kWarps + (turn % 2 ? kWarps - 1 - place : place);
      if (t < sequence.length) visit(kTokens == 1 ? 0 : t, turn);
    }
  }

  __device__ void fetch(Channel& channel, const ConvInput& input) const {
    channel.fetch(conv_step(p), conv, sequence, input);
    channel.use_scratch(log.conv_scratch, row, input.channel);
  }

  __device__ void write_history(const Channel& channel) const {
    channel.write_history(conv_step(p), conv, sequence.length);
  }

  // Takes the dot products of token t's k and q with the step's keys up to its own. It goes
  // backwards through the tokens, applying each one's decay as it passes.
  __device__ void compute_key_dots(int t) const {
    constexpr int kAtOnce = kTokens < 4 ? kTokens : 4, kRun = kWarpSize / (2 * kAtOnce);
    float4 k = shared.vectors[2 * t].four(lane()), q = shared.vectors[2 * t + 1].four(lane());
    const float q_norm = warp_reduce_sum(dot(q, q));
    float k_norm, decay = 1.f;
#pragma unroll 1
    for (int latest = t; latest >= 0; latest -= kAtOnce) {
      float sums[2 * kAtOnce] = {};
#pragma unroll
      for (int i = 0, s = latest; i < kAtOnce; ++i, --s) {
        if (s < 0) break;
        const float4 key = shared.vectors[2 * s].four(lane());
        sums[2 * i] = decay * dot(k, key), sums[2 * i + 1] = decay * dot(q, key);
        if constexpr (PerChannel) {
          const float4 by = reinterpret_cast<const float4*>(shared.decays[s])[lane()];
          k = times(k, by), q = times(q, by);
        } else {
          decay *= shared.decays[s][0];
        }
      }
      const float sum = warp_reduce_scatter(sums);
      if (latest == t) k_norm = sum;  // valid in lane 0
      if (const int s = latest - lane() / (2 * kRun); s >= 0 && lane() % kRun == 0) {
        (&shared.key_dots[t][s].x)[lane() / kRun % 2] = sum;
      }
      if (kTokens <= kAtOnce) break;
    }
    if (lane() == 0) {
      auto& factors = shared.factors[t];
      factors.q_scale = q_scale_of(p, q_norm), factors.k_scale = k_scale_of(p, k_norm);
      factors.decay = decay;
    }
  }

  // What multiplies the state before the step.
  __device__ const log::Vector* multiplied() const {
    return PerChannel ? shared.readout.operands.vectors : shared.vectors;
  }

  __device__ void make_operands(int t) const {
#pragma unroll
    for (int i = 2 * t, n = 0; n < 2; ++i, ++n) {
      float4 x = multiplied()[i].four(lane());
      if constexpr (PerChannel) {
        x = times(x, reinterpret_cast<const float4*>(shared.weights.checkpoint)[lane()]);
      }
      shared.readout.operands.make(i, x);
    }
  }

  // Computes the column's updates and outputs by forward substitution. Tokens past the last one
  // compute on stale memory, and nothing uses their results.
  __device__ void solve(const float (&v)[kTokens]) const {
    float updates[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t % 4 == 0 && t >= sequence.length) break;
      const auto [q_scale, k_scale, beta, decay] = shared.factors[t];
      float& update = shared.vectors[2 * t].channels[own()];
      float& output = shared.vectors[2 * t + 1].channels[own()];
      float along_k = decay * update, along_q = decay * output;
#pragma unroll
      for (int s = 0; s < t; ++s) {
        const float2 dots = shared.key_dots[t][s];
        along_k = fmaf(dots.x, updates[s], along_k), along_q = fmaf(dots.y, updates[s], along_q);
      }
      update = updates[t] = beta * k_scale * fmaf(-k_scale, along_k, v[t]);
      output = q_scale * fmaf(shared.key_dots[t][t].y, updates[t], along_q);
    }
  }

  // Leaves k and q for the later jobs.
  __device__ void stage_keys(const Channel& q, const Channel& k, float (&queries)[kTokens],
                             float (&keys)[kTokens]) const {
    q.convolve(conv_step(p), conv, queries), k.convolve(conv_step(p), conv, keys);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      shared.vectors[2 * t].channels[own()] = keys[t];
      shared.vectors[2 * t + 1].channels[own()] = queries[t];
    }
  }

  __device__ void multiply_logged_keys(const float (&queries)[kTokens],
                                       const float (&keys)[kTokens]) const {
    auto& readout = shared.readout;
    if constexpr (PerChannel) {
      float so_far = 1.f;
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        so_far *= shared.decays[t][own()];
        readout.operands.vectors[2 * t].channels[own()] = keys[t] * so_far;
        readout.operands.vectors[2 * t + 1].channels[own()] = queries[t] * so_far;
      }
    }
    readout.wait_for_log();
    readout.multiply_keys(team_warp(), multiplied(), 2 * sequence.length, shared.weights);
  }

  // Leaves the decays of the thread's channel, appends them to the log, and weighs the old entries.
  __device__ void stage_decays(const ChannelDecays<kTokens>& inputs,
                               const log::ChannelWeights& weights, int logged,
                               int first_entry) const {
    float decays[kTokens];
    inputs.values(p.gates, decays);
    shared.readout.wait_for_log();
    float* appended = head_log().channel_decays(first_entry) + own();
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      shared.decays[t][own()] = decays[t];
      if (t < sequence.length) appended[t * kBlockWidth] = decays[t];
    }
    weights.stage(shared.weights, own(), logged);
  }

  // Afterwards, all of the key head's CTAs have read its conv history and its logged keys.
  __device__ void wait_for_peers() const {
    if (p.group > 1) ptx::cluster_wait();
  }

  // `key` is the lane's four channels of token t's k.
  __device__ void append_key(int t, int first_entry, float4 key) const {
    const float size = log::store_normalised<1>(head_log().key(first_entry + t), {key}, kBlockWidth,
                                                writes_keys());
    if (lane() == 0) shared.key_sizes[t] = size;
  }

  __device__ void run(log::Cursor::Committed committed) const {
    auto& readout = shared.readout;
    const auto places = [&](int tile) { return place_of(tile); };
    const auto weights_of = [&](int) -> const auto& { return shared.weights; };

    // All loads are issued before one is used. The log's come first, since a later wait for the
    // cursor would wait for the others too. The state's come last, so that they delay none.
    const log::HeadLog entries = head_log();
    std::conditional_t<PerChannel, log::ChannelWeights, log::Weights<false>::WeightLoader> weights;
    const bool has_weights = warp == kWarps - 2;
    if (has_column()) {
      const int logged = log::length_within(committed.length, log);
      const int copied = readout.copied_index(team_warp());
      readout.copy_keys(team_warp(), entries.key(0) + copied, logged);
      readout.copy_updates(team_warp(), entries.update(0) + copied, kBlockWidth, logged);
      if constexpr (PerChannel) {
        weights.fetch(shared.weights, entries, team_warp(), logged);
      } else if (has_weights) {
        weights.fetch(entries, logged);
      }
    }
    // With two teams, a thread has either k or v, and they take the same registers.
    Channel q, k, own_v, &v = kTeams > 1 ? k : own_v;
    float queries[kTokens], keys[kTokens], own_values[kTokens];
    auto& values = kTeams > 1 ? keys : own_values;
    ChannelDecays<kTokens> channel_decays;
    uint32_t exponent = 0;
    if (has_channel()) {
      fetch(q, key_input<true>(p, kBlockWidth, sequence, key_head(), own()));
      fetch(k, key_input<true>(p, kBlockWidth, sequence, key_head(), kBlockWidth + own()));
    }
    if (has_column()) {
      fetch(v, value_input(p, kBlockWidth, sequence, key_head(), member(), own()));
      if constexpr (PerChannel) {
        const char* g = p.gates.g.at(sequence.first_token, key_head(), member(), own());
        channel_decays.fetch(p.gates, g, sequence.length, head(), own());
      }
      if (std::is_same_v<State, log::Split>) exponent = ptx::load_u8(place_of(0).exponents + own());
    }
    GateInputs gate;
    const bool has_gate = warp == kWarps - 1 && lane() < sequence.length;
    if (has_gate) gate.fetch(p, sequence.first_token + lane(), key_head(), member(), 0);
    OutGate out_gates[kTurns];
    for_each_token(kOutput, [&](int t, int turn) {
      const char* z = norm.z.at(sequence.first_token + t, key_head(), member(), lane() * 4);
      out_gates[turn].fetch_columns(p, norm, z, lane() * 4);
    });
    if (has_column()) readout.request(team_warp(), log::kWarpTiles, places);

    const int logged = log::length_within(committed.length, log);
    const bool writes_back = log::writes_back(logged, committed.cut, sequence.length, log.capacity);
    const int first_entry = writes_back ? 0 : logged;
    if (has_column()) {
      v.convolve(conv_step(p), conv, values);
      if constexpr (PerChannel) stage_decays(channel_decays, weights, logged, first_entry);
      if constexpr (kTeams > 1) readout.wait_for_log();
    }
    if constexpr (kTeams > 1) {
      // Racecheck misreads later barriers if the second team only arrives at this one.
      if (has_channel()) stage_keys(q, k, queries, keys);
      __syncthreads();
    }
    if (!kAppendsLate && has_column()) write_history(v);
    if (has_gate) {
      const GateValues own = gate.values(p.gates);
      shared.factors[lane()].beta = own.beta * p.gates.beta_scale;
      if (!PerChannel) shared.decays[lane()][0] = decay_from_log(own.log_decay);
    }
    if constexpr (!PerChannel) {
      if (has_weights) weights.stage(shared.weights);
    }
    if constexpr (kTeams == 1) stage_keys(q, k, queries, keys);
    if (has_channel()) multiply_logged_keys(queries, keys);
    __syncthreads();
    if (p.group > 1) ptx::cluster_arrive_relaxed();
    if (writes_back && has_column())
      readout.expect_write_back(team_warp(), log::kWarpTiles, places);

    for (OutGate& out_gate : out_gates) out_gate.fetch_scale(norm);
    for_each_token(kOperands, [&](int t, int) { make_operands(t); });
    for_each_token(kDots, [&](int t, int) { compute_key_dots(t); });
    float4 gates[kTurns];
    for_each_token(kOutput, [&](int, int turn) {
      gates[turn] = out_gates[turn].template value<fast_sigmoid>(p, norm);
    });
    if (kAppendsLate && has_column()) write_history(v);
    float4 step_keys[kTurns];  // The state's products are about to replace them.
    if constexpr (!kAppendsLate) wait_for_peers();
    for_each_token(kKey, [&](int t, int turn) {
      step_keys[turn] = shared.vectors[2 * t].four(lane());
      if constexpr (!kAppendsLate) append_key(t, first_entry, step_keys[turn]);
    });
    if (!kWritesLate && has_channel() && writes_keys()) write_history(q), write_history(k);
    if (has_column()) readout.stage_scales(team_warp(), log::kWarpTiles, exponent, places);
    __syncthreads();

    readout.template read<kTiles>(warp * kTiles, 2 * sequence.length, weights_of,
                                  [&](int operand) { return shared.vectors[operand].channels; });
    // Only the first team needs this wait, but racecheck hangs on a kernel in which it waits alone.
    if constexpr (kAppendsLate) wait_for_peers();
    if (kTeams > 1) __syncthreads();
    if (has_column()) {
      solve(values);
    } else if constexpr (kWritesLate) {
      if constexpr (kAppendsLate) {
        for_each_token(kKey, [&](int t, int turn) { append_key(t, first_entry, step_keys[turn]); });
      }
      if (writes_keys()) write_history(q), write_history(k);
    }
    __syncthreads();

    for_each_token(kOutput, [&](int t, int turn) {
      char* out = p.out.at(sequence.first_token + t, key_head(), member(), lane() * 4);
      write_normed(out, p, norm, shared.vectors[2 * t + 1].channels, gates[turn]);
    });
    for_each_token(kUpdate, [&](int t, int) {
      const int entry = first_entry + t;
      const float size =
          log::store_normalised(entries.update(entry), shared.vectors[2 * t].channels, kBlockWidth);
      if (lane() != 0) return;
      entries.scale(entry) = size * shared.key_sizes[t];
      if (!PerChannel) entries.decay(entry) = shared.decays[t][0];
    });
    if (blockIdx.x + blockIdx.y + threadIdx.x == 0) {
      log::record_step(log, row, sequence.length, writes_back);
    }
    if (writes_back) readout.write_back(warp * kTiles, kTiles, places, weights_of);
  }
};

}  // namespace ebbtide::delta
