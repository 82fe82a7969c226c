// The chunked kernel's shared memory: a ring of stages, each of which holds a chunk.
#pragma once

#include "common/wgmma.cuh"
#include "delta/chunk/inverse.cuh"

namespace ebbtide::delta::chunk {

constexpr int kWarpgroupWarps = wgmma::kThreads / kWarpSize;
constexpr int kMaxSharedBytes = 227 * 1024;

// A lower triangular matrix as WGMMA's right operand. It has bands of up to 32 rows, each of which
// ends with its last block on the diagonal.
template <typename T, int Tokens>
class Triangle {
  static constexpr int kBandRows = Tokens < 32 ? Tokens : 32;
  static constexpr int kBandBlocks = kBandRows / kBlock, kBands = Tokens / kBandRows;

 public:
  __device__ Block& at(int row, int column) {
    return panels_[first_panel(row / kBandBlocks) + column][row % kBandBlocks];
  }

  // What a row's band holds to the right of the diagonal.
  __device__ void clear_beyond_diagonal(int row) {
    if (row % kBandBlocks < kBandBlocks - 1) at(row, row + 1).store({});
  }

  // Starts d = a M', plus d if `add`.
  __device__ void multiply(float (&d)[Tokens / 2], const Fragment (&a)[Tokens / kBlock], bool add) {
    const auto first = wgmma::Matrix<128>::at(ptx::shared_address(panels_));
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int j = 0; j < (band + 1) * kBandBlocks; ++j) {
        const wgmma::Panel panel{(first + (first_panel(band) + j) * sizeof(panels_[0])).location};
        wgmma::multiply_16<T, kBandRows>(d + band * kBandRows / 2, a[j], panel, add || j > 0);
      }
    }
  }

 private:
  __device__ static constexpr int first_panel(int band) {
    return band * (band + 1) / 2 * kBandBlocks;
  }

  Block panels_[kBands * (kBands + 1) / 2 * kBandBlocks][kBandBlocks];
};

template <int Tokens, int Halves>
struct StageBase {
  static constexpr int kTokens = Tokens, kHalves = Halves;

  KeyTile<Tokens> q, k;
  ValueTile<Tokens> v[Halves];  // and then the outputs
};

// What the scan takes from a chunk, apart from its keys and decay. scan.cuh has the formulas.
template <int Tokens>
struct Operands {
  // Where keys repeat, a row's entries cancel. bf16 would then lose 10% of the state.
  Triangle<__half, Tokens> solve;
  Triangle<Bf16, Tokens> scores;
  Vector<Tokens> read_scale, write_scale, out_scale;
};

// GDN's. Its decays go into the vectors and the triangles, so q and k stay as they are.
template <int Halves>
struct HeadGateStage : StageBase<chunk_tokens(false), Halves> {
  static constexpr bool kPerChannel = false;
  static constexpr int kTokens = chunk_tokens(false);
  static constexpr int kPreparingWarps = kWarpgroupWarps;
  using Scratch = Substitution<kTokens / kBlock>;

  Operands<kTokens> operands;
  Vector<kTokens> log_decay;  // in base 2, from the chunk's start to each token
  Vector<kTokens> beta, key_scale;
  float decay;

  __device__ const KeyTile<kTokens>& written_keys() const { return this->k; }
};

// KDA's. Its q and k are decayed in place, and the keys that are written replace g.
template <int Halves, typename Gate>
struct ChannelGateStage : StageBase<chunk_tokens(true), Halves> {
  static constexpr bool kPerChannel = true;
  static constexpr int kTokens = chunk_tokens(true);
  static constexpr int kPreparingWarps = 1;
  struct Scratch {};

  SwizzledTile<kTokens, kHeadDim * sizeof(Gate)> g;
  Operands<kTokens> operands;
  Vector<kHeadDim> decay;

  __device__ KeyTile<kTokens>& written_keys() { return reinterpret_cast<KeyTile<kTokens>&>(g); }
};

// Each completes once for every chunk that its stage holds.
struct StageBarriers {
  ptx::BulkCopies keys_loaded, values_loaded, prepared, scanned;
};

// Beside one warpgroup that moves data, three scan or prepare.
template <typename StageType>
struct Shared {
  using Stage = StageType;
  static constexpr int kPreparers = 3 - Stage::kHalves;
  static constexpr int kThreads = 4 * wgmma::kThreads;
  static constexpr int kStages =
      (kMaxSharedBytes - 1024 - kPreparers * sizeof(typename Stage::Scratch)) / sizeof(Stage);
  static_assert(kStages * sizeof(StageBarriers) < 1024);

  Stage stages[kStages];
  typename Stage::Scratch scratch[kPreparers];
  StageBarriers barriers[kStages];

  // One thread for each stage.
  __device__ void open(int stage) {
    barriers[stage].keys_loaded.open(Stage::kPerChannel ? 1 : 2);  // the copies, and GDN's gates
    barriers[stage].values_loaded.open();
    barriers[stage].prepared.open(Stage::kPreparingWarps);
    barriers[stage].scanned.open(Stage::kHalves * kWarpgroupWarps);
  }

  // A chunk's place in the ring.
  struct Place {
    Stage& stage;
    StageBarriers& barriers;
    int round;

    __device__ void wait(ptx::BulkCopies StageBarriers::* barrier) const {
      (barriers.*barrier).wait(round);
    }

    // Until the chunk before it here has been scanned. The round before the first counts as done.
    __device__ void wait_until_free() const { barriers.scanned.wait(round - 1); }

    // A whole warp, whose stores WGMMA or TMA will read.
    __device__ void publish(ptx::BulkCopies StageBarriers::* barrier) const {
      wgmma::publish_stores();
      __syncwarp();
      if (lane_index() == 0) (barriers.*barrier).arrive();
    }
  };

  __device__ Place operator[](unsigned chunk) {
    return {stages[chunk % kStages], barriers[chunk % kStages], static_cast<int>(chunk / kStages)};
  }
};

// What follows a short chunk in memory may be anything, NaN too. `thread` counts the preparing
// ones.
template <typename Place>
__device__ inline void clear_past_end(const Place& place, int count, int thread) {
  auto& stage = place.stage;
  using Stage = std::remove_reference_t<decltype(stage)>;
  constexpr int kRowChunks = kRowBytes / 16;
  place.wait(&StageBarriers::values_loaded);
#pragma unroll 1
  for (int i = count * kRowChunks + thread; i < Stage::kTokens * kRowChunks;
       i += Stage::kPreparingWarps * kWarpSize) {
    const auto clear = [&](auto& tile) {
#pragma unroll
      for (int block = 0; block < tile.kBlocks; ++block) {
        reinterpret_cast<uint4*>(tile.bytes)[block * Stage::kTokens * kRowChunks + i] = {};
      }
    };
    clear(stage.q), clear(stage.k);
#pragma unroll
    for (auto& tile : stage.v) clear(tile);
  }
}

// The matrix whose rows are a tile's tokens, over channels 16 * step and on.
template <int Tokens>
__device__ inline wgmma::Matrix<128> channels_of(const KeyTile<Tokens>& tile, int step) {
  return wgmma::Matrix<128>::at(ptx::shared_address(&tile)) + tile.offset(0, 2 * step);
}

}  // namespace ebbtide::delta::chunk
