// The chunked kernel's shared memory: a ring of stages, each of which holds a chunk.
#pragma once

#include "common/wgmma.cuh"
#include "delta/prefill/chunk/inverse.cuh"

namespace ebbtide::delta::chunk {

constexpr int kWarpgroupWarps = wgmma::kThreads / kWarpSize;
constexpr int kMaxSharedBytes = 227 * 1024;
constexpr int kFirstPreparer = 1, kAllPreparers = 3;  // named barriers

__device__ inline void arrive_as_warp(ptx::Mbarrier& barrier) {
  __syncwarp();  // so that one lane can then act for the whole warp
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

  // Zeroes the block to the right of a row's diagonal, if the row's band includes it.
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
        wgmma::mma_16bit<T, kBandRows>(d + band * kBandRows / 2, a[j], panel, add || j > 0);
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

  ValueTile<Tokens> v[Halves];  // the scan replaces these with the outputs
};

// The scan's operands for a chunk, apart from its keys and decay. scan.cuh has the formulas.
template <int Tokens>
struct Operands {
  // This is fp16 because a row's entries cancel where keys repeat: bf16 would lose 10% of the
  // state.
  Triangle<__half, Tokens> solve;
  Triangle<Bf16, Tokens> scores;
  Vector<Tokens> read_scale, write_scale, out_scale;
  bool solve_overflowed;  // fp16 can overflow where the recurrence amplifies its state
};

// A GDN stage. Its decays go into the vectors and the triangles, so q and k stay as loaded.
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

// A stage of the launch that finds a segment's L and M, which segments.h describes. One scanner
// starts from zeros, and the other from the identity and without values.
struct SummaryStage : HeadGateStage<1> {
  static constexpr int kScanners = 2;
  static constexpr bool kOutputs = false;
};

// A KDA stage. Its q and k are decayed in place. The keys that update the state overwrite g.
template <int Halves, typename Gate>
struct ChannelGateStage : StageBase<chunk_tokens(true), Halves> {
  static constexpr bool kPerChannel = true;
  static constexpr int kTokens = chunk_tokens(true);
  static constexpr int kPreparingWarps = 1;
  // Preparing is most of the work, so a head's two CTAs alternate chunks and share the results.
  static constexpr int kCtas = 2 / Halves;

  KeyTile<2 * kTokens> qk;  // q and k share a tile, so that one WGMMA takes both
  SwizzledTile<kTokens, kHeadDim * sizeof(Gate)> g;
  Operands<kTokens> operands;
  Vector<kHeadDim> decay;
  union {
    Vector<kTokens> beta;
    StrictTriangle key_dots;  // in bf16, for the TF32 solve; stored once beta has been used
  };

  __device__ Rows<KeyTile<2 * kTokens>> queries() { return {qk}; }
  __device__ Rows<KeyTile<2 * kTokens>> keys() { return {qk, kTokens}; }
  __device__ KeyTile<kTokens>& written_keys() { return reinterpret_cast<KeyTile<kTokens>&>(g); }
};

// A GDN stage whose outputs go through the fused norm.
struct NormedStage : HeadGateStage<1> {
  static constexpr bool kNormed = true;
};

template <int Stages>
struct NormShared {
  static constexpr int kWarps = 2 * kWarpgroupWarps;

  // Receives the sums of squares of a warp's 16 tokens from the head's other CTA.
  struct ExchangeBuffer {
    float4 squares[kBlock / 4];
    ptx::ClusterMbarrier barrier;
  };

  alignas(16) float weights[kHeadDim];  // already divided by the output's scale
  ExchangeBuffer buffers[kWarps][2];
  ptx::Mbarrier barriers[Stages];

  // Completes when the chunk's outputs have left its stage.
  __device__ ptx::Mbarrier& emptied(unsigned chunk) { return barriers[chunk % Stages]; }

  // One whole warp calls this.
  __device__ void init() {
    if (lane_index() < Stages) barriers[lane_index()].init(wgmma::kThreads);
    if (lane_index() < 2 * kWarps) buffers[lane_index() / 2][lane_index() % 2].barrier.init();
  }
};

// A stage's mbarriers. Each completes one phase for every chunk that the stage holds, in this
// order. Only GDN uses `multiplied`.
struct StageBarriers {
  ptx::Mbarrier keys_loaded, values_loaded, multiplied, prepared, scanned;
};

// The ring. Of the CTA's four warpgroups, one is the producer and three are scanners or preparers.
template <typename StageType>
struct Shared {
  using Stage = StageType;
  static constexpr int kPreparers = 3 - Stage::kScanners;
  static constexpr int kThreads = 4 * wgmma::kThreads;
  static constexpr int kCluster = Stage::kNormed ? 2 : Stage::kCtas;
  static constexpr int kOtherBytes = 3 * 1024;
  // The count is a multiple of kCtas, so that the same CTA prepares all of a stage's chunks.
  static constexpr int kStages =
      (kMaxSharedBytes - kOtherBytes) / sizeof(Stage) / Stage::kCtas * Stage::kCtas;

  Stage stages[kStages];
  StageBarriers barriers[kStages];
  NormShared<kStages> norm;

  // One thread initialises each stage's barriers. The counts have every lane of a warp arrive,
  // which is as fast as electing one and is what racecheck can follow. From the head's other CTA,
  // only one lane of a warp arrives.
  __device__ void init(int stage) {
    constexpr int kScanningWarps = Stage::kScanners * kWarpgroupWarps;
    // the TMA loads, and the warp that stages the gates
    barriers[stage].keys_loaded.init(1 + kWarpSize);
    barriers[stage].values_loaded.init(kWarpSize);
    barriers[stage].multiplied.init(wgmma::kThreads);
    barriers[stage].prepared.init(stage % Stage::kCtas == rank() ? kWarpSize : 1);
    barriers[stage].scanned.init((kWarpSize + Stage::kCtas - 1) * kScanningWarps);
  }

  // This CTA's rank among those that share a head's preparation.
  __device__ static int rank() { return blockIdx.x % Stage::kCtas; }

  // A chunk's stage in the ring, with the barriers and the phase that belong to that chunk.
  struct StageHandle {
    Stage& stage;
    StageBarriers& barriers;
    int phase;

    __device__ void wait(ptx::Mbarrier StageBarriers::* barrier) const {
      (barriers.*barrier).wait(phase);
    }

    // Waits until the stage's previous chunk has been scanned. A new stage is free at once.
    __device__ void wait_until_free() const { barriers.scanned.wait(phase - 1); }

    // A whole warp calls this to arrive after stores that WGMMA or TMA will read.
    __device__ void publish(ptx::Mbarrier StageBarriers::* barrier) const {
      wgmma::fence_shared_stores();
      arrive_as_warp(barriers.*barrier);
    }

    // Every scanner warp calls this. The stage is free once those of all the head's CTAs have.
    __device__ void release() const {
      arrive_as_warp(barriers.scanned);
      if (Stage::kCtas > 1 && lane_index() == 0) barriers.scanned.arrive_remote(rank() ^ 1);
    }
  };

  __device__ StageHandle operator[](unsigned chunk) {
    return {stages[chunk % kStages], barriers[chunk % kStages], static_cast<int>(chunk / kStages)};
  }

  // Calls take(chunk) for one worker's share of the chunks. A worker is a warp or a warpgroup, and
  // each CTA has `Workers` for the job. A worker skips some of a stage's phases, so it must call
  // wait_until_free() before it waits on any other of that stage's barriers.
  template <int Workers, typename Take>
  __device__ static void round_robin(int worker, int chunks, Take take) {
    constexpr int kStep = Workers * Stage::kCtas;
    static_assert(kStep <= kStages, "a worker must not get two phases ahead of a barrier");
#pragma unroll 1
    for (int chunk = worker * Stage::kCtas + rank(); chunk < chunks; chunk += kStep) take(chunk);
  }
};

// Zeroes q and k past a short chunk's end, where memory may hold anything, NaN too. `thread` is the
// index among the threads that prepare the chunk.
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

// A WGMMA operand whose rows are a tile's tokens, over the 16 channels from 16 * step on.
template <int Tokens>
__device__ inline wgmma::Matrix<128> channels_of(const KeyTile<Tokens>& tile, int step) {
  return wgmma::Matrix<128>::at(ptx::shared_address(&tile)) + tile.offset(0, 2 * step);
}

}  // namespace ebbtide::delta::chunk
