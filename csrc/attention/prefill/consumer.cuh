// A consumer warpgroup, which computes attention for 64 query rows with WGMMA.
//
// The consumers use ping-pong scheduling: they take turns at the tensor cores. In its turn, one
// starts the previous tile's P V and the next tile's Q K', while the others work on their softmax.
// In a relay a turn lasts for a whole work, and the others stage queries or store results
// meanwhile.
#pragma once

#include "attention/prefill/queries.cuh"
#include "attention/prefill/shared.cuh"
#include "attention/prefill/softmax.cuh"

namespace ebbtide::attention {

template <int D, bool Relays>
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

  // `ordinal` counts the CTA's work items.
  __device__ void attend(const Partials& partials, const Work& work, uint32_t ordinal) {
    if (Relays && ordinal % kConsumers != index_) {
      n_ += work.tiles;
      return;
    }
    if (first_row() >= work.rows.count) return skip_work(work.tiles);
    Softmax softmax;
    stage_queries(work, softmax);
    const Range unmasked = unmasked_tiles(work);
    const int tiles = work.tiles;
    n_ = uniform(n_);

    Scores scores;
    take_turn();
    multiply_keys(scores, 0);
    // Once the warp's scores are exact, this is 0 and no tile is plain.
    int plain_end = uniform(may_cancel(work, softmax) ? 0 : max(unmasked.end, 1));
    for (int tile = 0; tile < tiles;) {
      const bool is_edge = !unmasked.holds(tile);
      const bool is_exact = weigh_any_tile(work, tile, is_edge, plain_end == 0, scores, softmax);
      plain_end = uniform(is_exact ? 0 : plain_end);
      do {
        const bool is_last = ++tile == tiles;
        shared_.transposed_ring.wait_until_full(n_ - 1);
        if (!Relays) take_turn();
        if (is_last) {
          add_values(softmax, scores, [&] { pass_turn(); });
          break;
        }
        add_values(softmax, scores, [] {});
        multiply_keys(scores, opaque_zero());
      } while (unmasked.begin <= tile && tile < plain_end && weigh_plain_tile(scores, softmax));
    }
    softmax.store(p_, partials, work, row());
  }

  // Takes the turn that was passed last, so that no named barrier is left with pending arrivals.
  __device__ void finish(uint32_t works) {
    if (index_ == (Relays ? works % kConsumers : 0)) take_turn();
  }

 private:
  __device__ int first_row() const { return Relays ? 0 : index_ * kConsumerRows; }

  __device__ int row() const {
    const uint32_t thread = ptx::fresh_thread_index() % wgmma::kThreads;
    return first_row() + thread / kWarpSize * 16 + thread % kWarpSize / 4;
  }

  __device__ void take_turn() { ptx::named_barrier(kTurnBarriers + index_, 2 * wgmma::kThreads); }

  __device__ void pass_turn() {
    ptx::arrive_at_barrier(kTurnBarriers + (index_ + 1) % kConsumers, 2 * wgmma::kThreads);
  }

  // A consumer with no rows must still pass its turns and free its stages, or the others hang. No
  // WGMMA joins its lanes, and one that polled a stage after its refill would miss the phase.
  __device__ void skip_work(int tiles) {
    for (int tile = 0; tile < tiles; ++tile, ++n_) {
      take_turn(), pass_turn();
      shared_.k_ring.wait_until_full(n_);
      __syncwarp();
      free_stage(shared_.k_ring, n_);
      shared_.transposed_ring.wait_until_full(n_);
      __syncwarp();
      free_stage(shared_.transposed_ring, n_);
    }
    take_turn(), pass_turn();
  }

  __device__ static void free_stage(Pipeline<Shared::kStages>& ring, uint32_t n) {
    if (threadIdx.x % kWarpSize == 0) ring.free(n);
  }

  // Overwriting the query tile is safe: every warp's WGMMAs on the previous queries ended before it
  // took the turn that followed them.
  __device__ void stage_queries(const Work& work, Softmax& softmax) {
    const QueryShare<D> share(p_, work.rows, row());
    const auto narrow = [&]<typename T>() {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int own = row() % kConsumerRows + 8 * half;
        const Gain gain = share.template narrow<T>(half, shared_.q[index_], own);
        softmax.to_logit[half] = work.logit_scale * gain.inverse();
      }
    };
    p_.q.dtype == DType::kBFloat16 ? narrow.template operator()<__nv_bfloat16>()
                                   : narrow.template operator()<__half>();
    wgmma::fence_shared_stores();
    ptx::named_barrier(kQueryBarriers + index_, wgmma::kThreads);
  }

  // The tiles in which each of the warpgroup's rows sees every key.
  __device__ Range unmasked_tiles(const Work& work) const {
    if (!are_raw_scores_ordered(p_, work)) return {};
    const int first = first_row(), last = first + kConsumerRows - 1;
    const Range common = keys_seen(p_, work.rows, last, first);
    return {ceil_div(common.begin - work.first_key, kPrefillKeys),
            min((common.end - work.first_key) / kPrefillKeys, work.tiles)};
  }

  // Always 0, but the compiler can't prove it at head sizes from 128. Q K' and P V must share their
  // accumulator registers or they spill, and they share them only if the compiler can't tell that a
  // WGMMA ignores the old values.
  __device__ int opaque_zero() const { return D >= 128 && p_.sequences < 0; }

  __device__ const Shared::KeyTile& keys() const { return shared_.k[n_ % Shared::kStages]; }

  // Ends the turn with Q K'.
  __device__ void multiply_keys(Scores& scores, int add) {
    using QueryTile = Shared::QueryTile;
    using KeyTile = Shared::KeyTile;
    const auto q = KeyMatrix::at(ptx::shared_address(&shared_.q[index_]));
    const auto k = KeyMatrix::at(ptx::shared_address(&keys()));
    shared_.k_ring.wait_until_full(n_);
    wgmma::fence();
    wgmma::mma_e4m3(scores, q, k, add);
#pragma unroll
    for (int chunk = 2; chunk < D / 16; chunk += 2) {
      wgmma::mma_e4m3(scores, q + QueryTile::offset(0, chunk), k + KeyTile::offset(0, chunk), 1);
    }
    wgmma::commit();
    if (!Relays) pass_turn();
    wgmma::wait_for(scores);
  }

  // Looks at the last key of the work's first tile, since a sequence's first is often unlike the
  // rest.
  __device__ bool may_cancel(const Work& work, const Softmax& softmax) const {
    const int key = min(work.keys.end, work.first_key + kPrefillKeys) - 1;
    return key >= max(work.keys.begin, work.first_key) &&
           has_large_product(shared_.q[index_], keys(), key - work.first_key,
                             {softmax.to_logit[0], softmax.to_logit[1]});
  }

  // Turns the scores of an unmasked tile into probabilities, unless it has a large logit.
  __device__ bool weigh_plain_tile(Scores& scores, Softmax& softmax) {
    const float2 scale{softmax.to_logit[0], softmax.to_logit[1]};
    // The vote is on each lane's own maxima, so that it needn't wait for the rows'.
    const float2 tops = lane_maxima(scores), references = softmax.tile_references(tops, scale);
    const float largest = fmaxf(fabsf(tops.x * scale.x), fabsf(tops.y * scale.y));
    const bool is_plain = !__any_sync(kAllLanes, largest > kLargeLogit);
    shared_.k_ring.free_if(is_plain && threadIdx.x % kWarpSize == 0, n_);
    if (!is_plain) return false;
    ++n_;
    softmax.exponentiate(scores, scale, references, references);
    return true;
  }

  // The same for any tile. From the first with a large logit on, the warp computes the scores
  // again, exactly. Returns whether it did.
  __device__ bool weigh_any_tile(const Work& work, int tile, bool is_edge, bool is_exact,
                                 Scores& scores, Softmax& softmax) {
    float2 scale, references;
    while (true) {
      if (is_exact) multiply_exactly(scores, shared_.q[index_], keys());
      scale = {softmax.to_logit[0], softmax.to_logit[1]};
      if (is_edge)
        scale = softmax.mask(p_, work, row(), work.first_key + tile * kPrefillKeys, scores);
      references = softmax.tile_references(lane_maxima(scores), scale);
      if (is_exact || !__any_sync(kAllLanes, softmax.is_large(references))) break;
      is_exact = true;
    }
    free_stage(shared_.k_ring, n_++);
    softmax.exponentiate(scores, scale, references,
                         is_exact ? softmax.follow(references) : references);
    return is_exact;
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
