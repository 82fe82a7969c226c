// A sequence's chunks cover it once, in order, and one ends at its checkpoint. Needs no GPU.
#include <cstdio>

#include "delta/chunk/geometry.h"

using namespace ebbtide::delta::chunk;

template <int Tokens>
bool is_right(int length, int checkpoint) {
  constexpr int kFirst = 1000;
  const Walk<Tokens> walk{{kFirst, length}, checkpoint};
  int done = 0, short_chunks = 0;
  for (int chunk = 0; chunk < walk.chunks(); ++chunk) {
    const Span span = walk[chunk];
    if (span.first_token != kFirst + done || span.count < 1 || span.count > Tokens) return false;
    done += span.count, short_chunks += span.count < Tokens;
    if ((done == checkpoint) != (chunk + 1 == walk.before_checkpoint())) return false;
  }
  return done == length && short_chunks <= 1 + (checkpoint % Tokens != 0);
}

int main() {
  for (int length = 0; length <= 300; ++length) {
    for (int checkpoint = 0; checkpoint <= length; ++checkpoint) {
      if (is_right<chunk_tokens(false)>(length, checkpoint) &&
          is_right<chunk_tokens(true)>(length, checkpoint))
        continue;
      std::printf("%d tokens with a checkpoint at %d are cut wrongly\n", length, checkpoint);
      return 1;
    }
  }
}
