// A consumer warpgroup for 32 query rows, whose queries and probabilities keep 8 bits.
//
// A thread has two rows of each WGMMA. Its upper one holds a query row's leading e4m3 part, and its
// lower one the remainder. So the parts' results meet in one thread, and only need adding.
//
// The next tile's Q K' runs during a tile's exponentials. Up to head size 128, P V runs while those
// scores are read.
#pragma once

#include "attention/prefill/shared.cuh"
#include "attention/prefill/two_part_softmax.cuh"

namespace ebbtide::attention {

template <int D>
class TwoPartConsumer {
  static constexpr int kRows = kConsumerRows / 2;
  static constexpr int kLastProduct = D == 256 ? 64 : 0;
  using Softmax = TwoPartSoftmax<D>;
  using Product = float[lesser(D, 128) / 2];  // P V for up to 128 columns

 public:
  using Shared = PrefillShared<D, kTwoPartRows / kRows>;

  __device__ TwoPartConsumer(const Params& p, Shared& shared)
      : p_(p), shared_(shared), index_(warp_index() / 4 - 1) {}

  __device__ void attend(const Partials& partials, const Work& work) {
    Softmax softmax;
    stage_queries(work, softmax);
    attend_to_all_but_last_values(work, softmax);
    Product product;
    softmax.exponentiate();
    start_product(softmax, product);
    add_product(softmax, product);
    softmax.store(p_, partials, work, row());
  }

  __device__ void finish() const {}

 private:
  __device__ static int warp() { return threadIdx.x / kWarpSize % 4; }
  __device__ static int quad() { return threadIdx.x % kWarpSize / 4; }
  __device__ int row() const { return index_ * kRows + 8 * warp() + quad(); }
  __device__ Shared::QueryTile& queries() const { return shared_.q[index_]; }
  __device__ const Shared::KeyTile& keys() const { return shared_.k[n_ % Shared::kStages]; }
  __device__ void synchronise() const { ptx::named_barrier(1 + index_, wgmma::kThreads); }

  __device__ void stage_queries(const Work& work, Softmax& softmax) {
    const QueryShare<D, 1> share(p_, work.rows, row());
    synchronise();  // Every warp's WGMMAs on the previous queries have ended.
    const int upper = 16 * warp() + quad();
    const Gain gain = p_.q.dtype == DType::kBFloat16
                          ? share.template split<__nv_bfloat16>(queries(), upper)
                          : share.template split<__half>(queries(), upper);
    softmax.to_logit = work.logit_scale * gain.inverse();
    wgmma::fence_shared_stores();
    synchronise();
  }

  // On return, `softmax` has read the last tile's scores.
  __device__ void attend_to_all_but_last_values(const Work& work, Softmax& softmax) {
    const Range unmasked = unmasked_tiles(p_, work, index_ * kRows, index_ * kRows + kRows - 1);
    const int tiles = uniform(work.tiles);
    n_ = uniform(n_);
    int tile = 0;
    Scores scores;
    const auto read_is_large = [&](bool may_mask) {
      const int key = work.first_key + tile * kPrefillKeys;
      const bool is_edge = may_mask && !unmasked.holds(tile);
      return __any_sync(kAllLanes, softmax.read(p_, work, row(), key, is_edge, scores));
    };
    const auto start_next_scores = [&] {
      shared_.k_ring.wait_until_full(n_);
      start_scores(scores, queries(), keys(), 0);
    };

    start_next_scores();
    wgmma::wait_for(scores);
    bool is_exact = may_cancel(work, queries(), keys(), {softmax.to_logit, softmax.to_logit});
    while (true) {
      // From the first tile with a large logit on, the warp computes the scores again, exactly.
      for (;; is_exact = true) {
        if (is_exact) multiply_exactly(scores, queries(), keys());
        if (!read_is_large(true) || is_exact) break;
      }
      for (bool is_plain = true; is_plain;) {
        free_stage(shared_.k_ring, n_++);
        if (++tile == tiles) return;
        Product product;
        start_next_scores();
        softmax.exponentiate();
        start_product(softmax, product);
        wgmma::wait_for<1>(scores);
        is_plain = !read_is_large(false) && !is_exact && unmasked.holds(tile);
        add_product(softmax, product);
      }
    }
  }

  // Starts P V for the last 128 columns. At head size 256, it first adds the others.
  __device__ void start_product(Softmax& softmax, Product& product) {
    shared_.transposed_ring.wait_until_full(n_ - 1);
    const auto& values = shared_.transposed[(n_ - 1) % Shared::kStages];
    if constexpr (D == 256) {
      start_values(product, softmax.probabilities, values, 0, 0);
      wgmma::wait_for(product);
      softmax.add(product, 0);
    }
    start_values(product, softmax.probabilities, values, kLastProduct, 0);
  }

  __device__ void add_product(Softmax& softmax, Product& product) {
    wgmma::wait_for(product);
    free_stage(shared_.transposed_ring, n_ - 1);
    softmax.add(product, kLastProduct);
  }

  const Params& p_;
  Shared& shared_;
  const int index_;
  uint32_t n_ = 0;  // tiles whose scores are done
};

}  // namespace ebbtide::attention
