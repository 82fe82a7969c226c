// How prefill is cut into chunks and CTAs. Plain C++, shared by host and kernel.
#pragma once

#include "common/arch.h"

namespace ebbtide::delta::chunk {

constexpr int kHeadDim = 128;
constexpr int kHalfDim = 64;  // the rows of a state that one warpgroup holds
constexpr int kBlock = 16;    // the tokens in a warp's matrix fragment

// A gate for each channel can be factored out of a product only over a few tokens.
EBBTIDE_HOST_DEVICE constexpr int chunk_tokens(bool per_channel) {
  return per_channel ? kBlock : 64;
}

struct Span {
  int first_token;
  int count;
};

// A sequence's chunks. One ends at its checkpoint, so it may be short as well as the last.
template <int Tokens>
struct Walk {
  Span sequence;
  int checkpoint;  // the tokens before it, or 0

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

  // One of `count` runs of whole chunks. The last ones may be short or empty.
  EBBTIDE_HOST_DEVICE constexpr Walk piece(int index, int count) const {
    const int length = ceil_div(ceil_div(sequence.count, Tokens), count) * Tokens;
    const int begin = index * length, left = sequence.count > begin ? sequence.count - begin : 0;
    const bool has_checkpoint = checkpoint > begin && checkpoint - begin <= length;
    return {{sequence.first_token + begin, left < length ? left : length},
            has_checkpoint ? checkpoint - begin : 0};
  }

  EBBTIDE_HOST_DEVICE constexpr int end() const { return sequence.first_token + sequence.count; }
};

// The halves of a head that a CTA takes. Two share the work that doesn't depend on the state.
constexpr int halves_per_cta(long heads, const Device& device) {
  return 2 * heads <= device.multiprocessors && device.max_cluster > 1 ? 1 : 2;
}

// The pieces that each of GDN's sequences is cut into, so that SMs that would be idle have work.
// `heads` counts every sequence's, and `tokens` is their mean length.
constexpr int pieces_for(long heads, int tokens, const Device& device) {
  // In units of the time that a chunk takes: two more launches, and a step for each piece.
  constexpr int kSplitting = 12;
  const int chunks = ceil_div(tokens, chunk_tokens(false));
  int best = 1, least = chunks;
  for (int pieces = 3; halves_per_cta(heads * pieces, device) == 1; ++pieces) {
    const int time = 2 * ceil_div(chunks, pieces) + kSplitting + pieces;
    if (time < least) best = pieces, least = time;
  }
  return best;
}

// The norm adds a fixed time to each chunk, while a launch of its own takes longer the more heads
// there are. `heads` counts every piece's, and `tokens` is a piece's mean length.
constexpr bool fuses_norm(long heads, int tokens, bool per_channel, const Device& device) {
  // In units of the time that the norm's own kernel takes for a chunk of one head.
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
