// The consumer warpgroup, which computes attention for up to N query rows.
//
// Keys lie along the MMA's side of 64 and rows along its other side, so the work grows with the
// rows. The probabilities keep 11 bits, and pass between the warps through shared memory.
#pragma once

#include "attention/decode/products.cuh"
#include "attention/decode/softmax.cuh"

namespace ebbtide::attention {

template <int D, int N>
class DecodeConsumer {
  using Shared = DecodeShared<D, N>;
  using KeyTile = Shared::KeyTile;
  using Softmax = DecodeSoftmax<D, N>;
  static constexpr int kBatch = (N == 64 && D > 64) || (N == 16 && D == 256) ? 1 : 2;

 public:
  __device__ DecodeConsumer(const Params& p, Shared& shared) : p_(p), shared_(shared) {}

  // `index` counts the CTA's work items.
  __device__ void attend(const Partials& partials, const Work& work, uint32_t index) {
    const Queries<D, N>& queries = shared_.queries[index % Shared::kQueryStages];
    const Range common = p_.softcap > 0 ? Range{} : keys_seen(p_, work.rows, work.rows.count - 1, 0);
    const int first = work.first_key, end = first + work.tiles * KeyTile::kHeight;
    Softmax softmax(shared_.notes);
    n_ = uniform(n_);
    shared_.query_ring.wait_until_full(index);
    for (int key = first; key < end; key += KeyTile::kHeight, ++n_) {
      const bool is_edge = key < common.begin || key + KeyTile::kHeight > common.end;
      typename Softmax::Scores scores;
      multiply_keys(scores, queries);
      softmax.to_logits(scores, queries);
      if (is_edge) softmax.mask(p_, scores, queries, key);
      if (key + KeyTile::kHeight == end) shared_.query_ring.free(index);
      softmax.update(scores, key == first, shared_.probabilities);
      shared_.v_ring.wait_until_full(n_);
      if (is_edge) clear_values({work.keys.begin - key, work.keys.end - key});
      wgmma::fence_shared_stores();
      synchronise_consumer();
      softmax.add_to_sums(shared_.probabilities);
      multiply_values(softmax.out);
    }
    softmax.store(p_, partials, work);
  }

 private:
  __device__ void multiply_keys(Softmax::Scores& scores, const Queries<D, N>& queries) {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t own = ptx::shared_address(&shared_.k[n_ % Shared::kStages]) +
                         KeyTile::offset(16 * consumer_warp() + lane % 16, lane / 16);
    shared_.k_ring.wait_until_full(n_);
    multiply_tile<kBatch, N>(
        scores, queries.panels, false,
        [&](auto& words, int block, int panel) {
          ptx::load_matrices(words, KeyTile::moved(own, 64 * block, panel));
        },
        [](uint32_t upper, uint32_t lower) { return Widened(upper, lower); },
        [&] { shared_.k_ring.free(n_); });
  }

  // A warp's 16 columns of a block come out with the even ones first.
  __device__ void multiply_values(Softmax::Outputs& out) {
    const uint32_t own = ptx::shared_address(&shared_.v[n_ % Shared::kStages]) +
                         KeyTile::offset(threadIdx.x % kWarpSize, consumer_warp());
    multiply_tile<kBatch, N>(
        out, shared_.probabilities, true,
        [&](auto& words, int block, int panel) {
          ptx::load_matrices_transposed(words, KeyTile::moved(own, 16 * panel, 4 * block));
        },
        [](uint32_t first, uint32_t second) {
          return Widened(column_of_pairs(first, second, false),
                         column_of_pairs(first, second, true));
        },
        [&] { shared_.v_ring.free(n_); });
  }

  // Values of keys outside `kept` become zeros, since an unused slot may hold NaN.
  __device__ void clear_values(Range kept) {
    KeyTile& tile = shared_.v[n_ % Shared::kStages];
    uint4* chunks = reinterpret_cast<uint4*>(tile.bytes);
#pragma unroll
    for (int i = 0; i < sizeof(tile) / 16; i += wgmma::kThreads) {
      const uint32_t chunk = i + threadIdx.x % wgmma::kThreads;
      if (!kept.holds(chunk / KeyTile::kBlockChunks % KeyTile::kHeight)) chunks[chunk] = {};
    }
  }

  const Params& p_;
  Shared& shared_;
  uint32_t n_ = 0;  // tiles that are done
};

}  // namespace ebbtide::attention
