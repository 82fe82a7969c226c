// The prefill's second kernel. It does the work that needs no state and that many rows of a state
// share: the conv of B and C, their products, and each head's gates.
//
// Grid: one CTA for each chunk of each group, or several where a group has many heads.
#pragma once

#include "common/vec4.cuh"
#include "mamba/prefill/workspace.cuh"

namespace ebbtide::mamba::prefill {

// A launch that leaves SMs to spare loads its inputs while the history kernel runs. It waits before
// it reads the workspace, or ends.
template <typename T, int Width>
__device__ inline bool starts_early(const Work<T, Width>& work) {
  return work.plan.has_helpers && work.conv.weight;
}

template <typename T, int Width>
class Preparation {
 public:
  // B and then C, with channels in the fragments' order. The padding spreads rows over the banks.
  struct Shared {
    alignas(16) uint32_t words[2][kChunkTokens][Width / 2 + 4];
  };

  __device__ Preparation(const Work<T, Width>& work, Shared& shared, const Sequence& sequence,
                         Chunk chunk, int group)
      : work_(work), shared_(shared), sequence_(sequence), chunk_(chunk), group_(group) {}

  // A thread takes four channels of a run of tokens at a time.
  __device__ void stage_inputs() {
    constexpr int kQuads = Width / kLaneChannels;
#pragma unroll 1
    for (int item = threadIdx.x; item < kChunkTokens / kRun * 2 * kQuads; item += kThreads) {
      const int quad = item % kQuads, which = item / kQuads % 2;
      const int channel = quad * kLaneChannels, start = item / (2 * kQuads) * kRun;
      const int tokens = channel < work_.p.sizes.dstate ? chunk_.tokens - start : 0;
      Vec4<T> results[kRun];
      if (tokens > 0) convolve(results, which, channel, chunk_.start + start, tokens);
#pragma unroll
      for (int t = 0; t < kRun; ++t) {
        uint32_t* first = shared_.words[which][start + t] + quad / 4 * 8 + quad % 4;
        first[0] = t < tokens ? results[t].words[0] : 0;
        first[4] = t < tokens ? results[t].words[1] : 0;
      }
    }
  }

  __device__ void store_inputs(GroupChunk<Width>& target) const {
#pragma unroll
    for (int i = 0; i < Width / 16 * kHalves / kWarps; ++i) {
      const int square = i * kWarps + threadIdx.x / kWarpSize;
      const int step = square / kHalves, half = square % kHalves;
      uint32_t w[4];
      ptx::load_matrices_transposed(w, square_at(0, half, step));
      target.b[half][step].store(w);
      load_tokens(w, 1, half, step);
      target.c[step][half].store(w);
    }
  }

  // C B', with later tokens as rows. Each warp computes it all.
  __device__ void multiply() {
#pragma unroll
    for (int step = 0; step < Width / 16; ++step) {
      uint32_t b[kHalves][4], c[4];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        load_tokens(b[half], 0, half, step);
        ptx::load_matrices(c, square_at(1, half, step));
#pragma unroll
        for (int earlier = 0; earlier <= half; ++earlier) {
          Square& sums = products_[half + earlier];
          Operands<T>::multiply(sums[0], c, {b[earlier][0], b[earlier][1]});
          Operands<T>::multiply(sums[1], c, {b[earlier][2], b[earlier][3]});
        }
      }
    }
  }

  // The step size and A of a head, for the lane's token.
  struct Gate {
    Scalar dt, bias, a;
  };

  __device__ Gate fetch_gate(int head) const {
    const Prefill& p = work_.p;
    Gate gate;
    if (lane() >= chunk_.tokens) return gate;
    gate.dt.fetch(p.dt.at(sequence_.first_token + chunk_.start + lane(), head), p.dt.dtype);
    gate.a.fetch(p.a.at(head), p.a.dtype);
    if (p.dt_bias) gate.bias.fetch(p.dt_bias.at(head), p.dt_bias.dtype);
    return gate;
  }

  // One warp calls this for a head, after multiply().
  __device__ void store_gates(const Gate& gate, HeadChunk<T>& target) const {
    const Prefill& p = work_.p;
    float size = gate.dt.value(p.dt.dtype) + gate.bias.value(p.dt_bias.dtype);
    if (p.softplus) size = softplus(size);
    size = size < p.least_dt ? p.least_dt : size > p.most_dt ? p.most_dt : size;
    if (lane() >= chunk_.tokens) size = 0;
    // A decay below this is 0 in fp32. Its logarithm would swamp the later tokens' in the sum.
    constexpr float kLeastLogDecay = -128;
    float sum = gate.a.value(p.a.dtype) * kLog2e * size;
    if (sum < kLeastLogDecay) sum = kLeastLogDecay;
#pragma unroll
    for (int offset = 1; offset < kWarpSize; offset *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, offset);
      if (lane() >= offset) sum += earlier;
    }
    const auto of_token = [](float value, int t) { return __shfl_sync(kAllLanes, value, t); };
    auto& factors = target.factors[lane() / 2];
    factors.read[lane() % 2] = decay_from_log(sum / kLog2e);
    factors.write[lane() % 2] = size * ptx::exp2(of_token(sum, kChunkTokens - 1) - sum);

    float row_sums[kHalves][2], column_sums[kHalves][4], column_sizes[kHalves][4];
    const auto row = [](int half, int r) { return 16 * half + 8 * r + lane() / 4; };
    const auto column = [](int half, int i) {
      return 16 * half + i / 2 * 8 + lane() % 4 * 2 + i % 2;
    };
#pragma unroll
    for (int i = 0; i < kHalves * 4; ++i) {
      if (i % 4 < 2) row_sums[i / 4][i % 4] = of_token(sum, row(i / 4, i % 4));
      column_sums[i / 4][i % 4] = of_token(sum, column(i / 4, i % 4));
      column_sizes[i / 4][i % 4] = of_token(size, column(i / 4, i % 4));
    }
#pragma unroll
    for (int block = 0; block < kCausalBlocks; ++block) {
      const int half = block > 0, earlier = block / 2;
      Square weights;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int tile = i / 4, r = i / 2 % 2, own = 2 * tile + i % 2;
        const float decay = ptx::exp2(row_sums[half][r] - column_sums[earlier][own]);
        const float weight = products_[block][tile][i % 4] * (decay * column_sizes[earlier][own]);
        weights[tile][i % 4] = column(earlier, own) <= row(half, r) ? weight : 0.f;
      }
      target.weights[block][lane()] = Operands<T>::Weights::of(weights);
    }
  }

 private:
  static constexpr int kRun = 8;  // tokens

  // The lane's address for 16 channels of half a chunk, as a left operand.
  __device__ uint32_t square_at(int which, int half, int step) const {
    const uint32_t* row = shared_.words[which][16 * half + lane() % 16];
    return ptx::shared_address(row + 8 * step + lane() / 16 * 4);
  }

  // The same values, as right operands for its two tiles of tokens.
  __device__ void load_tokens(uint32_t (&w)[4], int which, int half, int step) const {
    const uint32_t* row = shared_.words[which][16 * half + lane() / 16 * 8 + lane() % 8];
    ptx::load_matrices(w, ptx::shared_address(row + 8 * step + lane() / 8 % 2 * 4));
  }

  __device__ void convolve(Vec4<T> (&results)[kRun], int which, int channel, int start,
                           int tokens) const {
    const auto& [groups, group_heads, dim, dstate] = work_.p.sizes;
    const Conv& conv = work_.conv;
    const View<3>& input = which == 0 ? work_.p.b : work_.p.c;
    const char* first = input.at(sequence_.first_token + start, group_, channel);
    if (!conv.weight) return load_rows(results, first, input.stride[0], input.stride[2], 0, tokens);

    Vec4<T> rows[kHistory + kRun];
    load_rows(rows, first - kHistory * input.stride[0], input.stride[0], input.stride[2],
              kHistory - start, kHistory + tokens);
    if (starts_early(work_)) ptx::wait_for_previous_kernel();
    const int own = groups * group_heads * dim + (which * groups + group_) * dstate + channel;
    const T* history = work_.history(sequence_.index, own);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      if (start + i < kHistory)
        ptx::load_words(rows[i].words, history + int64_t{start + i} * conv_channels(work_.p.sizes));
    }
    Taps taps[kLaneChannels];
#pragma unroll
    for (int i = 0; i < Taps::kCount; ++i) {
      const float4 values = *reinterpret_cast<const float4*>(work_.tap(i, own));
      taps[0].values[i] = values.x, taps[1].values[i] = values.y;
      taps[2].values[i] = values.z, taps[3].values[i] = values.w;
    }

    Floats x[kHistory + kRun];
#pragma unroll
    for (int i = 0; i < kHistory + kRun; ++i) {
      rows[i].widen(x[i]);
      if (i < kHistory) continue;
      Floats values;
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c)
        values[c] = taps[c](x[i - 3][c], x[i - 2][c], x[i - 1][c], x[i][c]);
      results[i - kHistory] = Vec4<T>::rounded(values);
    }
  }

  const Work<T, Width>& work_;
  Shared& shared_;
  const Sequence sequence_;
  const Chunk chunk_;
  const int group_;
  Square products_[kCausalBlocks] = {};
};

// `parts` CTAs share a group's heads.
template <typename T, int Width>
__global__ void __launch_bounds__(kThreads, 6)
    prepare_kernel(const __grid_constant__ Work<T, Width> work, const unsigned parts) {
  __shared__ typename Preparation<T, Width>::Shared shared;
  starts_early(work) ? ptx::start_beside_previous_kernel() : ptx::wait_for_previous_kernel();
  const Prefill& p = work.p;
  const unsigned groups = p.sizes.groups, group_heads = p.sizes.group_heads;
  const int part = blockIdx.x % parts, group = blockIdx.x / parts % groups;
  const int number = blockIdx.x / parts / groups;
  const Sequence sequence = find_sequence(p.routing, [&](int index, int begin) {
    return work.plan.first_chunk(index, begin) <= number;
  });
  const Chunks chunks{sequence.length, own_checkpoint(p, sequence).offset};
  const int index = number - work.plan.first_chunk(sequence.index, sequence.first_token);
  if (sequence.start_slot == kNoSlot || index < 0 || index >= chunks.count())
    return ptx::wait_for_previous_kernel();

  Preparation<T, Width> preparation(work, shared, sequence, chunks[index], group);
  const int stride = parts * kWarps, end = (group + 1) * group_heads;
  int head = group * group_heads + part * kWarps + warp_index();
  auto gate = preparation.fetch_gate(min(head, end - 1));
  preparation.stage_inputs();
  __syncthreads();
  if (part == 0) preparation.store_inputs(work.workspace.groups[int64_t{number} * groups + group]);
  preparation.multiply();
  HeadChunk<T>* heads = work.workspace.heads + int64_t{number} * groups * group_heads;
#pragma unroll 1
  for (; head < end; head += stride) {
    const auto next = preparation.fetch_gate(min(head + stride, end - 1));
    preparation.store_gates(gate, heads[head]);
    gate = next;
  }
}

}  // namespace ebbtide::mamba::prefill
