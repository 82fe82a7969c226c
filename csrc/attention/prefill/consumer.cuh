// A consumer warpgroup, which computes attention for 64 query rows with WGMMA.
//
// In its turn, it starts the previous tile's P V and the next tile's Q K'.
#pragma once

#include "attention/prefill/queries.cuh"
#include "attention/prefill/shared.cuh"
#include "attention/prefill/softmax.cuh"
#include "attention/prefill/turns.cuh"

namespace ebbtide::attention {

template <int D>
class Consumer {
  using Softmax = PrefillSoftmax<D>;
  static constexpr int kConsumers = prefill_consumers(D);

 public:
  using Shared = PrefillShared<D, kConsumers>;

  __device__ Consumer(const Params& p, Shared& shared) : p_(p), shared_(shared) {}

  __device__ void attend(const Partials& partials, const Work& work) {
    if (first_row() >= work.rows.count) return skip_work(work.tiles);
    Softmax softmax;
    stage_queries(work, softmax);
    const Range unmasked = unmasked_tiles(p_, work, first_row(), first_row() + kConsumerRows - 1);
    const int tiles = work.tiles;
    n_ = uniform(n_);

    Scores scores;
    turns_.take();
    multiply_keys(scores, 0);
    const bool cancels =
        may_cancel(work, shared_.q[turns_.own], keys(), {softmax.to_logit[0], softmax.to_logit[1]});
    // Once the warp's scores are exact, this is 0 and no tile is plain.
    int plain_end = uniform(cancels ? 0 : max(unmasked.end, 1));
    for (int tile = 0; tile < tiles;) {
      const bool is_edge = !unmasked.holds(tile);
      const bool is_exact = weigh_any_tile(work, tile, is_edge, plain_end == 0, scores, softmax);
      plain_end = uniform(is_exact ? 0 : plain_end);
      do {
        const bool is_last = ++tile == tiles;
        shared_.transposed_ring.wait_until_full(n_ - 1);
        turns_.take();
        if (is_last) {
          add_values(softmax, scores, [&] { turns_.pass(); });
          break;
        }
        add_values(softmax, scores, [] {});
        multiply_keys(scores, opaque_zero());
      } while (unmasked.begin <= tile && tile < plain_end && weigh_plain_tile(scores, softmax));
    }
    softmax.store(p_, partials, work, row());
  }

  __device__ void finish() const { turns_.finish(); }

 private:
  __device__ int first_row() const { return turns_.own * kConsumerRows; }

  __device__ int row() const {
    const uint32_t thread = ptx::fresh_thread_index() % wgmma::kThreads;
    return first_row() + thread / kWarpSize * 16 + thread % kWarpSize / 4;
  }

  // A consumer with no rows must still pass its turns and free its stages, or the others hang. No
  // WGMMA joins its lanes, and one that polled a stage after its refill would miss the phase.
  __device__ void skip_work(int tiles) {
    for (int tile = 0; tile < tiles; ++tile, ++n_) {
      turns_.take(), turns_.pass();
      shared_.k_ring.wait_until_full(n_);
      __syncwarp();
      free_stage(shared_.k_ring, n_);
      shared_.transposed_ring.wait_until_full(n_);
      __syncwarp();
      free_stage(shared_.transposed_ring, n_);
    }
    turns_.take(), turns_.pass();
  }

  // Overwriting the query tile is safe: every warp's WGMMAs on the previous queries ended before it
  // took the turn that followed them.
  __device__ void stage_queries(const Work& work, Softmax& softmax) {
    const QueryShare<D, 2> share(p_, work.rows, row());
    const auto narrow = [&]<typename T>() {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int own = row() % kConsumerRows + 8 * half;
        const Gain gain = share.template narrow<T>(half, shared_.q[turns_.own], own);
        softmax.to_logit[half] = work.logit_scale * gain.inverse();
      }
    };
    p_.q.dtype == DType::kBFloat16 ? narrow.template operator()<__nv_bfloat16>()
                                   : narrow.template operator()<__half>();
    wgmma::fence_shared_stores();
    turns_.synchronise();
  }

  // Always 0, but the compiler can't prove it at head sizes from 128. Q K' and P V must share their
  // accumulator registers or they spill, and they share them only if the compiler can't tell that a
  // WGMMA ignores the old values.
  __device__ int opaque_zero() const { return D >= 128 && p_.sequences < 0; }

  __device__ const Shared::KeyTile& keys() const { return shared_.k[n_ % Shared::kStages]; }

  // Ends the turn with Q K'.
  __device__ void multiply_keys(Scores& scores, int add) {
    shared_.k_ring.wait_until_full(n_);
    start_scores(scores, shared_.q[turns_.own], keys(), add);
    turns_.pass();
    wgmma::wait_for(scores);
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
      if (is_exact) multiply_exactly(scores, shared_.q[turns_.own], keys());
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

  // Adds P V to the output, 128 columns at a time. It calls `started` once all WGMMAs are issued.
  template <typename Started>
  __device__ void add_values(Softmax& softmax, Scores& scores, Started started) {
    constexpr int kCount = lesser(D, 128) / 2;
    const auto add = [&](float (&product)[kCount], int first) {
      const bool last = first + kCount == D / 2;
      start_values(product, softmax.probabilities, shared_.transposed[(n_ - 1) % Shared::kStages],
                   first, opaque_zero());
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
  const Turns<kConsumers> turns_;
  uint32_t n_ = 0;  // tiles whose scores are done
};

}  // namespace ebbtide::attention
