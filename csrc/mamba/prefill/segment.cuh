// The chunks that a CTA of the scan runs. Most sequences are one segment.
#pragma once

#include "mamba/prefill/workspace.cuh"

namespace ebbtide::mamba::prefill {

// A cut sequence takes two passes. The first finds what each segment does to the state, and the
// second starts each segment from the earlier ones' updates.
enum class Pass { kUpdates, kOutputs };

// Cut n is at the batch's token (n + 1) * span.
struct Segment {
  Sequence sequence;
  Checkpoint checkpoint;
  Chunks chunks;
  int first_cut, cuts;  // those in the sequence
  int index;            // among the sequence's segments, or negative if the CTA has none
  int begin, end;       // chunks

  // The first pass has two numbers for each cut: the segment that starts there, and a first one
  // that ends there. The second has one for each cut, and then each sequence's first segment.
  template <Pass P>
  __device__ static Segment of(const Prefill& p, const Plan& plan, int number) {
    const int cut = P == Pass::kUpdates ? number / 2 : number;
    const bool is_first = P == Pass::kUpdates ? number % 2 : cut >= plan.cuts;
    const auto starts_by = [&](int, int begin) { return begin <= (cut + 1) * plan.span; };
    Segment own;
    own.sequence = cut < plan.cuts ? find_sequence(p.routing, starts_by)
                                   : load_sequence(p.routing, cut - plan.cuts);
    const int first_token = own.sequence.first_token, length = own.sequence.length;
    own.checkpoint = own_checkpoint(p, own.sequence);
    own.chunks = {length, own.checkpoint.offset};
    own.first_cut = own.cuts = 0;
    if (plan.is_cut(length) && own.sequence.start_slot != kNoSlot) {
      own.first_cut = first_token / plan.span;
      own.cuts = (first_token + length - 1) / plan.span - own.first_cut;
    }
    own.index = is_first ? 0 : cut - own.first_cut + 1;
    const bool has_cut = cut >= own.first_cut && cut < own.first_cut + own.cuts;
    if (cut < plan.cuts && (!has_cut || (is_first && cut != own.first_cut))) own.index = -1;
    const auto start_of = [&](int index) {
      if (index > own.cuts) return own.chunks.count();
      return index <= 0 ? 0 : ((own.first_cut + index) * plan.span - first_token) / kChunkTokens;
    };
    own.begin = start_of(own.index), own.end = start_of(own.index + 1);
    return own;
  }

  __device__ int turns() const { return end - begin; }

  // The first pass's number for one of the sequence's segments.
  __device__ int number_of(int segment) const {
    return segment == 0 ? 2 * first_cut + 1 : 2 * (first_cut + segment - 1);
  }
};

}  // namespace ebbtide::mamba::prefill
