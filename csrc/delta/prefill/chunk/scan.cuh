// The work on a chunk that depends on the state S, of which a warpgroup's accumulators hold half.
//
// With a column for each token, and each scale a diagonal matrix:
//
//   U = R solve', of the residuals R = V - S K' read_scale
//   O = S Q' out_scale + U scores'
//   S = S decay + U write_scale K
//
// U leaves out beta, which is a factor of the scores and of write_scale. Every left operand is thus
// in registers, and the state never passes through shared memory.
#pragma once

#include "delta/prefill/chunk/solve_range.cuh"

namespace ebbtide::delta::chunk {

// A lane's columns of a Vector, held in registers.
template <int Length>
class Scales {
 public:
  __device__ explicit Scales(const Vector<Length>& vector) {
#pragma unroll
    for (int j = 0; j < Length / kBlock; ++j) columns_[j] = vector.columns(j);
  }

  __device__ const ColumnValues& columns(int block) const { return columns_[block]; }

 private:
  ColumnValues columns_[Length / kBlock];
};

class Scanner {
 public:
  // Loads one half of a head's state, which starts at `head`.
  __device__ void load(const char* head, DType dtype, int half) {
    with_state_type(dtype, [&]<typename T>() {
      const T* first = reinterpret_cast<const T*>(head) + first_index(half);
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        uint32_t words[sizeof(T) / 2];
        ptx::load_words(words, first + offset_of(i));
#pragma unroll
        for (int w = 0; w < sizeof(T) / 2; ++w) unpack<T>(words[w], state_ + i + w);
      }
    });
  }

  __device__ void set_to_identity(int half) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      state_[i] = (first_index(half) + offset_of(i) + i % 2) % (kHeadDim + 1) == 0;
    }
  }

  __device__ void store(char* head, DType dtype, int half) const {
    with_state_type(dtype, [&]<typename T>() {
      T* first = reinterpret_cast<T*>(head) + first_index(half);
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        uint32_t words[sizeof(T) / 2];
#pragma unroll
        for (int w = 0; w < sizeof(T) / 2; ++w) words[w] = pack<T>(state_ + i + w);
        ptx::store_words(first + offset_of(i), words);
      }
    });
  }

  // Advances the state over one chunk. `index` is this warpgroup's index among the scanners.
  template <typename StageHandle>
  __device__ void scan(const StageHandle& handle, int index) {
    auto& stage = handle.stage;
    auto& operands = stage.operands;
    using Stage = std::remove_reference_t<decltype(stage)>;
    constexpr int kTokens = Stage::kTokens, kBlocks = kTokens / kBlock;
    // KDA gets S Q' and S K' from one product. A lone GDN scanner overlaps S Q' with the first
    // steps of the solve. Two scanners lack the registers for that, and overlap with each other
    // instead.
    constexpr bool kOverlaps = !Stage::kPerChannel && Stage::kScanners == 1;
    constexpr bool kPingPong = !Stage::kPerChannel && Stage::kOutputs && Stage::kScanners == 2;
    // A warp whose residuals are beyond fp16 solves alone, but still takes part in the WGMMA and
    // drops its result. If it has the registers to keep its residuals, it solves after that WGMMA,
    // which then hides the time taken to decide.
    constexpr bool kSolvesLate = Stage::kPerChannel || !Stage::kOutputs;

    Fragment state[kKeySteps];
    round_blocks(state, state_);
    handle.wait(&StageBarriers::prepared);
    handle.wait(&StageBarriers::values_loaded);
    // WGMMAs stall loads from shared memory, so each load is issued a step before its use, where
    // there are registers for it.
    const uint32_t values = lane_address(stage.v[Stage::kOutputs ? index : 0]);
    const bool has_values = Stage::kOutputs || index == 0;
    Fragment residuals[kBlocks] = {};
    if (has_values) {
#pragma unroll
      for (int j = 0; j < kBlocks; ++j)
        ptx::load_matrices_transposed(residuals[j], values + j * kBlockBytes);
    }
    const std::conditional_t<kPingPong, Vector<kTokens>&, Scales<kTokens>> read_scale(
        operands.read_scale);
    float products[2][kTokens / 2], updates[kTokens / 2];
    auto& [out, state_k] = products;
    wgmma::fence();
    if constexpr (Stage::kPerChannel) {
      multiply_by_rows(reinterpret_cast<float (&)[kTokens]>(products), state, stage.qk);
    } else {
      multiply_by_rows(state_k, state, stage.k);
      if constexpr (kOverlaps) multiply_by_rows(out, state, stage.q);
    }
    decay(stage.decay);
    // This barrier has already completed. The wait's branch keeps ptxas from delaying the decay
    // until after the WGMMAs above.
    if constexpr (kOverlaps) handle.wait(&StageBarriers::values_loaded);

    wgmma::wait_for<kOverlaps>(state_k);
    Sums fp32_residuals[kBlocks];
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const ColumnValues& scale = read_scale.columns(j);
      widen<Bf16>(fp32_residuals[j], residuals[j]);
#pragma unroll
      for (int i = 0; i < kSums; ++i) fp32_residuals[j][i] -= scale[i] * state_k[j * kSums + i];
      round_to<__half>(residuals[j], [&](int i) { return fp32_residuals[j][i]; });
    }
    // A transition's small residuals may lose accuracy: link_kernel detects where they matter.
    const bool solves_alone = is_beyond_fp16(residuals, operands.solve_overflowed, has_values);
    if (!kSolvesLate && solves_alone) [[unlikely]] {
      // Its updates are kept in `residuals` until later.
      solve_beyond_fp16(fp32_residuals, stage, has_values);
#pragma unroll
      for (int j = 0; j < kBlocks; ++j)
        round_to<Bf16>(residuals[j], [&](int i) { return fp32_residuals[j][i]; });
    }
    wgmma::fence_operand(residuals);
    if constexpr (kPingPong) {
      wgmma::fence();
      multiply_by_rows(out, state, stage.q);
    }
    const Scales out_scale(operands.out_scale);
    if constexpr (Stage::kOutputs && !kOverlaps) wgmma::wait_for(out);
    wgmma::fence();
    operands.solve.multiply(updates, residuals, false);
    wgmma::commit();

    if constexpr (kOverlaps) wgmma::wait_for<1>(out);
    if constexpr (Stage::kOutputs) scale_columns(out, out_scale);
    const Scales write_scale(operands.write_scale);
    wgmma::wait_for(updates);
    if (kSolvesLate && solves_alone) [[unlikely]] {
      solve_beyond_fp16(fp32_residuals, stage, has_values);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) updates[i] = fp32_residuals[i / kSums][i % kSums];
    } else if (solves_alone) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) unpack<Bf16>(residuals[i / 4][i % 4], updates + 2 * i);
    }
    Fragment rounded[kBlocks], written[kBlocks];
    if constexpr (Stage::kOutputs) {
      round_blocks(rounded, updates);
      wgmma::fence();
      operands.scores.multiply(out, rounded, true);
      wgmma::commit();
    }

    scale_columns(updates, write_scale);
    round_blocks(written, updates);
    const auto keys = channels_of(stage.written_keys(), 0);
    wgmma::fence();
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const wgmma::TransposedMatrix<kTokens * kRowBytes> tokens{keys + j * kBlockBytes};
      wgmma::mma_16bit<Bf16, kHeadDim>(state_, written[j], tokens, true);
    }
    wgmma::commit();

    if constexpr (Stage::kOutputs) {
      wgmma::wait_for<1>(out);
      round_blocks(rounded, out);
#pragma unroll
      for (int j = 0; j < kBlocks; ++j)
        ptx::store_matrices_transposed(values + j * kBlockBytes, rounded[j]);
    }
    wgmma::wait_for(state_);
    handle.release();
  }

 private:
  static constexpr int kValues = kHeadDim / 2;
  static constexpr int kBlockBytes = kBlock * kRowBytes;

  __device__ static int warp() { return threadIdx.x / kWarpSize % kWarpgroupWarps; }

  // The index of the lane's first value in a head's state. offset_of() leads to its others.
  __device__ static int first_index(int half) {
    return (half * kHalfDim + warp() * kBlock + row_of(0)) * kHeadDim + column_of(0);
  }

  __device__ static constexpr int offset_of(int i) { return i / 2 % 2 * 8 * kHeadDim + i / 4 * 8; }

  template <typename Run>
  __device__ static void with_state_type(DType dtype, Run run) {
    if (dtype == DType::kFloat32) return run.template operator()<float>();
    if (dtype == DType::kBFloat16) return run.template operator()<Bf16>();
    run.template operator()<__half>();
  }

  // The lane's ldmatrix address for the warp's 16 columns of a tile's first 16 tokens, transposed.
  template <typename Tile>
  __device__ static uint32_t lane_address(const Tile& tile) {
    const int lane = lane_index();
    return ptx::shared_address(&tile) +
           tile.offset(lane / 16 * 8 + lane % 8, 2 * warp() + lane / 8 % 2);
  }

  // Starts and commits d = a tile', a sum over all channels.
  template <int Tokens>
  __device__ static void multiply_by_rows(float (&d)[Tokens / 2], const Fragment (&a)[kKeySteps],
                                          const KeyTile<Tokens>& tile) {
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      wgmma::mma_16bit<Bf16, Tokens>(d, a[step], channels_of(tile, step), step > 0);
    }
    wgmma::commit();
  }

  template <int Blocks>
  __device__ static void round_blocks(Fragment (&words)[Blocks],
                                      const float (&sums)[Blocks * kSums]) {
#pragma unroll
    for (int j = 0; j < Blocks; ++j)
      round_to<Bf16>(words[j], [&](int i) { return sums[j * kSums + i]; });
    wgmma::fence_operand(words);
  }

  template <int Count, typename AnyScales>
  __device__ static void scale_columns(float (&sums)[Count], const AnyScales& scales) {
#pragma unroll
    for (int j = 0; j < Count / kSums; ++j) {
      const ColumnValues scale = scales.columns(j);
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[j * kSums + i] *= scale[i];
    }
    wgmma::fence_operand(sums);
  }

  __device__ void decay(const Vector<kHeadDim>& factors) { scale_columns(state_, factors); }

  __device__ void decay(float factor) {
#pragma unroll
    for (float& value : state_) value *= factor;
    wgmma::fence_operand(state_);
  }

  float state_[kValues] = {};
};

}  // namespace ebbtide::delta::chunk
