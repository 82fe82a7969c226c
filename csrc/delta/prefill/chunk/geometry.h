// How prefill is cut into chunks and CTAs. Plain C++, shared by host and kernel.
#pragma once

#include "common/arch.h"

namespace ebbtide::delta::chunk {

constexpr int kHeadDim = 128;
constexpr int kHalfDim = 64;  // the rows of a state that one warpgroup holds
constexpr int kBlock = 16;    // the tokens in a warp's matrix fragment

// KDA's chunks are short: its per-channel decay factors out of a product only over a few tokens.
EBBTIDE_HOST_DEVICE constexpr int chunk_tokens(bool per_channel) {
  return per_channel ? kBlock : 64;
}

struct Span {
  int first_token;
  int count;
};

// A range of tokens, divided into chunks. A chunk ends at the checkpoint, so that one may be short,
// as the last may be.
template <int Tokens>
struct ChunkRange {
  Span sequence;
  int checkpoint;  // the tokens before the checkpoint, or 0 for none

  EBBTIDE_HOST_DEVICE constexpr int before_checkpoint() const {
    return ceil_div(checkpoint, Tokens);
  }

  EBBTIDE_HOST_DEVICE constexpr int chunks() const {
    return before_checkpoint() + ceil_div(sequence.count - checkpoint, Tokens);
  }

  EBBTIDE_HOST_DEVICE constexpr Span operator[](int chunk) const {
    const int later = chunk - before_checkpoint();
    const int begin = later < 0 ? chunk * Tokens : checkpoint + later * Tokens;
    const int left = (later < 0 ? checkpoint : sequence.count) - begin;
    return {sequence.first_token + begin, left < Tokens ? left : Tokens};
  }

  // Segment `index` of `count`, each a run of whole chunks. The last ones may be short or empty.
  EBBTIDE_HOST_DEVICE constexpr ChunkRange segment(int index, int count) const {
    const int length = ceil_div(ceil_div(sequence.count, Tokens), count) * Tokens;
    const int begin = index * length, left = sequence.count > begin ? sequence.count - begin : 0;
    const bool has_checkpoint = checkpoint > begin && checkpoint - begin <= length;
    return {{sequence.first_token + begin, left < length ? left : length},
            has_checkpoint ? checkpoint - begin : 0};
  }

  EBBTIDE_HOST_DEVICE constexpr int end() const { return sequence.first_token + sequence.count; }
};

// How many halves of a head a CTA takes. Taking both shares the work that doesn't depend on the
// state, so a head is split only if half of the SMs would be idle.
constexpr int halves_per_cta(long heads, const Device& device) {
  return 2 * heads <= device.multiprocessors && device.max_cluster > 1 ? 1 : 2;
}

// How many segments each GDN sequence is split into, to give idle SMs work. `heads` is the total
// over all sequences, and `tokens` is their mean length.
constexpr int segments_for(long heads, int tokens, const Device& device) {
  // Times are in chunks. Splitting costs kSplitting for two extra launches, and 1 for each segment.
  constexpr int kSplitting = 12;
  const int chunks = ceil_div(tokens, chunk_tokens(false));
  int best = 1, least = chunks;
  for (int segments = 3; halves_per_cta(heads * segments, device) == 1; ++segments) {
    const int time = 2 * ceil_div(chunks, segments) + kSplitting + segments;
    if (time < least) best = segments, least = time;
  }
  return best;
}

// Whether to fuse the norm. Fused, it adds a fixed time to each chunk, while its own kernel takes
// longer the more heads there are. `heads` is the total over all segments, and `tokens` is a
// segment's mean length.
constexpr bool fuses_norm(long heads, int tokens, bool per_channel, const Device& device) {
  // The unit of time is what the norm's own kernel takes for one chunk of one head.
  constexpr int kFusedChunk = 40, kLaunch = 256;
  const long chunks = ceil_div(tokens, chunk_tokens(false));
  return !per_channel && halves_per_cta(heads, device) == 1 &&
         chunks * kFusedChunk < chunks * heads + kLaunch;
}

// In a batch that is short on average, sequences of this length still run in chunks.
constexpr int kLongPrompt = 128;

// Whether sequences of this mean length run faster in chunks than token by token.
constexpr bool is_worth_chunks(int tokens, int sequences, bool per_channel) {
  return tokens >= (per_channel ? 10L : 15L) * sequences;
}

}  // namespace ebbtide::delta::chunk
