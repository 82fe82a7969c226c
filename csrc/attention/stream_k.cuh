// Finds a CTA's share of a batch of decodes or verifies, from the lengths in device memory.
//
// The CTAs of a group process the same units for neighbouring KV heads. The heads of one cache slot
// lie side by side in memory, and so are read at about the same time.
#pragma once

#include "attention/rows.cuh"

namespace ebbtide::attention {

// A CTA has two records for the combine kernel. Only the first and last work of its share can be
// parts of a split unit, and only the last can be a unit's first part.
__device__ inline int stream_k_record(const Part& part) {
  return 2 * blockIdx.x + (part.index == 0);
}

// The warp that publishes the work calls this first.
__device__ inline void clear_stream_k_records(const Params& p, const Partials& partials) {
  const int lane = threadIdx.x % kWarpSize;
  if (lane < 2 && p.split_keys) partials.works[2 * blockIdx.x + lane].part = {};
}

// For tiles of `Keys` keys and units of N rows. A whole warp uses this.
template <int Keys, int N>
class StreamK {
  // A sequence's units for one CTA of a group. They all cover the same keys.
  struct Units : Sequence {
    Range seen;
    int count, tiles;

    __device__ Units(const Params& p, int index) : Sequence(p, index) {
      seen = p.window.seen(keys - tokens, keys - 1, keys);
      const uint32_t rows = tokens > p.max_decode_tokens ? 0 : tokens * p.group.value;
      count = p.heads_per_cta.value * ((rows + N - 1) / N);
      tiles = seen.tiles(Keys);
    }

    __device__ uint32_t each() const { return kUnitCost + tiles; }
    __device__ uint64_t cost() const { return uint64_t{each()} * static_cast<uint32_t>(count); }

    // `own_head` counts the CTA's KV heads.
    __device__ Work work(const Params& p, int own_head, int row_tile, Portion portion) const {
      return {rows(p, own_head * p.cta_group.value + member(p), row_tile, N), seen,
              (seen.first_tile(Keys) + portion.tiles.begin) * Keys,
              portion.tiles.end - portion.tiles.begin, portion.part};
    }
  };

 public:
  // Each lane totals a run of sequences, and the search starts in the run where the share does.
  __device__ void start(const Params& p) {
    if (p.deals_units) {
      unit_ = 0, sequence_ = cta_group(p);
      return;
    }
    const int lane = threadIdx.x % kWarpSize, lanes = min(p.sequences, kWarpSize);
    const int run = static_cast<uint32_t>(p.sequences + kWarpSize - 1) / kWarpSize;
    uint64_t own = 0;
    uint32_t units = 0, costliest = 0;
#pragma unroll 2
    for (int index = lane * run, i = 0; i < run; ++i, ++index) {
      Units each(p, min(index, p.sequences - 1));
      if (index >= p.sequences) each.count = 0;
      own += each.cost(), units += each.count;
      costliest = max(costliest, each.count ? each.each() : 0);
    }
    const uint64_t through = warp_inclusive_sum(own, lanes);
    const uint64_t total = __shfl_sync(kAllLanes, through, lanes - 1);
    shares_ = Shares::of(total, __reduce_add_sync(kAllLanes, units),
                         __reduce_max_sync(kAllLanes, costliest), p.cta_groups);
    end_ = min(begin(p) + shares_.size, total);
    const int first = __popc(__ballot_sync(kAllLanes, lane < lanes && through <= begin(p)));
    position_ = first < lanes ? __shfl_sync(kAllLanes, through - own, first) : total;
    sequence_ = first * run;
  }

  // Returns the CTA's next work, which has no tiles once its share is done.
  __device__ Work next(const Params& p) {
    if (p.deals_units) return next_dealt(p);
    while (position_ < end_) {
      const Units units(p, sequence_);
      if (position_ + units.cost() <= begin(p) || units.count == 0) {
        position_ += units.cost(), ++sequence_;
        continue;
      }
      if (position_ + units.each() <= begin(p)) {
        unit_ = (begin(p) - position_) / units.each();
        position_ += uint64_t{units.each()} * unit_;
      }
      const int unit = unit_;
      Portion mine =
          shares_.portion(cta_group(p), position_ + kUnitCost, units.tiles, p.split_keys);
      position_ += units.each();
      if (++unit_ == units.count) unit_ = 0, ++sequence_;
      if (mine.part.count == 0) continue;

      mine.part.first_slot += member(p) * partial_slots(p.cta_groups.value);
      return units.work(p, p.heads_per_cta.remainder(unit), p.heads_per_cta.quotient(unit), mine);
    }
    return {};
  }

 private:
  // Short sequences are dealt to the groups in turn, whole, and each once for each of a CTA's KV
  // heads. `sequence_` then counts those pairs, and `unit_` the pair's tiles of rows.
  __device__ Work next_dealt(const Params& p) {
    for (; sequence_ < p.sequences * p.heads_per_cta.value; sequence_ += p.cta_groups.value) {
      const Units units(p, p.heads_per_cta.quotient(sequence_));
      if (units.count == 0) continue;
      const Work work =
          units.work(p, p.heads_per_cta.remainder(sequence_), unit_, {{0, units.tiles}, {0, 1}});
      if (++unit_ * p.heads_per_cta.value == units.count)
        unit_ = 0, sequence_ += p.cta_groups.value;
      return work;
    }
    return {};
  }

  __device__ static int member(const Params& p) { return p.cta_group.remainder(blockIdx.x); }
  __device__ static uint32_t cta_group(const Params& p) { return p.cta_group.quotient(blockIdx.x); }
  __device__ uint64_t begin(const Params& p) const { return shares_.size * cta_group(p); }

  Shares shares_;
  uint64_t end_, position_;  // as the total cost of all earlier units
  int sequence_, unit_ = 0;
};

}  // namespace ebbtide::attention
