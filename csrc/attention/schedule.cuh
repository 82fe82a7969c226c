// Finds a CTA's work in a batch of decodes or verifies, from the lengths in device memory.
//
// The CTAs of a group process neighbouring hands of the same sequence. Those read the same keys, or
// heads that lie side by side in memory, and so do it at about the same time.
#pragma once

#include "attention/rows.cuh"

namespace ebbtide::attention {

// A CTA has two records for the combine kernel. Only its first and last work can be parts of a
// split unit, and only the last can be a unit's first part.
__device__ inline int step_record(const Part& part) { return 2 * blockIdx.x + (part.index == 0); }

// The warp that publishes the work calls this first.
__device__ inline void clear_step_records(const Params& p, const Partials& partials) {
  const int lane = threadIdx.x % kWarpSize;
  if (lane < 2 && p.split_keys) partials.works[2 * blockIdx.x + lane].part = {};
}

// That warp calls this last. The combine kernel may then start, and read the records at once.
__device__ inline void release_records() {
  __threadfence();
  __syncwarp();
  ptx::launch_dependents();
}

// One of a sequence's hands for this CTA.
struct Hand {
  int kv_head, row_tile;

  __device__ Hand(const Params& p, int own) {
    const int hand = own * p.cta_group.value + p.cta_group.remainder(blockIdx.x);
    kv_head = p.hands_per_head.quotient(hand), row_tile = p.hands_per_head.remainder(hand);
  }
};

// For tiles of `Keys` keys. A whole warp uses this.
template <int Keys>
class StepSchedule {
  // A sequence's units for one CTA of a group. They all cover the same keys.
  struct Units : Sequence {
    Range seen;
    uint32_t laps, count, tiles;  // A hand has a unit in each lap.

    __device__ Units(const Params& p, int index) : Sequence(p, index) {
      seen = p.window.seen(keys - tokens, keys - 1, keys);
      const uint32_t rows = tokens > p.max_decode_tokens ? 0 : tokens * p.group.value;
      laps = p.lap_rows.quotient(rows + p.lap_rows.value - 1), count = p.hands_per_cta.value * laps;
      tiles = seen.tiles(Keys);
    }

    __device__ uint32_t each() const { return kUnitCost + tiles; }
    __device__ uint64_t cost() const { return uint64_t{each()} * count; }

    // A hand's last unit may have no rows.
    __device__ Work work(const Params& p, int own_hand, int lap, Portion portion) const {
      const Hand hand(p, own_hand);
      portion.part.first_slot += member(p) * partial_slots(p.cta_groups.value);
      return {rows(p, hand.kv_head, lap * p.hands_per_head.value + hand.row_tile, p.step_rows),
              seen, (seen.first_tile(Keys) + portion.tiles.begin) * Keys,
              portion.tiles.end - portion.tiles.begin, portion.part};
    }
  };

 public:
  __device__ void start(const Params& p) {
    index_ = cta_group(p);
    if (p.weighs_units) weigh(p);
  }

  // Returns the CTA's next work, which has no tiles once all are done.
  __device__ Work next(const Params& p) { return shares_.size ? next_of_share(p) : next_dealt(p); }

 private:
  // Changes to stream-K unless dealing is as fast. Each lane totals a run of sequences, and the
  // search starts in the run where the share does.
  __device__ void weigh(const Params& p) {
    const int lane = threadIdx.x % kWarpSize;
    const int run = static_cast<uint32_t>(p.sequences + kWarpSize - 1) / kWarpSize;
    uint64_t own = 0;
    uint32_t longest = 0;
#pragma unroll 1
    for (int index = lane * run; index < min(lane * run + run, p.sequences); ++index) {
      const Units each(p, index);
      own += each.cost();
      longest = max(longest, each.laps > 1 ? kUnbounded : each.laps * each.tiles);
    }
    // Too low a total can only favour stream-K, which counts exactly.
    const uint32_t capped = min(own, uint64_t{kUnbounded / kWarpSize});
    const int share = p.cta_groups.quotient(__reduce_add_sync(kAllLanes, capped));
    if (p.deal.is_as_fast(__reduce_max_sync(kAllLanes, longest), share)) return;

    const uint64_t through = warp_inclusive_sum(own);
    const uint64_t total = __shfl_sync(kAllLanes, through, kWarpSize - 1);
    shares_ = Shares::of(total, p.cta_groups);
    end_ = min(begin(p) + shares_.size, total);
    const int first = __popc(__ballot_sync(kAllLanes, through <= begin(p)));
    position_ = first < kWarpSize ? __shfl_sync(kAllLanes, through - own, first) : total;
    index_ = first * run;
  }

  // A hand with several units has no slots for their parts, and stays whole.
  __device__ Work next_dealt(const Params& p) {
    while (index_ < p.deal.turns) {
      const int hand = p.deal.ways.quotient(index_), lap = unit_;
      const Units units(p, p.hands_per_cta.quotient(hand));
      const Portion mine = p.deal.portion(index_, units.tiles, units.laps == 1);
      if (++unit_ >= units.laps || mine.part.count == 0) unit_ = 0, index_ += p.cta_groups.value;
      if (units.laps == 0 || mine.part.count == 0) continue;
      const Work work = units.work(p, p.hands_per_cta.remainder(hand), lap, mine);
      if (work.rows.count > 0) return work;
    }
    return {};
  }

  __device__ Work next_of_share(const Params& p) {
    while (position_ < end_) {
      const Units units(p, index_);
      if (position_ + units.cost() <= begin(p) || units.count == 0) {
        position_ += units.cost(), ++index_;
        continue;
      }
      if (position_ + units.each() <= begin(p)) {
        unit_ = (begin(p) - position_) / units.each();
        position_ += uint64_t{units.each()} * unit_;
      }
      const int unit = unit_;
      const Portion mine =
          shares_.portion(cta_group(p), position_ + kUnitCost, units.tiles, p.split_keys);
      position_ += units.each();
      if (++unit_ == units.count) unit_ = 0, ++index_;
      if (mine.part.count == 0) continue;
      const Work work =
          units.work(p, p.hands_per_cta.remainder(unit), p.hands_per_cta.quotient(unit), mine);
      if (work.rows.count > 0) return work;
    }
    return {};
  }

  __device__ static int member(const Params& p) { return p.cta_group.remainder(blockIdx.x); }
  __device__ static uint32_t cta_group(const Params& p) { return p.cta_group.quotient(blockIdx.x); }
  __device__ uint64_t begin(const Params& p) const { return shares_.size * cta_group(p); }

  Shares shares_{};          // of size 0 if the units are dealt
  uint64_t end_, position_;  // as the total cost of all earlier units
  int index_;                // a turn of the deal, or in stream-K a sequence
  int unit_ = 0;             // among that one's
};

}  // namespace ebbtide::attention
