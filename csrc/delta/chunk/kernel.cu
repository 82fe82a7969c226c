// The delta rule in chunks, on Hopper's tensor cores.
//
// Grid: (parts of a key head's value heads, key heads, sequences). A CTA walks one sequence for a
// head, or half of one. Its chunks go round a ring in shared memory: they are loaded, prepared,
// scanned and stored, each by warps of their own.
#include "common/launch.cuh"
#include "common/tensor_map.h"
#include "delta/chunk/kernel.h"
#include "delta/chunk/prepare_channel_gate.cuh"
#include "delta/chunk/prepare_head_gate.cuh"
#include "delta/chunk/scan.cuh"
#include "delta/chunk/transfers.cuh"

namespace ebbtide::delta::chunk {
namespace {

// For each thread. The four warpgroups start with 128 each.
template <typename Stage>
struct Registers {
  static constexpr int kTransfers = Stage::kPerChannel || Stage::kHalves == 2 ? 24 : 32;
  static constexpr int kScanner = Stage::kPerChannel ? 152 : Stage::kHalves == 1 ? 208 : 192;
  static constexpr int kPreparer =
      (4 * 128 - kTransfers - Stage::kHalves * kScanner) / (3 - Stage::kHalves);
};

template <int Count>
__device__ inline void set_registers() {
  if constexpr (Count > 128) wgmma::raise_registers_to<Count>();
  if constexpr (Count < 128) wgmma::lower_registers_to<Count>();
}

// Teams of warps take chunks in turn. `warp` counts among all their warps.
template <typename Ring, int Tokens>
__device__ inline void prepare_chunks(Ring& ring, const Params& p, const Work<Tokens>& work,
                                      int warp) {
  using Stage = typename Ring::Stage;
  using Preparer =
      std::conditional_t<Stage::kPerChannel, ChannelGatePreparer<Stage>, HeadGatePreparer<Stage>>;
  constexpr int kTeams = Ring::kPreparers * kWarpgroupWarps / Stage::kPreparingWarps;
  static_assert(kTeams <= Ring::kStages, "a team must not get two rounds ahead of a barrier");
  const int team = warp / Stage::kPreparingWarps;
  Preparer preparer(p, work, ring.scratch[warp / kWarpgroupWarps], team);
  for (int chunk = team; chunk < work.walk.chunks(); chunk += kTeams) {
    const auto place = ring[chunk];
    place.wait_until_free();  // so that the round before is over for its other barriers too
    preparer.prepare(place, work.walk[chunk]);
    place.publish(&StageBarriers::prepared);
  }
}

template <typename Ring, int Tokens>
__device__ inline void scan_chunks(Ring& ring, const Params& p, const Work<Tokens>& work,
                                   bool resumes, int slot, int checkpoint_slot, int half) {
  Scanner scanner;
  if (resumes) scanner.load(p.state.at(slot, work.head), p.state.dtype, work.first_half + half);
  const int chunks = work.walk.chunks();
  int chunk = 0;
#pragma unroll 1
  for (int piece = work.walk.checkpoint ? 0 : 1; piece < 2; ++piece) {
    for (const int end = piece ? chunks : work.walk.before_checkpoint(); chunk < end; ++chunk) {
      scanner.scan(ring[chunk], half);
    }
    scanner.store(p.state.at(piece ? slot : checkpoint_slot, work.head), p.state.dtype,
                  work.first_half + half);
  }
}

template <typename Stage>
__global__ void __launch_bounds__(Shared<Stage>::kThreads, 1)
    chunk_kernel(const __grid_constant__ Params p, const __grid_constant__ Prefill prefill,
                 const __grid_constant__ Maps maps) {
  if constexpr (kHasWarpgroupMma) {
    constexpr int kHalves = Stage::kHalves;
    auto& ring = shared_tiles<Shared<Stage>>();
    if (threadIdx.x < ring.kStages) ring.open(threadIdx.x);
    __syncthreads();
    ptx::follow_previous_kernel();

    const Sequence sequence = load_sequence(p.routing, blockIdx.z);
    const Checkpoint checkpoint = checkpoint_of(p, prefill, sequence);
    const int key_head = blockIdx.y, member = blockIdx.x * kHalves / 2,
              first_half = blockIdx.x * kHalves % 2;
    if (sequence.length == 0) return;
    if (sequence.start_slot == kNoSlot) {
      return fill_skipped(p, sequence, key_head, member, first_half * kHalfDim, kHalves * kHalfDim);
    }
    const Work<Stage::kTokens> work{{{sequence.first_token, sequence.length}, checkpoint.offset},
                                    key_head,
                                    member,
                                    key_head * p.group + member,
                                    first_half};

    const int warp = warp_index(), warpgroup = warp / kWarpgroupWarps;
    if (warpgroup == 0) {
      set_registers<Registers<Stage>::kTransfers>();
      warp < kLoadingWarps ? load_keys(ring, p, maps, work, warp)
                           : move_values(ring, p, maps, work);
    } else if (warpgroup <= ring.kPreparers) {
      set_registers<Registers<Stage>::kPreparer>();
      prepare_chunks(ring, p, work, warp - kWarpgroupWarps);
    } else {
      set_registers<Registers<Stage>::kScanner>();
      scan_chunks(ring, p, work, has_initial_state(prefill, sequence), sequence.start_slot,
                  checkpoint.slot, warpgroup - 1 - ring.kPreparers);
    }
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

template <int Halves>
cudaError_t launch_chunks(const Params& p, const Prefill& prefill, const Maps& maps,
                          cudaStream_t stream) {
  const auto run = [&]<typename Stage>() {
    static_assert(sizeof(Shared<Stage>) <= kMaxSharedBytes);
    const Launch shape{.grid = dim3(p.group * 2 / Halves, p.key_heads, p.routing.sequences),
                       .threads = Shared<Stage>::kThreads,
                       .shared_bytes = sizeof(Shared<Stage>),
                       .early = true};
    return launch(chunk_kernel<Stage>, shape, stream, p, prefill, maps);
  };
  if (!p.gates.per_channel) return run.template operator()<HeadGateStage<Halves>>();
  return p.gates.g.dtype == DType::kFloat32
             ? run.template operator()<ChannelGateStage<Halves, float>>()
             : run.template operator()<ChannelGateStage<Halves, Bf16>>();
}

}  // namespace

cudaError_t run(const Params& p, const Prefill& prefill, const Device& device,
                cudaStream_t stream) {
  Maps maps{};
  if (const cudaError_t status = describe(maps, p)) return status;
  const long heads = long{p.routing.sequences} * p.key_heads * p.group;
  return halves_per_cta(heads, device) == 1 ? launch_chunks<1>(p, prefill, maps, stream)
                                            : launch_chunks<2>(p, prefill, maps, stream);
}

}  // namespace ebbtide::delta::chunk
