// A consumer warpgroup, which computes attention for up to N query rows.
//
// Two consumers take every other tile, so that one's softmax overlaps the other's products. The one
// with a work's last tile adds the other's results to its own, and stores them. Where a CTA has
// several short works, they take every other work instead.
//
// Keys lie along the MMA's side of 64 and rows along its other side, so the work grows with the
// rows. The probabilities keep 11 bits, and pass between the warps through shared memory.
#pragma once

#include "attention/decode/products.cuh"
#include "attention/decode/softmax.cuh"
#include "attention/decode/stager.cuh"

namespace ebbtide::attention {

template <int D, int N>
class DecodeConsumer {
  using Shared = DecodeShared<D, N>;
  using KeyTile = Shared::KeyTile;
  using Softmax = DecodeSoftmax<D, N>;
  static constexpr int kConsumers = Shared::kConsumers;

 public:
  __device__ DecodeConsumer(const Params& p, Shared& shared)
      : p_(p), shared_(shared), index_(warp_index() / 4 - 1), goes_next_(index_ == 0) {}

  // `ordinal` counts the CTA's work items.
  __device__ void attend(const Partials& partials, const Work& work, uint32_t ordinal) {
    if (ordinal == 0) stage_first_queries(work);
    const Queries<D, N>& queries = shared_.queries[ordinal % Shared::kQueryStages];
    const uint32_t begin = uniform(done_), end = done_ = uniform(begin + work.tiles);
    const uint32_t tiles = end - begin, step = is_shared(tiles) ? 2 : 1;
    const uint32_t first = goes_next_ ? begin : step == 2 ? begin + 1 : end;
    if (kConsumers > 1) goes_next_ ^= step == 1 || tiles % 2;
    shared_.query_ring.wait_until_full(ordinal);
    if (first == end) return shared_.query_ring.free(ordinal);
    const Range common =
        p_.softcap > 0 ? Range{} : keys_seen(p_, work.rows, work.rows.count - 1, 0);
    Softmax softmax(shared_.notes[index_]);
    for (n_ = first;; n_ += step) {
      const int key = work.first_key + (n_ - begin) * KeyTile::kHeight;
      const bool is_edge = key < common.begin || key + KeyTile::kHeight > common.end;
      const bool is_last = n_ + step >= end;
      typename Softmax::Scores scores;
      multiply_keys(scores, queries);
      softmax.load_terms();
      finish_products(scores);
      if (is_edge) softmax.mask(p_, scores, queries, key);
      softmax.settle_references(scores, queries, n_ == first);
      if (is_last) shared_.query_ring.free(ordinal);
      softmax.exponentiate(scores, probabilities());
      wait_for_values(is_edge, {work.keys.begin - key, work.keys.end - key});
      multiply_values(softmax.out);
      finish_products(softmax.out);
      if (is_last) break;
    }
    finish(partials, work, softmax, step == 2, n_ == end - 1);
  }

 private:
  // The stagers work ahead, but for a CTA's first work the consumers are idle, and more of them.
  __device__ void stage_first_queries(const Work& work) {
    QueryStager<D, N>(p_, shared_.queries[0]).stage(work, warp_index() - 4, 4 * kConsumers);
    ptx::named_barrier(1 + kConsumers, kConsumers * wgmma::kThreads);
  }

  __device__ Softmax::Probabilities& probabilities() const { return shared_.probabilities[index_]; }

  // Whether both consumers take tiles of a work. Without `split_keys`, the batch must not decide.
  __device__ bool is_shared(uint32_t tiles) const {
    const bool has_others = p_.deal.rounds > 1 && p_.split_keys;
    return kConsumers > 1 && tiles > (has_others ? Shared::kStages / 2 : 1);
  }

  // An mbarrier tells only neighbouring phases apart. A stage's previous tile may have been the
  // other consumer's, and then only its having been freed shows that it has landed. The tile before
  // that one is known to be free, since a consumer skips less than a lap of the ring.
  __device__ void wait_for_tile(Pipeline<Shared::kStages>& ring) const {
    if constexpr (kConsumers > 1) ring.wait_until_free(n_);
    ring.wait_until_full(n_);
  }

  __device__ void finish(const Partials& partials, const Work& work, Softmax& softmax,
                         bool is_handed, bool has_last_tile) {
    if constexpr (kConsumers == 1) {
      softmax.store(p_, partials, work, nullptr);
    } else if (has_last_tile) {
      if (is_handed) shared_.handover_ring.wait_until_full(handovers_);
      softmax.store(p_, partials, work, is_handed ? &shared_.handover : nullptr);
      if (is_handed) shared_.handover_ring.free(handovers_++);
    } else {
      shared_.handover_ring.wait_until_free(handovers_);
      softmax.hand_over(shared_.handover);
      shared_.handover_ring.full_barrier(handovers_++).arrive();
    }
  }

  __device__ void multiply_keys(Softmax::Scores& scores, const Queries<D, N>& queries) {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t own = ptx::shared_address(&shared_.k[n_ % Shared::kStages]) +
                         KeyTile::offset(16 * consumer_warp() + lane % 16, lane / 16);
    wait_for_tile(shared_.k_ring);
    multiply_tile<N>(
        scores, queries.panels, false,
        [&](auto& words, int block, int panel) {
          ptx::load_matrices(words, KeyTile::moved(own, 64 * block, panel));
        },
        [](uint32_t upper, uint32_t lower) { return Widened(upper, lower); }, [] {});
    shared_.k_ring.free(n_);
  }

  // This also fences the probabilities for WGMMA.
  __device__ void wait_for_values(bool is_edge, Range kept) {
    wait_for_tile(shared_.v_ring);
    if (is_edge) clear_values(shared_.v[n_ % Shared::kStages], kept, consumer_warp(), 4);
    wgmma::fence_shared_stores();
  }

  // A warp's 16 columns of a block come out with the even ones first.
  __device__ void multiply_values(Softmax::Outputs& out) {
    const uint32_t own = ptx::shared_address(&shared_.v[n_ % Shared::kStages]) +
                         KeyTile::offset(threadIdx.x % kWarpSize, consumer_warp());
    multiply_tile<N>(
        out, probabilities(), true,
        [&](auto& words, int block, int panel) {
          ptx::load_matrices_transposed(words, KeyTile::moved(own, 16 * panel, 4 * block));
        },
        [](uint32_t first, uint32_t second) {
          return Widened(column_of_pairs(first, second, false),
                         column_of_pairs(first, second, true));
        },
        [] { synchronise_consumer(); });
    shared_.v_ring.free(n_);
  }

  const Params& p_;
  Shared& shared_;
  const int index_;
  bool goes_next_;         // whether the other consumer had the previous work's last tile
  uint32_t n_, done_ = 0;  // the CTA's tiles before this one, and in all its work so far
  uint32_t handovers_ = 0;
};

}  // namespace ebbtide::attention
