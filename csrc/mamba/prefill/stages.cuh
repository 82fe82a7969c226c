// The scan's shared memory, and the traffic between it and global memory.
#pragma once

#include "common/vec4.cuh"
#include "mamba/prefill/segment.cuh"

namespace ebbtide::mamba::prefill {

// A warp's rows of x for a chunk, from kHistory tokens before it. Its outputs then replace them,
// from row 0. The padding spreads rows over the banks.
template <int Blocks>
struct Rows {
  static constexpr int kCount = kHistory + kChunkTokens;
  static constexpr int kPieces = 2 * Blocks;  // of 16 bytes

  uint4 pieces[kCount][kPieces + 1];
};

template <typename T, int Width, int Blocks>
struct Stage {
  GroupChunk<Width> group;
  HeadChunk<T> heads[kScanHeads];
  Rows<Blocks> rows[kWarps];
  ptx::Mbarrier group_landed;  // for a warpgroup's products, which get the group in a bulk copy
};

template <typename T, int Width, int Blocks>
struct Stages {
  static constexpr int kCount = 3 * sizeof(Stage<T, Width, Blocks>) <= kPortableSharedBytes ? 3 : 2;

  Stage<T, Width, Blocks> stages[kCount];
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

// One thread's part in moving chunks. It takes the same 8 channels in every row of its warp.
template <typename T, int Width, int Blocks>
class Mover {
 public:
  __device__ Mover(const Work<T, Width>& work, const Segment& segment, const Share& share)
      : work_(work), sequence_(segment.sequence.index) {
    const Prefill& p = work.p;
    const int first_token = segment.sequence.first_token;
    const auto own = share.place(p.sizes, threadIdx.x / kWarpSize * Blocks + piece() / 2);
    const int row = own.row + piece() % 2 * 8;
    exists_ = own.exists, channel_ = own.head * p.sizes.dim + row;
    x_ = p.x.at(first_token, own.head, row), out_ = p.out.at(first_token, own.head, row);
    first_chunk_ = work.plan.first_chunk(sequence_, first_token);
    group_ = share.group, first_head_ = share.place(p.sizes, 0).head;
    const int heads = share.place(p.sizes, kWarps * Blocks).staged_head + 1;
    head_words_ = heads * (sizeof(HeadChunk<T>) / sizeof(uint4));
  }

  // Starts the copies of a chunk.
  template <Pass P>
  __device__ void fetch(Stage<T, Width, Blocks>& stage, int index, Chunk chunk) const {
    const Sizes& sizes = work_.p.sizes;
    const int64_t groups = int64_t{first_chunk_ + index} * sizes.groups;
    const GroupChunk<Width>& group = work_.workspace.groups[groups + group_];
    constexpr int kBytes = P == Pass::kOutputs ? sizeof(group) : sizeof(group.b);
    if constexpr (!kMultipliesTogether<T>) {
      copy<kBytes / sizeof(uint4)>(&stage.group, &group, kBytes / sizeof(uint4));
    } else if (threadIdx.x == 0) {
      stage.group_landed.expect_bytes(kBytes);
      stage.group_landed.bulk_copy(&stage.group, &group, kBytes);
    }
    copy<sizeof(stage.heads) / sizeof(uint4)>(
        stage.heads, work_.workspace.heads + groups * sizes.group_heads + first_head_, head_words_);
    fetch_rows(stage.rows[threadIdx.x / kWarpSize], chunk);
  }

  __device__ void store_outputs(const Rows<Blocks>& rows, Chunk chunk) const {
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
  static constexpr int kRowsAtOnce = kWarpSize / Rows<Blocks>::kPieces;

  __device__ static int piece() { return threadIdx.x % Rows<Blocks>::kPieces; }
  __device__ static int first_row() { return threadIdx.x % kWarpSize / Rows<Blocks>::kPieces; }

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
    if (first < 0 && work_.conv.weight) {
      const int64_t row = int64_t{first + kHistory} * conv_channels(work_.p.sizes);
      ptx::copy_async(&rows.pieces[first_row()][piece()], work_.history(sequence_, channel_) + row);
    }
    const char* address = x_ + first * x.stride[0];
    if (work_.p.has_aligned_x) {
#pragma unroll
      for (int i = 0; i < rows.kCount; i += kRowsAtOnce, address += kRowsAtOnce * x.stride[0]) {
        if ((i > 0 || first >= 0) && (i < kChunkTokens || first_row() < kHistory))
          ptx::copy_async(&rows.pieces[first_row() + i][piece()], address, first + i < end);
      }
      return;
    }
#pragma unroll 1
    for (int i = first < 0 ? kRowsAtOnce : 0; first_row() + i < rows.kCount; i += kRowsAtOnce) {
      Vec4<T> halves[2];
      if (first + i < end) {
        halves[0].gather(address + i * x.stride[0], x.stride[2]);
        halves[1].gather(address + i * x.stride[0] + kLaneChannels * x.stride[2], x.stride[2]);
      }
      rows.pieces[first_row() + i][piece()] = {halves[0].words[0], halves[0].words[1],
                                               halves[1].words[0], halves[1].words[1]};
    }
  }

  const Work<T, Width>& work_;
  const char* x_;  // at the sequence's first token, as is out_
  char* out_;
  const int sequence_;
  int channel_, first_chunk_, group_, first_head_, head_words_;
  bool exists_;
};

}  // namespace ebbtide::mamba::prefill
