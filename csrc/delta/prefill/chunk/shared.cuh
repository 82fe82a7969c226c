// The chunked kernel's shared memory: a ring of stages, each of which holds a chunk.
#pragma once

#include "common/wgmma.cuh"
#include "delta/prefill/chunk/inverse.cuh"

namespace ebbtide::delta::chunk {

constexpr int kWarpgroupWarps = wgmma::kThreads / kWarpSize;
constexpr int kMaxSharedBytes = 227 * 1024;
constexpr int kFirstPreparer = 1, kAllPreparers = 3;  // named barriers

__device__ inline void arrive_as_warp(ptx::BulkCopies& barrier) {
  __syncwarp();  // for a lane that goes on to act for the warp
  barrier.arrive();
}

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
  static constexpr int kTokens = Tokens, kHalves = Halves, kScanners = Halves;
  static constexpr bool kOutputs = true, kNormed = false;

  ValueTile<Tokens> v[Halves];  // and then the outputs
};

// What the scan takes from a chunk, apart from its keys and decay. scan.cuh has the formulas.
template <int Tokens>
struct Operands {
  // Where keys repeat, a row's entries cancel. bf16 would then lose 10% of the state.
  Triangle<__half, Tokens> solve;
  Triangle<Bf16, Tokens> scores;
  Vector<Tokens> read_scale, write_scale, out_scale;
  bool solve_overflowed;  // as it can where the recurrence amplifies its state
};

// GDN's. Its decays go into the vectors and the triangles, so q and k stay as they are.
template <int Halves>
struct HeadGateStage : StageBase<chunk_tokens(false), Halves> {
  static constexpr bool kPerChannel = false;
  static constexpr int kTokens = chunk_tokens(false);
  static constexpr int kPreparingWarps = kWarpgroupWarps;
  static constexpr int kCtas = 1;

  KeyTile<kTokens> q, k;
  Operands<kTokens> operands;
  Vector<kTokens> log_decay;  // in base 2, from the chunk's start to each token
  Vector<kTokens> beta, k_scale, column_scale;
  float decay;

  __device__ Rows<KeyTile<kTokens>> queries() { return {q}; }
  __device__ Rows<KeyTile<kTokens>> keys() { return {k}; }
  __device__ const KeyTile<kTokens>& written_keys() const { return k; }
};

// For what a piece of a sequence does to any state, which pieces.h describes. One scanner starts
// from zeros, and the other from the identity and without values.
struct SummaryStage : HeadGateStage<1> {
  static constexpr int kScanners = 2;
  static constexpr bool kOutputs = false;
};

// KDA's. Its q and k are decayed in place, and the keys that are written replace g.
template <int Halves, typename Gate>
struct ChannelGateStage : StageBase<chunk_tokens(true), Halves> {
  static constexpr bool kPerChannel = true;
  static constexpr int kTokens = chunk_tokens(true);
  static constexpr int kPreparingWarps = 1;
  // Preparing is most of the work, so a head's CTAs take its chunks in turn and share the results.
  static constexpr int kCtas = 2 / Halves;

  KeyTile<2 * kTokens> qk;  // in one tile, so that one product takes both
  SwizzledTile<kTokens, kHeadDim * sizeof(Gate)> g;
  Operands<kTokens> operands;
  Vector<kHeadDim> decay;
  union {
    Vector<kTokens> beta;
    StrictTriangle overlaps;  // in bf16, for the wide solve, once beta has been used
  };

  __device__ Rows<KeyTile<2 * kTokens>> queries() { return {qk}; }
  __device__ Rows<KeyTile<2 * kTokens>> keys() { return {qk, kTokens}; }
  __device__ KeyTile<kTokens>& written_keys() { return reinterpret_cast<KeyTile<kTokens>&>(g); }
};

// Its outputs go through the gated norm.
struct NormedStage : HeadGateStage<1> {
  static constexpr bool kNormed = true;
};

template <int Stages>
struct NormShared {
  static constexpr int kWarps = 2 * kWarpgroupWarps;

  // For the sums of squares of a warp's 16 tokens, from the head's other CTA.
  struct Box {
    float4 squares[kBlock / 4];
    ptx::Mailbox mail;
  };

  alignas(16) float weights[kHeadDim];  // over the output's scale
  Box boxes[kWarps][2];
  ptx::BulkCopies barriers[Stages];

  // Completes when the chunk's outputs have left its stage.
  __device__ ptx::BulkCopies& emptied(unsigned chunk) { return barriers[chunk % Stages]; }

  // One warp.
  __device__ void open() {
    if (lane_index() < Stages) barriers[lane_index()].open(wgmma::kThreads);
    if (lane_index() < 2 * kWarps) boxes[lane_index() / 2][lane_index() % 2].mail.open();
  }
};

// Each completes once for every chunk that its stage holds, in this order. Only GDN has
// `multiplied`.
struct StageBarriers {
  ptx::BulkCopies keys_loaded, values_loaded, multiplied, prepared, scanned;
};

// Beside one warpgroup that moves data, three scan or prepare.
template <typename StageType>
struct Shared {
  using Stage = StageType;
  static constexpr int kPreparers = 3 - Stage::kScanners;
  static constexpr int kThreads = 4 * wgmma::kThreads;
  static constexpr int kCluster = Stage::kNormed ? 2 : Stage::kCtas;
  static constexpr int kOtherBytes = 3 * 1024;
  // So many that the same CTA prepares all of a stage's chunks.
  static constexpr int kStages =
      (kMaxSharedBytes - kOtherBytes) / sizeof(Stage) / Stage::kCtas * Stage::kCtas;

  Stage stages[kStages];
  StageBarriers barriers[kStages];
  NormShared<kStages> norm;

  // One thread for each stage. Every lane of a warp arrives, which is as fast as electing one and
  // is what racecheck can follow. For the head's other CTA, one lane does.
  __device__ void open(int stage) {
    constexpr int kScanningWarps = Stage::kScanners * kWarpgroupWarps;
    barriers[stage].keys_loaded.open(1 + kWarpSize);  // the copies, and a warp's gates
    barriers[stage].values_loaded.open(kWarpSize);
    barriers[stage].multiplied.open(wgmma::kThreads);
    barriers[stage].prepared.open(stage % Stage::kCtas == rank() ? kWarpSize : 1);
    barriers[stage].scanned.open((kWarpSize + Stage::kCtas - 1) * kScanningWarps);
  }

  // Among the CTAs that share their preparing.
  __device__ static int rank() { return blockIdx.x % Stage::kCtas; }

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
      arrive_as_warp(barriers.*barrier);
    }

    // Every scanning warp. The stage is free once all CTAs' have called this.
    __device__ void release() const {
      arrive_as_warp(barriers.scanned);
      if (Stage::kCtas > 1 && lane_index() == 0) barriers.scanned.arrive_in(rank() ^ 1);
    }
  };

  __device__ Place operator[](unsigned chunk) {
    return {stages[chunk % kStages], barriers[chunk % kStages], static_cast<int>(chunk / kStages)};
  }

  // Calls take(chunk) for the share of one of the `Teams` teams that each CTA has for a job. A team
  // skips rounds of a stage, so it must wait until that is free before it waits for anything else.
  template <int Teams, typename Take>
  __device__ static void in_turns(int team, int chunks, Take take) {
    constexpr int kStep = Teams * Stage::kCtas;
    static_assert(kStep <= kStages, "a team must not get two rounds ahead of a barrier");
#pragma unroll 1
    for (int chunk = team * Stage::kCtas + rank(); chunk < chunks; chunk += kStep) take(chunk);
  }
};

// What follows a short chunk in memory may be anything, NaN too. `thread` counts the preparing
// ones.
template <typename Stage>
__device__ inline void clear_past_end(Stage& stage, int count, int thread) {
  constexpr int kRowChunks = kRowBytes / 16;
#pragma unroll 1
  for (int i = count * kRowChunks + thread; i < Stage::kTokens * kRowChunks;
       i += Stage::kPreparingWarps * kWarpSize) {
    const auto clear = [&](auto rows) {
      auto& [tile, first] = rows;
#pragma unroll
      for (int block = 0; block < tile.kBlocks; ++block) {
        reinterpret_cast<uint4*>(tile.bytes)[(block * tile.kHeight + first) * kRowChunks + i] = {};
      }
    };
    clear(stage.queries()), clear(stage.keys());
  }
}

// The matrix whose rows are a tile's tokens, over channels 16 * step and on.
template <int Tokens>
__device__ inline wgmma::Matrix<128> channels_of(const KeyTile<Tokens>& tile, int step) {
  return wgmma::Matrix<128>::at(ptx::shared_address(&tile)) + tile.offset(0, 2 * step);
}

}  // namespace ebbtide::delta::chunk
