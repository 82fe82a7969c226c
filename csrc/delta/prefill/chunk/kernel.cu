// The delta rule in chunks, on Hopper's tensor cores.
//
// Grid: (parts of a key head's value heads, key heads, segments of sequences). A CTA runs one
// segment for a head, or for half of one. It is warp-specialised: chunks pass through a ring of
// stages in shared memory, where different warps load, prepare, scan and store them.
#include "common/launch.cuh"
#include "common/tensor_map.h"
#include "delta/prefill/chunk/kernel.h"
#include "delta/prefill/chunk/roles.cuh"

namespace ebbtide::delta::chunk {
namespace {

// Registers per thread for each role, after setmaxnreg. The four warpgroups start with 128 each.
template <typename Stage>
struct Registers {
  static constexpr int kProducer = Stage::kPerChannel ? 24 : Stage::kHalves == 2 ? 32 : 40;
  static constexpr int kScanner = Stage::kPerChannel      ? 152
                                  : Stage::kNormed        ? 216
                                  : Stage::kScanners == 1 ? 232
                                                          : 192;
  static constexpr int kPreparer =
      (4 * 128 - kProducer - Stage::kScanners * kScanner) / (3 - Stage::kScanners);
};

template <int Count>
__device__ inline void set_registers() {
  if constexpr (Count > 128) wgmma::raise_registers_to<Count>();
  if constexpr (Count < 128) wgmma::lower_registers_to<Count>();
}

// This runs at the kernel's start and end, so that no CTA is sent data before its mbarriers are
// initialised or after it has exited.
template <typename Stage>
__device__ inline void sync_cluster() {
  if constexpr (Shared<Stage>::kCluster > 1) {
    __syncwarp(), ptx::cluster_arrive_relaxed(), ptx::cluster_wait();
  }
}

// Loads four of the flags that link_kernel left in `inexact_rows`. A warp covers them all.
__device__ inline uint32_t own_inexact_rows(const SegmentBoundary* boundaries) {
  static_assert(sizeof(boundaries->inexact_rows) == kWarpSize * sizeof(uint32_t));
  return ptx::load_u32(boundaries->inexact_rows + lane_index() * sizeof(uint32_t));
}

template <typename Stage>
__global__ void __launch_bounds__(Shared<Stage>::kThreads, 1)
    chunk_kernel(const __grid_constant__ Params p, const __grid_constant__ Prefill prefill,
                 const __grid_constant__ Segments segments, const __grid_constant__ Maps maps,
                 const __grid_constant__ Norm norm) {
  if constexpr (kHasWarpgroupMma) {
    constexpr int kHalves = Stage::kHalves;
    if (prefill.splits_by_length && find_long_prompt(p.routing, blockIdx.z).length == 0) {
      // The routing was complete before the previous kernel, which takes the short sequences,
      // began. One CTA waits for that kernel, so that the next one follows both.
      if (blockIdx.x + blockIdx.y + blockIdx.z == 0) ptx::wait_for_previous_kernel();
      return;
    }
    auto& ring = aligned_dynamic_shared<Shared<Stage>>();
    if (threadIdx.x < ring.kStages) ring.init(threadIdx.x);
    if (threadIdx.x == kWarpSize) maps.prefetch(Stage::kPerChannel);
    if (Stage::kNormed && threadIdx.x / kWarpSize == 2) ring.norm.init();
    __syncthreads();
    sync_cluster<Stage>();
    ptx::wait_for_previous_kernel();

    const int count = Stage::kPerChannel || kHalves == 2 ? 1 : segments.count,
              segment = blockIdx.z % count;
    const int key_head = blockIdx.y, member = blockIdx.x * kHalves / 2,
              first_half = blockIdx.x * kHalves % 2;
    const int head = key_head * p.group + member;
    const bool has_boundaries = count > 1 && Stage::kOutputs;
    const uint32_t inexact =
        has_boundaries ? own_inexact_rows(segments.of(blockIdx.z / count, head)) : 0;
    const Sequence sequence = prefill.splits_by_length
                                  ? find_long_prompt(p.routing, blockIdx.z)
                                  : load_sequence(p.routing, blockIdx.z / count);
    if (sequence.length == 0) return;
    const Checkpoint checkpoint =
        Stage::kOutputs ? checkpoint_of(p.routing, prefill, sequence) : Checkpoint{};
    if (sequence.start_slot == kNoSlot) {
      if (!Stage::kOutputs || segment > 0) return;
      return fill_skipped(p, sequence, key_head, member, first_half * kHalfDim, kHalves * kHalfDim);
    }
    const ChunkRange<Stage::kTokens> whole{{sequence.first_token, sequence.length},
                                           checkpoint.offset};
    const bool is_split = count > 1 && !__any_sync(kAllLanes, inexact);
    if (!is_split && segment > 0) return;
    const Work<Stage::kTokens> work{is_split ? whole.segment(segment, count) : whole, key_head,
                                    member, head, first_half};
    const bool is_last = work.range.end() == whole.end();
    if (work.range.sequence.count == 0 || (is_last && !Stage::kOutputs)) return;

    const int warp = warp_index(), warpgroup = warp / kWarpgroupWarps;
    if (warpgroup == 0) {
      set_registers<Registers<Stage>::kProducer>();
      produce_chunks(ring, p, maps, work, warp);
    } else if (warpgroup <= ring.kPreparers) {
      set_registers<Registers<Stage>::kPreparer>();
      prepare_chunks(ring, p, norm, work, warp - kWarpgroupWarps);
    } else {
      set_registers<Registers<Stage>::kScanner>();
      const int index = warpgroup - 1 - ring.kPreparers;
      SegmentBoundary* const boundaries = segments.of(sequence.index, work.head);
      if constexpr (Stage::kOutputs) {
        // A checkpoint in the sequence's own slot is dropped. It would race with the final state,
        // which the last segment stores there.
        StateEndpoints endpoints{nullptr, p.state.dtype,
                                 checkpoint.slot == sequence.start_slot ? kNoSlot : checkpoint.slot,
                                 is_last ? sequence.start_slot : kNoSlot};
        if (count > 1) {
          endpoints.first = reinterpret_cast<char*>(boundaries[segment].state);
          endpoints.first_dtype = DType::kFloat32;
        } else if (has_initial_state(prefill, sequence)) {
          endpoints.first = p.state.at(sequence.start_slot, work.head);
        }
        scan_chunks(ring, p, work, endpoints, index);
      } else {
        summarise_chunks(ring, work, boundaries[segment + 1], index);
      }
    }
    sync_cluster<Stage>();
  }
}

cudaError_t encode_maps(Maps& maps, const Params& p) {
  const auto of_heads = [&](CUtensorMap& map, const View<4>& view, int members) {
    const MappedAxis axes[3] = {{p.routing.tokens, view.stride[0]},
                                {members, view.stride[2]},
                                {p.key_heads, view.stride[1]}};
    return encode_tensor_map(map, view.data, kHeadDim * view.stride[3], axes,
                             chunk_tokens(p.gates.per_channel));
  };
  if (const cudaError_t status = of_heads(maps.q, with_member_axis(p.q), 1)) return status;
  if (const cudaError_t status = of_heads(maps.k, with_member_axis(p.k), 1)) return status;
  if (const cudaError_t status = of_heads(maps.v, p.v, p.group)) return status;
  if (const cudaError_t status = of_heads(maps.out, p.out, p.group)) return status;
  return p.gates.per_channel ? of_heads(maps.g, p.gates.g, p.group) : cudaSuccess;
}

}  // namespace

cudaError_t run(const Params& p, const Prefill& prefill, const Segments& segments, const Norm& norm,
                const Device& device, cudaStream_t stream) {
  Maps maps{};
  if (const cudaError_t status = encode_maps(maps, p)) return status;
  const int ranges = prefill.splits_by_length ? ceil_div(p.routing.tokens, kLongPrompt)
                                              : p.routing.sequences * segments.count;
  const auto run_stages = [&]<typename Stage>() {
    static_assert(sizeof(Shared<Stage>) <= kMaxSharedBytes);
    const Launch shape{.grid = dim3(p.group * 2 / Stage::kHalves, p.key_heads, ranges),
                       .threads = Shared<Stage>::kThreads,
                       .cluster = Shared<Stage>::kCluster,
                       .shared_bytes = sizeof(Shared<Stage>),
                       .dependent = true};
    return launch(chunk_kernel<Stage>, shape, stream, p, prefill, segments, maps, norm);
  };
  const bool halved = halves_per_cta(long{p.routing.sequences} * segments.heads, device) == 1;
  const auto run_channel_gate = [&]<typename Gate>() {
    return halved ? run_stages.template operator()<ChannelGateStage<1, Gate>>()
                  : run_stages.template operator()<ChannelGateStage<2, Gate>>();
  };
  if (p.gates.per_channel) {
    return p.gates.g.dtype == DType::kFloat32 ? run_channel_gate.template operator()<float>()
                                              : run_channel_gate.template operator()<Bf16>();
  }
  if (segments.count > 1) {
    if (const cudaError_t status = run_stages.template operator()<SummaryStage>()) return status;
    if (const cudaError_t status = run_link(p, prefill, segments, stream)) return status;
  }
  if (norm.z) return run_stages.template operator()<NormedStage>();
  return halved ? run_stages.template operator()<HeadGateStage<1>>()
                : run_stages.template operator()<HeadGateStage<2>>();
}

}  // namespace ebbtide::delta::chunk
