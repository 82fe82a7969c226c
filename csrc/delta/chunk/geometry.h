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
};

// The halves of a head that a CTA takes. Two share the work that doesn't depend on the state.
constexpr int halves_per_cta(long heads, const Device& device) {
  return 2 * heads <= device.multiprocessors ? 1 : 2;
}

// Whether sequences of this mean length run faster in chunks than token by token.
constexpr bool is_worth_chunks(int tokens, int sequences) { return tokens >= 8L * sequences; }

}  // namespace ebbtide::delta::chunk
