// Finds a CTA's share of the decode work, from the lengths in device memory.
//
// The CTAs of a group process the same units for neighbouring KV heads. The heads of one cache slot
// lie side by side in memory, and so are read at about the same time.
#pragma once

#include <cub/block/block_scan.cuh>

#include "attention/rows.cuh"
#include "common/wgmma.cuh"

namespace ebbtide::attention {

constexpr int kDecodeThreads = 2 * wgmma::kThreads;

template <int D, int N>
class DecodeSchedule {
  struct Totals {
    int64_t cost, units;

    __device__ Totals operator+(const Totals& other) const {
      return {cost + other.cost, units + other.units};
    }
  };

  using Scan = cub::BlockScan<Totals, kDecodeThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Cursor {
    int64_t position;  // the total cost of all earlier units
    int sequence, unit;
  };

  // A sequence's units for one CTA of a group. They all cover the same keys.
  struct Units : Sequence {
    Range seen;
    int count, tiles;

    __device__ Units(const Params& p, int index) : Sequence(p, index) {
      seen = p.window.seen(keys - tokens, keys - 1, keys);
      const int rows = tokens > p.max_decode_tokens ? 0 : tokens * p.group.value;
      count = p.heads_per_cta.value * ceil_div(rows, N);
      tiles = seen.tiles(decode_keys(D));
    }

    __device__ int64_t each() const { return kUnitCost + tiles; }
    __device__ int64_t cost() const { return count * each(); }
  };

 public:
  struct Shared {
    typename Scan::TempStorage scan;
    Cursor start;
  };

  // Every thread of the CTA must call this, since it synchronises them.
  __device__ DecodeSchedule(const Params& p, Shared& shared)
      : cta_group_(p.cta_group.quotient(blockIdx.x)) {
    const int each = ceil_div(p.sequences, kDecodeThreads);
    const int first = min(static_cast<int>(threadIdx.x) * each, p.sequences);
    const int last = min(first + each, p.sequences);
    Totals own{}, earlier, all;
    for (int index = first; index < last; ++index) {
      const Units units(p, index);
      own = own + Totals{units.cost(), units.count};
    }
    Scan(shared.scan)
        .ExclusiveScan(own, earlier, Totals{}, [](Totals a, Totals b) { return a + b; }, all);

    const int64_t total = all.cost;
    int64_t start = earlier.cost;
    shares_ = Shares::of(total, all.units, p.cta_group.quotient(gridDim.x));
    const int64_t begin = shares_.size * cta_group_;
    end_ = min(begin + shares_.size, total);
    for (int index = first; start <= begin && index < last; ++index) {
      const Units units(p, index);
      if (begin < start + units.cost()) {
        const int before = (begin - start) / units.each();
        shared.start = {start + before * units.each(), index, before};
      }
      start += units.cost();
    }
    __syncthreads();
    at_ = begin < total ? shared.start : Cursor{total};
  }

  // Returns the CTA's next work, which has no tiles once its share is done.
  __device__ Work next(const Params& p) {
    while (at_.position < end_) {
      const Units units(p, at_.sequence);
      if (at_.unit == units.count) {
        at_.sequence += 1, at_.unit = 0;
        continue;
      }
      const int unit = at_.unit;
      Portion mine =
          shares_.portion(cta_group_, at_.position + kUnitCost, units.tiles, p.split_keys);
      at_.unit += 1, at_.position += units.each();
      if (mine.part.count == 0) continue;

      const int member = p.cta_group.remainder(blockIdx.x);
      const int kv_head = p.heads_per_cta.remainder(unit) * p.cta_group.value + member;
      mine.part.first_slot += member * partial_slots(p.cta_group.quotient(gridDim.x));
      return {units.rows(p, kv_head, p.heads_per_cta.quotient(unit), N), units.seen,
                (units.seen.first_tile(decode_keys(D)) + mine.tiles.begin) * decode_keys(D),
                mine.tiles.end - mine.tiles.begin, mine.part};
    }
    return {};
  }

 private:
  const int cta_group_;
  Shares shares_;
  int64_t end_;
  Cursor at_;
};

}  // namespace ebbtide::attention
