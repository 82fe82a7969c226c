// The scan's shared memory, and the traffic between it and global memory.
#pragma once

#include "common/vec4.cuh"
#include "mamba/prefill/segment.cuh"

namespace ebbtide::mamba::prefill {

// Where one of the warp's blocks is among its CTA's.
template <int Blocks>
__device__ inline unsigned block_offset(int block) {
  return threadIdx.x % kThreads / kWarpSize * Blocks + block;
}

// A CTA's rows of x for a chunk, from kHistory tokens before it. Its outputs then replace them,
// from row 0. The padding spreads rows over the banks.
template <int Blocks>
struct Rows {
  static constexpr int kCount = kHistory + kChunkTokens;
  static constexpr int kPieces = 2 * Blocks * kWarps;  // of 16 bytes

  uint4 pieces[kCount][kPieces + 1];

  // The piece for one side of one of the warp's blocks.
  __device__ uint4& own(int row, int block, int side) {
    return pieces[row][2 * block_offset<Blocks>(block) + side];
  }
};

// The first pass needs only the start of a group's chunk, and of a head's.
template <typename T, int Width, int Blocks, Pass P = Pass::kOutputs>
struct Stage {
  std::conditional_t<P == Pass::kOutputs, GroupChunk<Width>, GroupWrites<Width>> group;
  std::conditional_t<P == Pass::kOutputs, HeadChunk<T>, Gates> heads[kScanHeads];
  Rows<Blocks> rows;
  ptx::Mbarrier group_landed;  // for a warpgroup's products, which get the group in a bulk copy
};

// The blocks of a CTA, numbered within their group.
struct Share {
  int group;
  int first_block, end_block;
  int head_blocks;
  int first_member;  // the first block's head, within the group

  __device__ Share(const Sizes& sizes, const Plan& plan, int number)
      : group(number / plan.parts),
        first_block(number % plan.parts * plan.cta_blocks),
        end_block(min(first_block + plan.cta_blocks, plan.group_blocks)),
        head_blocks(sizes.dim / kBlockRows),
        first_member(first_block / head_blocks) {}

  // A warp may have blocks past the end. They repeat the last one, and their results are dropped.
  struct Place {
    int head, row;
    int staged_head;
    bool exists;
  };

  __device__ Place place(const Sizes& sizes, int offset) const {
    const int block = min(first_block + offset, end_block - 1) - first_member * head_blocks;
    int staged = 0;
#pragma unroll
    for (int head = 1; head < kScanHeads; ++head) staged += block >= head * head_blocks;
    return {group * sizes.group_heads + first_member + staged,
            (block - staged * head_blocks) * kBlockRows, staged, first_block + offset < end_block};
  }
};

// One thread's part in moving chunks. It takes the same 8 channels in each of its rows, and stores
// only pieces that it also fetches. Neighbouring threads cover whole lines of memory.
template <typename T, int Width, int Blocks>
class Mover {
 public:
  // The first pass leaves the conv's results in `out`, for a scan that `follows_updates`.
  __device__ Mover(const Work<T, Width>& work, const Segment& segment, const Share& share,
                   bool follows_updates)
      : work_(work),
        sequence_(segment.sequence.index),
        reads_out_(follows_updates && work.conv.weight) {
    const Prefill& p = work.p;
    const int first_token = segment.sequence.first_token;
    const auto own = share.place(p.sizes, piece() / 2);
    const int row = own.row + piece() % 2 * 8;
    exists_ = own.exists, channel_ = own.head * p.sizes.dim + row;
    out_ = p.out.at(first_token, own.head, row);
    x_ = reads_out_ ? out_ : p.x.at(first_token, own.head, row);
    first_chunk_ = work.plan.first_chunk(sequence_, first_token);
    group_ = share.group, first_head_ = share.place(p.sizes, 0).head;
    heads_ = share.place(p.sizes, kWarps * Blocks).staged_head + 1;
  }

  // Whether the rows that it fetches have yet to pass through the conv.
  __device__ bool convolves() const { return work_.conv.weight && !reads_out_; }

  // Starts the copies of a chunk.
  template <Pass P>
  __device__ void fetch(Stage<T, Width, Blocks, P>& stage, int index, Chunk chunk) const {
    const Sizes& sizes = work_.p.sizes;
    const int64_t groups = int64_t{first_chunk_ + index} * sizes.groups;
    const GroupChunk<Width>& group = work_.workspace.groups[groups + group_];
    constexpr int kBytes = sizeof(stage.group);
    if constexpr (!kMultipliesTogether<T>) {
      copy<kBytes / sizeof(uint4)>(&stage.group, &group, kBytes / sizeof(uint4));
    } else if (threadIdx.x == 0) {
      stage.group_landed.expect_bytes(kBytes);
      stage.group_landed.bulk_copy(&stage.group, &group, kBytes);
    }
    const HeadChunk<T>* heads = work_.workspace.heads + groups * sizes.group_heads + first_head_;
    if constexpr (P == Pass::kOutputs) {
      copy<kScanHeads * kHeadWords>(stage.heads, heads, heads_ * kHeadWords);
    } else {
      const int head = threadIdx.x / (kChunkTokens / 2), pair = threadIdx.x % (kChunkTokens / 2);
      if (head < heads_)
        ptx::copy_async(&stage.heads[head].factors[pair], &heads[head].factors[pair]);
    }
    fetch_rows(stage.rows, chunk);
  }

  __device__ void store_rows(const Rows<Blocks>& rows, Chunk chunk) const {
    const int64_t stride = work_.p.out.stride[0];
    char* address = out_ + (chunk.start + first_row()) * stride;
#pragma unroll
    for (int i = 0; i < kChunkTokens; i += kRowsAtOnce, address += kRowsAtOnce * stride) {
      const uint4 words = rows.pieces[first_row() + i][piece()];
      ptx::store_words_if(exists_ && first_row() + i < chunk.tokens, address,
                          {words.x, words.y, words.z, words.w});
    }
  }

  __device__ void zero_outputs(int tokens) const {
#pragma unroll 1
    for (int t = first_row(); exists_ && t < tokens; t += kRowsAtOnce)
      ptx::store_words(out_ + t * work_.p.out.stride[0], {0u, 0u, 0u, 0u});
  }

 private:
  static constexpr int kHeadWords = sizeof(HeadChunk<T>) / sizeof(uint4);
  static constexpr int kRowsAtOnce = kThreads / Rows<Blocks>::kPieces;

  __device__ static int piece() { return threadIdx.x % Rows<Blocks>::kPieces; }
  __device__ static int first_row() { return threadIdx.x / Rows<Blocks>::kPieces; }

  template <int MostWords>
  __device__ static void copy(void* shared, const void* global, int words) {
    uint4* target = static_cast<uint4*>(shared) + threadIdx.x;
    const uint4* source = static_cast<const uint4*>(global) + threadIdx.x;
    __builtin_assume(threadIdx.x < kThreads);
#pragma unroll
    for (int i = 0; i < MostWords; i += kThreads) {
      if (i + static_cast<int>(threadIdx.x) < words) ptx::copy_async(target + i, source + i);
    }
  }

  // Rows past the chunk's end become zeros, since another sequence's NaN would reach the products.
  __device__ void fetch_rows(Rows<Blocks>& rows, Chunk chunk) const {
    const View<3>& x = work_.p.x;
    const int first = chunk.start - kHistory + first_row(), end = chunk.start + chunk.tokens;
    if (first < 0 && convolves()) {
      const int64_t row = int64_t{first + kHistory} * conv_channels(work_.p.sizes);
      ptx::copy_async(&rows.pieces[first_row()][piece()], work_.history(sequence_, channel_) + row);
    }
    const int64_t stride = reads_out_ ? work_.p.out.stride[0] : x.stride[0];
    const char* address = x_ + first * stride;
    if (work_.p.has_aligned_x || reads_out_) {
#pragma unroll
      for (int i = 0; i < rows.kCount; i += kRowsAtOnce, address += kRowsAtOnce * stride) {
        if ((i > 0 || first >= 0) && (i < kChunkTokens || first_row() < kHistory))
          ptx::copy_async(&rows.pieces[first_row() + i][piece()], address, first + i < end);
      }
      return;
    }
#pragma unroll 1
    for (int i = first < 0 ? kRowsAtOnce : 0; first_row() + i < rows.kCount; i += kRowsAtOnce) {
      Vec4<T> halves[2];
      if (first + i < end) {
        halves[0].gather(address + i * stride, x.stride[2]);
        halves[1].gather(address + i * stride + kLaneChannels * x.stride[2], x.stride[2]);
      }
      rows.pieces[first_row() + i][piece()] = {halves[0].words[0], halves[0].words[1],
                                               halves[1].words[0], halves[1].words[1]};
    }
  }

  const Work<T, Width>& work_;
  const char* x_;  // at the sequence's first token, as is out_
  char* out_;
  const int sequence_;
  const bool reads_out_;
  int channel_, first_chunk_, group_, first_head_, heads_;
  bool exists_;
};

}  // namespace ebbtide::mamba::prefill
