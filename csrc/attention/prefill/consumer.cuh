// A consumer warpgroup, which computes attention for 64 query rows with WGMMA.
//
// The consumers use ping-pong scheduling: they take turns at the tensor cores. In its turn, one
// starts the previous tile's P V and the next tile's Q K', while the others work on their softmax.
#pragma once

#include "attention/prefill/shared.cuh"
#include "attention/prefill/softmax.cuh"
#include "attention/queries.cuh"

namespace ebbtide::attention {

template <int D>
class Consumer {
  using Shared = PrefillShared<D>;
  using Softmax = PrefillSoftmax<D>;
  using KeyMatrix = wgmma::Matrix<Shared::KeyTile::kBlockWidth>;
  using ValueMatrix = wgmma::Matrix<kPrefillKeys>;
  static constexpr int kConsumers = Shared::kConsumers;
  static constexpr int kTurnBarriers = 1, kQueryBarriers = kTurnBarriers + kConsumers;

 public:
  __device__ Consumer(const Params& p, Shared& shared)
      : p_(p), shared_(shared), index_(warp_index() / 4 - 1) {
    if (index_ == kConsumers - 1) pass_turn();
  }

  __device__ void attend(const Partials& partials, const Work& work) {
    if (index_ * kConsumerRows >= work.rows.count) return skip_work(work.tiles);
    Softmax softmax;
    stage_queries(work, softmax);
    const Range unmasked = unmasked_tiles(work);
    const int tiles = work.tiles;

    Scores scores;
    take_turn();
    start_scores(scores, 0);
    pass_turn();
    finish_scores<true>(work, 0, scores, softmax);
    for (int tile = 1; tile < tiles;) {
      if (!unmasked.holds(tile)) step<true>(work, tile++, scores, softmax);
      for (; unmasked.holds(tile); ++tile) step<false>(work, tile, scores, softmax);
    }
    take_turn_with_values();
    add_values(softmax, scores, [&] { pass_turn(); });
    softmax.store(p_, partials, work, row());
  }

  // Takes the turn that was passed last, so that no named barrier is left with pending arrivals.
  __device__ void finish() {
    if (index_ == 0) take_turn();
  }

 private:
  __device__ int row() const {
    return index_ * kConsumerRows + threadIdx.x / kWarpSize % 4 * 16 + threadIdx.x % kWarpSize / 4;
  }

  __device__ void take_turn() { ptx::named_barrier(kTurnBarriers + index_, 2 * wgmma::kThreads); }

  __device__ void pass_turn() {
    ptx::arrive_at_barrier(kTurnBarriers + (index_ + 1) % kConsumers, 2 * wgmma::kThreads);
  }

  // A consumer with no rows must still pass its turns and free its stages, or the others hang.
  __device__ void skip_work(int tiles) {
    for (int tile = 0; tile < tiles; ++tile, ++n_) {
      take_turn(), pass_turn();
      shared_.k_ring.wait_until_full(n_), free_stage(shared_.k_ring, n_);
      shared_.transposed_ring.wait_until_full(n_), free_stage(shared_.transposed_ring, n_);
    }
    take_turn(), pass_turn();
  }

  __device__ static void free_stage(Pipeline<Shared::kStages>& ring, uint32_t n) {
    if (threadIdx.x % kWarpSize == 0) ring.free(n);
  }

  // Overwriting the query tile is safe: every warp's WGMMAs on the previous queries ended before it
  // took the turn that followed them.
  __device__ void stage_queries(const Work& work, Softmax& softmax) {
    using QueryTile = Shared::QueryTile;
    char* bytes = shared_.q[index_].bytes + threadIdx.x % 4 * 4;
    const int own = row() % kConsumerRows;
    const auto reader = [&](int query) {
      const Row source(p_, work.rows, query);
      return [address = p_.q.at(source.token, source.head)](auto& words, int byte) {
        ptx::load_words(words, address + byte);
      };
    };
    read_queries<D>(
        p_, work, row(), softmax.to_logit, reader, [&](int half, int step, float4 values) {
          *reinterpret_cast<uint32_t*>(bytes + QueryTile::offset(own + 8 * half, step)) =
              narrow_to_e4m3(values);
        });
    wgmma::fence_shared_stores();
    ptx::named_barrier(kQueryBarriers + index_, wgmma::kThreads);
  }

  // The tiles in which each of the warpgroup's rows sees every key.
  __device__ Range unmasked_tiles(const Work& work) const {
    if (!are_raw_scores_ordered(p_, work)) return {};
    const int first = index_ * kConsumerRows, last = first + kConsumerRows - 1;
    const Range common = keys_seen(p_, work.rows, last, first);
    return {ceil_div(common.begin - work.first_key, kPrefillKeys),
            min((common.end - work.first_key) / kPrefillKeys, work.tiles)};
  }

  // One turn: P V for the previous tile, and Q K' for this one.
  template <bool Masked>
  __device__ void step(const Work& work, int tile, Scores& scores, Softmax& softmax) {
    take_turn_with_values();
    add_values(softmax, scores, [] {});
    start_scores(scores, opaque_zero());
    pass_turn();
    finish_scores<Masked>(work, tile, scores, softmax);
  }

  __device__ void take_turn_with_values() {
    shared_.transposed_ring.wait_until_full(n_ - 1);
    take_turn();
  }

  // Always 0, but the compiler can't prove it at head sizes from 128. Q K' and P V must share their
  // accumulator registers or they spill, and they share them only if the compiler can't tell that a
  // WGMMA ignores the old values.
  __device__ int opaque_zero() const { return D >= 128 && p_.sequences < 0; }

  __device__ void start_scores(Scores& scores, int add) {
    using QueryTile = Shared::QueryTile;
    using KeyTile = Shared::KeyTile;
    const auto q = KeyMatrix::at(ptx::shared_address(&shared_.q[index_]));
    const auto k = KeyMatrix::at(ptx::shared_address(&shared_.k[n_ % Shared::kStages]));
    shared_.k_ring.wait_until_full(n_);
    wgmma::fence();
    wgmma::mma_e4m3(scores, q, k, add);
#pragma unroll
    for (int chunk = 2; chunk < D / 16; chunk += 2) {
      wgmma::mma_e4m3(scores, q + QueryTile::offset(0, chunk), k + KeyTile::offset(0, chunk), 1);
    }
    wgmma::commit();
  }

  template <bool Masked>
  __device__ void finish_scores(const Work& work, int tile, Scores& scores, Softmax& softmax) {
    wgmma::wait_for(scores);
    free_stage(shared_.k_ring, n_++);
    if constexpr (Masked) {
      softmax.update_masked(p_, work, row(), work.first_key + tile * kPrefillKeys, scores);
    } else {
      softmax.update(scores);
    }
  }

  // Starts P V for the rows of the transposed V from 2 * `first` on.
  template <int Count>
  __device__ void start_values(float (&product)[Count], const Softmax& softmax, int first,
                               int add) {
    const auto& tile = shared_.transposed[(n_ - 1) % Shared::kStages];
    const auto v = ValueMatrix::at(ptx::shared_address(&tile)) + 2 * first * kPrefillKeys;
    wgmma::fence();
    wgmma::mma_e4m3(product, softmax.probabilities[0], v, add);
#pragma unroll
    for (int i = 1; i < kPrefillKeys / 32; ++i) {
      wgmma::mma_e4m3(product, softmax.probabilities[i], v + 32 * i, 1);
    }
    wgmma::commit();
  }

  // Adds P V to the output, 128 columns at a time. It calls `started` once all WGMMAs are issued.
  template <typename Started>
  __device__ void add_values(Softmax& softmax, Scores& scores, Started started) {
    constexpr int kCount = lesser(D, 128) / 2;
    const auto add = [&](float (&product)[kCount], int first) {
      const bool last = first + kCount == D / 2;
      start_values(product, softmax, first, opaque_zero());
      if (last) started();
      wgmma::wait_for(product);
      if (last) free_stage(shared_.transposed_ring, n_ - 1);
      softmax.add(product, first);
      softmax.fence_operand();
    };
    if constexpr (D >= 128) {
      add(scores, 0);
      if constexpr (D == 256) add(scores, kCount);
    } else {
      float product[kCount];
      add(product, 0);
    }
  }

  const Params& p_;
  Shared& shared_;
  const int index_;
  uint32_t n_ = 0;  // tiles whose scores are done
};

}  // namespace ebbtide::attention
