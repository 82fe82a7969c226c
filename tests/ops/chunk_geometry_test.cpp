// A sequence's chunks, and its segments, cover it once and in order, and one has its checkpoint.
// Plain C++, so it needs no GPU.
#include <cstdio>

#include "delta/prefill/chunk/geometry.h"

using namespace ebbtide::delta::chunk;

template <int Tokens>
bool is_right(int length, int checkpoint) {
  constexpr int kFirst = 1000;
  const ChunkRange<Tokens> range{{kFirst, length}, checkpoint};
  int done = 0, short_chunks = 0;
  for (int chunk = 0; chunk < range.chunks(); ++chunk) {
    const Span span = range[chunk];
    if (span.first_token != kFirst + done || span.count < 1 || span.count > Tokens) return false;
    done += span.count, short_chunks += span.count < Tokens;
    if ((done == checkpoint) != (chunk + 1 == range.before_checkpoint())) return false;
  }
  return done == length && short_chunks <= 1 + (checkpoint % Tokens != 0);
}

bool has_right_segments(int length, int checkpoint, int count) {
  constexpr int kFirst = 1000, kTokens = chunk_tokens(false);
  const ChunkRange<kTokens> whole{{kFirst, length}, checkpoint};
  int done = 0, checkpoints = 0;
  for (int index = 0; index < count && done < length; ++index) {
    const auto [span, offset] = whole.segment(index, count);
    if (span.first_token != kFirst + done || done % kTokens || span.count < 1) return false;
    if (offset && (done + offset != checkpoint || offset > span.count)) return false;
    done += span.count, checkpoints += offset > 0;
    if (done == length && whole.segment(index + 1, count).sequence.count) return false;
  }
  return done == length && checkpoints == (checkpoint > 0);
}

constexpr ebbtide::Device kH100{.multiprocessors = 132, .max_cluster = 8};
static_assert(segments_for(8, 8192, kH100) == 8 && segments_for(16, 8192, kH100) == 4);
static_assert(segments_for(32, 8192, kH100) == 1 && segments_for(8, 512, kH100) == 1);
static_assert(is_worth_chunks(30, 2, false) && !is_worth_chunks(29, 2, false));
static_assert(is_worth_chunks(20, 2, true) && !is_worth_chunks(19, 2, true));
static_assert(fuses_norm(48, 8192, false, kH100) && !fuses_norm(32, 8192, false, kH100));
static_assert(fuses_norm(32, 512, false, kH100) && !fuses_norm(32, 512, true, kH100));
static_assert(!fuses_norm(96, 512, false, kH100));

int main() {
  for (int length = 0; length <= 300; ++length) {
    for (int checkpoint = 0; checkpoint <= length; ++checkpoint) {
      if (is_right<chunk_tokens(false)>(length, checkpoint) &&
          is_right<chunk_tokens(true)>(length, checkpoint) &&
          has_right_segments(length, checkpoint, 3) && has_right_segments(length, checkpoint, 7))
        continue;
      std::printf("%d tokens with a checkpoint at %d are cut wrongly\n", length, checkpoint);
      return 1;
    }
  }
}
