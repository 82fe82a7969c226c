// Decode and verify: a persistent kernel that streams its share of the keys through shared memory.
// One warp loads and eight compute attention. Those eight synchronise only at the end of a unit.
#include "attention/decode/loader.cuh"
#include "attention/decode/warp.cuh"
#include "attention/kernels.h"
#include "attention/sums.cuh"
#include "common/launch.cuh"

namespace ebbtide::attention {
namespace {

constexpr int kAttendingThreads = kDecodeWarps * kWarpSize;

__device__ void synchronise_attending_warps() { ptx::named_barrier(1, kAttendingThreads); }

// Merges the results of the warps that share rows, and writes the output or a partial result.
template <int D>
__device__ void write_exchanged(const Params& p, const Partials& partials, const DecodeWork& work,
                                DecodeShared<D>& shared, Exchange<D>& exchange, int half,
                                int first_column) {
  constexpr int kVecs = Exchange<D>::kColumns / 4;
  const int key_warps = work.key_warps(), vec = threadIdx.x % kVecs;
#pragma unroll 1
  for (int i = threadIdx.x / kVecs;; i += kAttendingThreads / kVecs) {
    const int own = i % 8, row = i / 8 * warp_rows(D) + 8 * half + own;
    if (row >= work.rows.count) return;
    Sums parts[kDecodeWarps];
#pragma unroll
    for (int k = 0; k < kDecodeWarps; ++k) {
      const int warp = i / 8 * key_warps + k;
      if (k < key_warps) parts[k] = {shared.stats[warp][own], exchange.vec(warp, own, vec)};
    }
    const Sums total = Sums::of(parts);
    const int column = first_column + 4 * vec, slot = work.part.slot();
    if (work.part.is_whole()) {
      total.write_output(p, work, row, column);
    } else {
      if (column == 0) partials.stats[slot * partials.rows + row] = total.stats;
      partials.columns<D>(slot, row, column) = total.values;
    }
  }
}

template <int D>
__device__ void finish(const Params& p, const Partials& partials, const DecodeWork& work,
                       const DecodeWarp<D>& mine, DecodeShared<D>& shared, Exchange<D>& exchange) {
  constexpr int kColumns = Exchange<D>::kColumns, kRounds = D / kColumns;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int round = 0; round < mine.kHalves * kRounds; ++round) {
    const int half = round / kRounds, first_column = round % kRounds * kColumns;
    if (8 * half >= work.rows.count) break;
    synchronise_attending_warps();
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const int row = lane % 4 * 2 + own;
      if (lane < 4) shared.stats[warp][row] = mine.stats(half, own);
#pragma unroll
      for (int step = 0; step < kColumns / 16; ++step) {
        reinterpret_cast<float2*>(&exchange.vec(warp, row, 4 * step + lane / 8))[lane / 4 % 2] =
            mine.columns(half, own, first_column / 16 + step);
      }
    }
    synchronise_attending_warps();
    write_exchanged(p, partials, work, shared, exchange, half, first_column);
  }
  ptx::Mbarrier::fence_after_reads();
}

template <int D>
__device__ void attend_to_share(const Params& p, const Partials& partials,
                                DecodeShared<D>& shared) {
  RingPosition ring;
  using KeyTile = DecodeKeys<D>;
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const auto full_stage = [&]() -> Stage<D>& {
    shared.full[ring.stage].wait(ring.phase);
    return shared.stages[ring.stage];
  };
  const auto free_stage = [&] { shared.empty[ring.stage].arrive(), ring.advance(); };

  for (Stage<D>* stage = &full_stage(); shared.works[ring.stage].tiles; stage = &full_stage()) {
    const DecodeWork work = shared.works[ring.stage];
    const int first_row = (warp >> work.key_warp_bits) * warp_rows(D);
    DecodeWarp<D> mine(p, work, first_row, *stage);
    ptx::Mbarrier::fence_after_reads();
    const Range unmasked =
        p.softcap > 0 ? Range{} : keys_seen(p, work.rows, work.rows.count - 1, 0);
    int key = work.first_key + (warp & (work.key_warps() - 1)) * kChunkKeys;
    if (first_row >= work.rows.count) key = work.keys.end;

    for (int tile = 0; tile < work.tiles; ++tile) {
      free_stage();
      stage = &full_stage();
      const int first_key = work.first_key + tile * KeyTile::kHeight;
      const int end = min(first_key + KeyTile::kHeight, work.keys.end);
      const uint32_t k = ptx::shared_address(stage->tiles.k.bytes) +
                         KeyTile::offset(lane % kChunkKeys, lane / kChunkKeys);
#pragma unroll 1
      for (; key < end; key += work.key_warps() * kChunkKeys) {
        const uint32_t chunk = KeyTile::moved(k, key - first_key, 0);
        if (unmasked.begin <= key && key + kChunkKeys <= unmasked.end) {
          mine.template attend<false>(p, chunk, key, work.keys);
        } else {
          mine.template attend<true>(p, chunk, key, work.keys);
        }
      }
    }
    finish(p, partials, work, mine, shared, stage->exchange);
    free_stage();
  }
}

// Prefetches the lengths, scales and tensor maps while the previous kernel is still running.
__device__ void prefetch_metadata(const Params& p, const CacheMaps& maps) {
  const View<1>* views[] = {&p.seq_lens, &p.cu_seqlens, &p.q_scale, &p.k_scale, &p.v_scale};
#pragma unroll
  for (const View<1>* view : views) {
    if (*view) ptx::prefetch_l2(view->data);
  }
  if (maps.box_keys) ptx::prefetch_tensor_map(&maps.k), ptx::prefetch_tensor_map(&maps.v);
}

template <int D>
__global__ void __launch_bounds__(kDecodeThreads, 1)
    decode_kernel(const __grid_constant__ Params p, const __grid_constant__ Partials partials,
                  const __grid_constant__ CacheMaps maps) {
  if constexpr (arch_for(kCompiledCompute).float8) {
    auto& shared = aligned_dynamic_shared<DecodeShared<D>>();
    if (threadIdx.x < kStages) {
      shared.full[threadIdx.x].init(kWarpSize + 1);
      shared.empty[threadIdx.x].init(kAttendingThreads);
    }
    if (threadIdx.x == kAttendingThreads) prefetch_metadata(p, maps);
    ptx::wait_for_previous_kernel();
    DecodeSchedule<D> schedule(p, shared.schedule);
    if (warp_index() < kDecodeWarps) {
      attend_to_share(p, partials, shared);
    } else if (arch_for(kCompiledCompute).bulk_copies && maps.box_keys) {
      load_share<D, BoxCopies<D>>(p, partials, maps, schedule, shared);
    } else {
      load_share<D, RowCopies<D>>(p, partials, maps, schedule, shared);
    }
  }
}

}  // namespace

cudaError_t run_decode(const Params& p, const Partials& partials, const Device& device,
                       cudaStream_t stream) {
  CacheMaps maps{};
  if (arch_for(device.compute).bulk_copies && p.page_size.value % kPageMultiple == 0) {
    if (const auto status = encode_cache_maps(maps, p, decode_keys(p.head_size))) return status;
  }
  return with_head_size(p.head_size, [&]<int D>() {
    static_assert(sizeof(DecodeShared<D>) <= kPortableSharedBytes);
    const Launch shape{.grid = dim3(device.multiprocessors),
                       .threads = kDecodeThreads,
                       .shared_bytes = sizeof(DecodeShared<D>),
                       .dependent = arch_for(device.compute).dependent_launch};
    return launch(decode_kernel<D>, shape, stream, p, partials, maps);
  });
}

}  // namespace ebbtide::attention
