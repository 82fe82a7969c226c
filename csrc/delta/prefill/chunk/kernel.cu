// The delta rule in chunks, on Hopper's tensor cores.
//
// Grid: (parts of a key head's value heads, key heads, pieces of sequences). A CTA walks one piece
// for a head, or half of one. Its chunks go round a ring in shared memory: they are loaded,
// prepared, scanned and stored, each by warps of their own.
#include "common/launch.cuh"
#include "common/tensor_map.h"
#include "delta/prefill/chunk/kernel.h"
#include "delta/prefill/chunk/roles.cuh"

namespace ebbtide::delta::chunk {
namespace {

// For each thread. The four warpgroups start with 128 each.
template <typename Stage>
struct Registers {
  static constexpr int kServer = Stage::kPerChannel ? 24 : Stage::kHalves == 2 ? 32 : 40;
  static constexpr int kScanner = Stage::kPerChannel      ? 152
                                  : Stage::kNormed        ? 216
                                  : Stage::kScanners == 1 ? 232
                                                          : 192;
  static constexpr int kPreparer =
      (4 * 128 - kServer - Stage::kScanners * kScanner) / (3 - Stage::kScanners);
};

template <int Count>
__device__ inline void set_registers() {
  if constexpr (Count > 128) wgmma::raise_registers_to<Count>();
  if constexpr (Count < 128) wgmma::lower_registers_to<Count>();
}

// A CTA is sent nothing before its barriers are open, or after it has ended.
template <typename Stage>
__device__ inline void meet_cluster() {
  if constexpr (Shared<Stage>::kCluster > 1) {
    __syncwarp(), ptx::cluster_arrive_relaxed(), ptx::cluster_wait();
  }
}

// A lane's share of what link() has found.
__device__ inline uint32_t own_inexact_rows(const Joint* joints) {
  static_assert(sizeof(joints->inexact_rows) == kWarpSize * sizeof(uint32_t));
  return ptx::load_u32(joints->inexact_rows + lane_index() * sizeof(uint32_t));
}

template <typename Stage>
__global__ void __launch_bounds__(Shared<Stage>::kThreads, 1)
    chunk_kernel(const __grid_constant__ Params p, const __grid_constant__ Prefill prefill,
                 const __grid_constant__ Pieces pieces, const __grid_constant__ Maps maps,
                 const __grid_constant__ Norm norm) {
  if constexpr (kHasWarpgroupMma) {
    constexpr int kHalves = Stage::kHalves;
    auto& ring = shared_tiles<Shared<Stage>>();
    if (threadIdx.x < ring.kStages) ring.open(threadIdx.x);
    if (threadIdx.x == kWarpSize) maps.prefetch(Stage::kPerChannel);
    if (Stage::kNormed && threadIdx.x / kWarpSize == 2) ring.norm.open();
    __syncthreads();
    meet_cluster<Stage>();
    ptx::follow_previous_kernel();

    const int count = Stage::kPerChannel || kHalves == 2 ? 1 : pieces.count,
              piece = blockIdx.z % count;
    const int key_head = blockIdx.y, member = blockIdx.x * kHalves / 2,
              first_half = blockIdx.x * kHalves % 2;
    const int head = key_head * p.group + member;
    const bool has_joints = count > 1 && Stage::kOutputs;
    const uint32_t inexact = has_joints ? own_inexact_rows(pieces.of(blockIdx.z / count, head)) : 0;
    const Sequence sequence = prefill.splits_by_length
                                  ? find_long_prompt(p.routing, blockIdx.z)
                                  : load_sequence(p.routing, blockIdx.z / count);
    const Checkpoint checkpoint =
        Stage::kOutputs ? checkpoint_of(p, prefill, sequence) : Checkpoint{};
    if (sequence.start_slot == kNoSlot) {
      if (!Stage::kOutputs || piece > 0) return;
      return fill_skipped(p, sequence, key_head, member, first_half * kHalfDim, kHalves * kHalfDim);
    }
    const Walk<Stage::kTokens> whole{{sequence.first_token, sequence.length}, checkpoint.offset};
    const bool is_cut = count > 1 && !__any_sync(kAllLanes, inexact);
    if (!is_cut && piece > 0) return;
    const Work<Stage::kTokens> work{is_cut ? whole.piece(piece, count) : whole, key_head, member,
                                    head, first_half};
    const bool is_last = work.walk.end() == whole.end();
    if (work.walk.sequence.count == 0 || (is_last && !Stage::kOutputs)) return;

    const int warp = warp_index(), warpgroup = warp / kWarpgroupWarps;
    if (warpgroup == 0) {
      set_registers<Registers<Stage>::kServer>();
      serve_chunks(ring, p, maps, work, warp);
    } else if (warpgroup <= ring.kPreparers) {
      set_registers<Registers<Stage>::kPreparer>();
      prepare_chunks(ring, p, norm, work, warp - kWarpgroupWarps);
    } else {
      set_registers<Registers<Stage>::kScanner>();
      const int index = warpgroup - 1 - ring.kPreparers;
      Joint* const joints = pieces.of(sequence.index, work.head);
      if constexpr (Stage::kOutputs) {
        // In the sequence's own slot, a checkpoint would race with the last piece's state.
        Ends ends{nullptr, p.state.dtype,
                  checkpoint.slot == sequence.start_slot ? kNoSlot : checkpoint.slot,
                  is_last ? sequence.start_slot : kNoSlot};
        if (count > 1) {
          ends.first = reinterpret_cast<char*>(joints[piece].state);
          ends.first_dtype = DType::kFloat32;
        } else if (has_initial_state(prefill, sequence)) {
          ends.first = p.state.at(sequence.start_slot, work.head);
        }
        scan_chunks(ring, p, work, ends, index);
      } else {
        summarise_chunks(ring, work, joints[piece + 1], index);
      }
    }
    meet_cluster<Stage>();
  }
}

cudaError_t describe(Maps& maps, const Params& p) {
  const auto of_heads = [&](CUtensorMap& map, const View<4>& view, int members) {
    const MappedAxis axes[3] = {{p.routing.tokens, view.stride[0]},
                                {members, view.stride[2]},
                                {p.key_heads, view.stride[1]}};
    return describe_rows(map, view.data, kHeadDim * view.stride[3], axes,
                         chunk_tokens(p.gates.per_channel));
  };
  if (const cudaError_t status = of_heads(maps.q, with_member_axis(p.q), 1)) return status;
  if (const cudaError_t status = of_heads(maps.k, with_member_axis(p.k), 1)) return status;
  if (const cudaError_t status = of_heads(maps.v, p.v, p.group)) return status;
  if (const cudaError_t status = of_heads(maps.out, p.out, p.group)) return status;
  return p.gates.per_channel ? of_heads(maps.g, p.gates.g, p.group) : cudaSuccess;
}

}  // namespace

cudaError_t run(const Params& p, const Prefill& prefill, const Pieces& pieces, const Norm& norm,
                const Device& device, cudaStream_t stream) {
  Maps maps{};
  if (const cudaError_t status = describe(maps, p)) return status;
  const int walks = prefill.splits_by_length ? ceil_div(p.routing.tokens, kLongPrompt)
                                             : p.routing.sequences * pieces.count;
  const auto run_stages = [&]<typename Stage>() {
    static_assert(sizeof(Shared<Stage>) <= kMaxSharedBytes);
    const Launch shape{.grid = dim3(p.group * 2 / Stage::kHalves, p.key_heads, walks),
                       .threads = Shared<Stage>::kThreads,
                       .cluster = Shared<Stage>::kCluster,
                       .shared_bytes = sizeof(Shared<Stage>),
                       .early = true};
    return launch(chunk_kernel<Stage>, shape, stream, p, prefill, pieces, maps, norm);
  };
  const bool halved = halves_per_cta(long{p.routing.sequences} * pieces.heads, device) == 1;
  const auto run_channel_gate = [&]<typename Gate>() {
    return halved ? run_stages.template operator()<ChannelGateStage<1, Gate>>()
                  : run_stages.template operator()<ChannelGateStage<2, Gate>>();
  };
  if (p.gates.per_channel) {
    return p.gates.g.dtype == DType::kFloat32 ? run_channel_gate.template operator()<float>()
                                              : run_channel_gate.template operator()<Bf16>();
  }
  if (pieces.count > 1) {
    if (const cudaError_t status = run_stages.template operator()<SummaryStage>()) return status;
    if (const cudaError_t status = link(p, prefill, pieces, stream)) return status;
  }
  if (norm.z) return run_stages.template operator()<NormedStage>();
  return halved ? run_stages.template operator()<HeadGateStage<1>>()
                : run_stages.template operator()<HeadGateStage<2>>();
}

}  // namespace ebbtide::delta::chunk
