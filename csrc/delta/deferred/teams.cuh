// A CTA of the deferred step that has two teams of warps, for one value head.
//
// A step is a long chain of short phases, so the teams take them side by side:
//
//   The log team                   The token team
//   stages the log                 convolves q, k and v
//   multiplies the checkpoint      multiplies the keys, both logged and new
//   solves                         writes the conv's history
//   appends to the log             writes the outputs
//
// The token team also takes the tiles of a wide head's second block.
#pragma once

#include "delta/conv.cuh"
#include "delta/deferred/cta.cuh"

namespace ebbtide::delta {

constexpr int kTeams = 2;

// A thread's share of a step's gates. Their numbers count through each token's channels, and the
// thread takes `Count` of them, from `first` on and `Stride` apart.
template <bool PerChannel, int Count, int Stride>
class GateLoader {
 public:
  __device__ GateLoader(const Sequence& sequence, unsigned first)
      : sequence_(sequence), first_(first) {}

  __device__ void fetch(const Params& p, int key_head, int member) {
    for_each([&](auto& gate, int t, int channel) {
      gate.fetch(p, sequence_.first_token + t, key_head, member, channel);
    });
  }

  __device__ void stage(const Params& p, typename PlainGates<PerChannel>::Gates* staged) {
    for_each([&](auto& gate, int t, int channel) { gate.stage(staged[t], p.gates, channel); });
  }

 private:
  static constexpr int kChannels = PlainGates<PerChannel>::kGateChannels;
  static_assert(Stride % kChannels == 0);

  template <typename Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0, t = first_ / kChannels; i < Count; ++i, t += Stride / kChannels) {
      if (t >= sequence_.length) break;
      visit(gates_[i], t, first_ % kChannels);
    }
  }

  const Sequence& sequence_;
  const unsigned first_;
  GateChannel<PlainGates<PerChannel>> gates_[std::max(Count, 1)];
};

template <typename State, bool PerChannel, DeferredShape Shape>
struct CtaInTeams : DeferredCta<State, PerChannel, Shape> {
  using Base = DeferredCta<State, PerChannel, Shape>;
  using Base::kColumnBlocks, Base::kThreads, Base::kWarps, Base::kGateChannels, Base::kTokensAtOnce;
  using Base::key_head, Base::has_tile, Base::tile_index, Base::tile_of, Base::log_of;
  using Base::p, Base::conv, Base::norm, Base::log, Base::shared, Base::sequence, Base::row,
      Base::logged, Base::warp, Base::first_member;
  using typename Base::Shared;
  using Channel = ConvChannelFor<Shape.longest()>;

  static constexpr int kKeys = 2 * Shared::kKeyDim, kInputs = kKeys + Shared::kValueDim;
  // These threads of the token team have no second channel to convolve. They take the gates of the
  // first four tokens, and the log team takes the rest.
  static constexpr int kSpareThreads = 2 * kThreads - kInputs;
  static constexpr int kSpareGates =
      ceil_div(std::min(Shape.longest(), kTokensAtOnce) * kGateChannels, kSpareThreads);
  static constexpr int kLaterGates =
      PerChannel ? (Shape.tokens - kTokensAtOnce) * kGateChannels / kThreads : 0;
  // Every CTA of a cluster convolves all of q | k, so the history of a thread's first channel is
  // left to write_history(). A CTA with no peers writes it at once, which frees its registers.
  static constexpr ConvResults kStagingResults =
      Shape.decodes ? ConvResults::kBoth : ConvResults::kOutputs;

  static_assert(Shape.in_teams() && Shape.tokens <= kWarps && kKeys <= kThreads);
  static_assert(kSpareThreads == kBlockWidth && Shared::kValueDim >= kBlockWidth);
  static_assert(kColumnBlocks == 1 ||
                (!PerChannel &&
                 Shared::kValueDim / log::kTileColumns + Shape.tokens <= kTeams * kWarps));
  static_assert(kDeferredCtasPerSm * (sizeof(Shared) + kReservedSharedBytes) <=
                kHopperSmSharedBytes);

  const int team;  // 0 for the log team

  __device__ static int thread() { return threadIdx.x % kThreads; }

  // Returns whether the step writes back.
  __device__ bool read_cursor() {
    const log::Cursor::Committed committed = log.rows.cursor(row).committed;
    logged = log::length_within(committed.length, log);
    return log::writes_back(logged, committed.cut, sequence.length, log.capacity);
  }

  // The state is requested last, so that it doesn't delay the smaller loads.
  __device__ void stage_log() const {
    typename log::Weights<PerChannel>::WeightLoader weight_loader;
    const bool has_weights = PerChannel || warp == 0;
    if (has_weights) weight_loader.fetch(log_of(0), logged);
    shared.logged_keys[0].copy(log_of(0).key(0), p.key_dim, logged);
#pragma unroll
    for (int block = 0; block < kColumnBlocks; ++block) this->copy_logged_updates(0, block);
    GateLoader<PerChannel, kLaterGates, kThreads> gates(sequence,
                                                        kTokensAtOnce * kGateChannels + thread());
    gates.fetch(p, key_head(), first_member);
#pragma unroll
    for (int block = 0; block < kColumnBlocks; ++block) {
      if (has_tile(block)) tile_of(0, block).copy_to(shared.tiles[tile_index(block)], 0);
    }
    if (has_weights) weight_loader.stage(shared.weights[0]);
    gates.stage(p, shared.gates);
    ptx::wait_for_copies();
  }

  // `index` counts through q | k | v.
  __device__ void fetch_input(Channel& channel, int index, bool is_key) const {
    const ConvInput input =
        is_key ? key_input<true>(p, p.key_dim, sequence, key_head(), index)
               : value_input(p, p.key_dim, sequence, key_head(), first_member, index - kKeys);
    channel.fetch(conv_step(p), conv, sequence, input);
    channel.use_scratch(log.conv_scratch, row, input.channel);
  }

  template <ConvResults Results>
  __device__ void convolve(Channel& channel, int index, bool is_key) const {
    float* staged = is_key ? this->key_at(0, index) : &shared.values[0][index - kKeys];
    const int bytes = is_key ? sizeof(shared.vectors[0]) : sizeof(shared.values[0]);
    channel.template run<Results>(conv_step(p), conv, sequence.length, staged,
                                  bytes / sizeof(float));
  }

  __device__ static bool first_is_key() { return kKeys == kThreads || thread() < kKeys; }

  __device__ void stage_tokens(Channel& first) const {
    fetch_input(first, thread(), first_is_key());
    if (const int index = kThreads + thread(); index < kInputs) {
      Channel second;
      fetch_input(second, index, false);
      convolve<kStagingResults>(first, thread(), first_is_key());
      convolve<ConvResults::kBoth>(second, index, false);
    } else {
      GateLoader<PerChannel, kSpareGates, kSpareThreads> gates(sequence, index - kInputs);
      gates.fetch(p, key_head(), first_member);
      convolve<kStagingResults>(first, thread(), first_is_key());
      gates.stage(p, shared.gates);
    }
  }

  __device__ void write_history(Channel& first) const {
    if constexpr (kStagingResults == ConvResults::kBoth) return;
    if (!first_is_key() || first_member == p.group - 1) {
      convolve<ConvResults::kHistory>(first, thread(), first_is_key());
    }
  }

  // Each team folds the log into half of a tile's channels.
  __device__ void write_back() const {
    constexpr int kFragments = Shared::kKeyDim / log::kFragmentChannels / kTeams;
#pragma unroll 1
    for (int block = 0; block < kColumnBlocks && has_tile(block); ++block) {
      auto& source = shared.tiles[tile_index(block)];
      source.barrier.wait(0);
      const auto fold = this->fold_for(0, block);
      const auto target = tile_of(0, block);
#pragma unroll 2
      for (int n = 0, i = team * kFragments; n < kFragments; ++n, ++i) {
        target.store(i, fold(source.fragment(i), i));
      }
    }
  }

  // The teams have separate code, so that neither holds the other's registers. They meet at these
  // barriers, which every warp passes in this order.
  __device__ static void sync_teams() { ptx::sync_branches(); }

  __device__ void end_staging() const {
    sync_teams();
    if (p.group > 1) ptx::cluster_arrive_relaxed();
  }

  __device__ static void end_operands() {
    if constexpr (PerChannel) sync_teams();
  }

  // From here on, all of the cluster's CTAs have read the conv's history and the logged keys.
  __device__ void end_products() const {
    if (p.group > 1) ptx::cluster_wait();
    sync_teams();
  }

  __device__ static void end_solving() { sync_teams(); }

  __device__ void run_tile(int block) const {
    auto& tile = shared.tiles[tile_index(block)];
    tile.barrier.wait(0);
    this->for_each_four_tokens([&](int first) {
      const log::Products own = this->multiply_checkpoint(tile, 0, block, first);
      if (first == 0) end_products();
      this->solve(this->add_log(own, 0, block, first), 0, block, first);
    });
  }

  // Both of these return whether the step writes back.
  __device__ bool run_log_team() {
    const bool writes_back = read_cursor();
    stage_log();
    end_staging();
    end_operands();
    run_tile(0);
    end_solving();
    this->append(writes_back ? 0 : logged);
    if (blockIdx.x + blockIdx.y + threadIdx.x == 0) {
      log::record_step(log, row, sequence.length, writes_back);
    }
    return writes_back;
  }

  __device__ bool run_token_team() {
    Channel first_channel;
    stage_tokens(first_channel);
    end_staging();
    if (kColumnBlocks > 1 && has_tile(1)) {
      this->multiply_logged_keys();
      run_tile(1);
      write_history(first_channel);
      end_solving();
      return read_cursor();
    }

    // The logged keys and a second block take the first warps, so the tokens take the last.
    const int token = kWarps - 1 - warp;
    const bool has_token = token < sequence.length;
    const float4 q = has_token ? this->stage_operands(token) : float4{};
    end_operands();
    OutGate out_gates[kColumnBlocks];
    if (has_token) {
#pragma unroll
      for (int i = 0; i < kColumnBlocks; ++i) out_gates[i] = this->fetch_out_gate(token, i);
      this->compute_key_dots(token, q);
    }
    this->multiply_logged_keys();
    end_products();

    write_history(first_channel);
    const bool writes_back = read_cursor();
    float4 gates[kColumnBlocks];
#pragma unroll
    for (int i = 0; i < kColumnBlocks && has_token; ++i) gates[i] = out_gates[i].value(p, norm);
    end_solving();
    if (has_token) this->write_output(token, [&](int i) { return gates[i]; });
    return writes_back;
  }

  __device__ void run() {
    if (team == 0 ? run_log_team() : run_token_team()) write_back();
  }
};

}  // namespace ebbtide::delta
