// How attention's work is cut into tiles. Plain C++, so that it is tested without a GPU.
//
// The query rows of one sequence and KV head are numbered token * group + head, so the heads that
// share keys are neighbours. A unit is a tile of those rows, with all the keys that it sees.
#pragma once

#include <cstdint>

#include "common/arch.h"

namespace ebbtide::attention {

constexpr int kPageMultiple = 16;  // TMA is used for page sizes that are multiples of this
// No count of tokens, rows or keys is larger, so sums of three fit an int.
constexpr int kUnbounded = 1 << 29;

EBBTIDE_HOST_DEVICE constexpr int lesser(int a, int b) { return a < b ? a : b; }
EBBTIDE_HOST_DEVICE constexpr int greater(int a, int b) { return a > b ? a : b; }

// Divides any number from 0 to 2^31 - 1 by multiplying.
struct FastDivmod {
  int value, shift;
  uint32_t reciprocal;

  static constexpr FastDivmod of(int value) {
    int shift = 31;
    while (int64_t{1} << (shift - 31) < value) ++shift;
    return {value, shift, static_cast<uint32_t>(((uint64_t{1} << shift) + value - 1) / value)};
  }

  EBBTIDE_HOST_DEVICE constexpr int quotient(uint32_t number) const {
    return uint64_t{number} * reciprocal >> shift;
  }

  EBBTIDE_HOST_DEVICE constexpr int remainder(int number) const {
    return number - quotient(number) * value;
  }
};

struct Range {
  int begin, end;

  EBBTIDE_HOST_DEVICE constexpr bool holds(int index) const {
    return begin <= index && index < end;
  }

  EBBTIDE_HOST_DEVICE constexpr int first_tile(uint32_t size) const { return begin / size; }

  // The number of aligned tiles that cover the range. It is at least one, so that rows that see no
  // key still get their output.
  EBBTIDE_HOST_DEVICE constexpr int tiles(int size) const {
    return greater(ceil_div(end, size) - first_tile(size), 1);
  }
};

// How many keys a query sees on each side of its own position.
struct Window {
  int left, right;

  // The keys that any of the positions from `first` to `last` sees.
  EBBTIDE_HOST_DEVICE constexpr Range seen(int first, int last, int keys) const {
    return {greater(first - left, 0), lesser(last + right + 1, keys)};
  }
};

// One of the parts into which split-KV divides a unit's keys.
struct Part {
  int index, count;
  int first_slot;  // where the unit's partial results start

  EBBTIDE_HOST_DEVICE constexpr bool is_whole() const { return count <= 1; }
  EBBTIDE_HOST_DEVICE constexpr int slot() const { return first_slot + index; }
};

// Decode

EBBTIDE_HOST_DEVICE constexpr int decode_keys(int head_size) { return head_size > 128 ? 64 : 128; }

// The most query rows in a unit. Past 48, fp16 products can't keep up with memory.
EBBTIDE_HOST_DEVICE constexpr int max_decode_rows(bool warpgroup_mma) {
  return warpgroup_mma ? 48 : 32;
}

// There is a kernel for units of 8, 16, 32 and 48 rows.
constexpr int next_decode_capacity(int rows) {
  return rows < 16 ? rows + 8 : lesser(rows + 16, max_decode_rows(true));
}

// The rows of the smallest kernel in which `rows` are one unit, or else of the largest.
constexpr int decode_capacity(int rows, bool warpgroup_mma) {
  int capacity = next_decode_capacity(0);
  while (capacity < lesser(rows, max_decode_rows(warpgroup_mma))) {
    capacity = next_decode_capacity(capacity);
  }
  return capacity;
}

// Up to this many tiles, weighing the units and combining their parts cost more than they save.
constexpr int kShortDecodeTiles = 4;

// What starting and finishing a unit costs, in key tiles.
constexpr int kUnitCost = 1;

// What storing and combining a unit's parts costs, in the decode kernel's tiles.
constexpr int decode_split_cost(int rows, int head_size) { return 1 + rows * head_size / 4096; }

struct Portion {
  Range tiles;  // the CTA's range of the unit's key tiles, which may be empty
  Part part;
};

// The simple schedule of a step. A hand is one unit, unless a sequence has more rows than the host
// was told. The CTAs take hands in turn or, if there are few, each takes one of a hand's equal
// parts.
struct Deal {
  FastDivmod ways;  // the most parts of a hand
  int turns, rounds, split_cost;

  static constexpr Deal of(int hands, int ctas, int split_cost, bool split) {
    const int ways = split ? greater(ctas / hands, 1) : 1;
    return {FastDivmod::of(ways), hands * ways, ceil_div(hands * ways, ctas), split_cost};
  }

  // The time of a unit of `tiles`, which is split only if that pays.
  EBBTIDE_HOST_DEVICE constexpr int time(int tiles) const {
    return lesser(tiles, ways.quotient(tiles + ways.value - 1) + split_cost);
  }

  // Compared with stream-K's `share`, which has a part at each end. A few CTAs may idle, since the
  // rest still saturate memory.
  EBBTIDE_HOST_DEVICE constexpr bool is_as_fast(int most_tiles, int share) const {
    return int64_t{rounds} * (kUnitCost + time(most_tiles)) <=
           share + share / 32 + 2 * (kUnitCost + split_cost);
  }

  EBBTIDE_HOST_DEVICE constexpr Portion portion(int turn, int tiles, bool split) const {
    const int way = ways.remainder(turn);
    if (!split || time(tiles) == tiles) return way ? Portion{} : Portion{{0, tiles}, {0, 1}};
    if (way >= tiles) return {};
    const int each = ways.quotient(tiles), longer = ways.remainder(tiles);
    return {{way * each + lesser(way, longer), (way + 1) * each + lesser(way + 1, longer)},
            {way, lesser(ways.value, tiles), turn - way}};
  }
};

// Stream-K, for unequal units. Each costs kUnitCost plus its key tiles; the costs are laid end to
// end, and every CTA takes an equal share of the total.
struct Shares {
  uint64_t size;

  EBBTIDE_HOST_DEVICE static constexpr Shares of(uint64_t total, FastDivmod ctas) {
    const uint64_t padded = total + ctas.value - 1;
    if (padded >> 31) return {padded / ctas.value};
    return {static_cast<uint32_t>(greater(ctas.quotient(padded), 1))};
  }

  // What `cta` takes of the unit whose key tiles start at cost `start`. Without `split`, the whole
  // unit goes to the CTA that holds its first tile.
  EBBTIDE_HOST_DEVICE constexpr Portion portion(uint32_t cta, uint64_t start, int tiles,
                                                bool split) const {
    // The share's bounds in the unit's tiles, and the parts on each side of it.
    const int64_t begin = cta * size - start, end = begin + size;
    if (end <= 0 || begin >= (split ? tiles : 1)) return {};
    if (!split || (begin <= 0 && end >= tiles)) return {{0, tiles}, {0, 1}};
    const Range own{begin > 0 ? static_cast<int>(begin) : 0,
                    end < tiles ? static_cast<int>(end) : tiles};
    const uint32_t each = size < kUnbounded ? size : kUnbounded;
    const int before = (own.begin + each - 1) / each, after = (tiles - own.end + each - 1) / each;
    return {own, {before, before + 1 + after, 2 * (static_cast<int>(cta) - before)}};
  }
};

// Prefill

constexpr int kPrefillKeys = 128;
constexpr int kConsumerRows = 64;  // query rows of one consumer warpgroup

constexpr int kTwoPartRows = 64;  // in a unit whose queries and probabilities have two e4m3 parts

// The number of consumer warpgroups. At head size 256, the register file holds only two.
EBBTIDE_HOST_DEVICE constexpr int prefill_consumers(int head_size) {
  return head_size <= 128 ? 3 : 2;
}

EBBTIDE_HOST_DEVICE constexpr int prefill_rows(int head_size) {
  return prefill_consumers(head_size) * kConsumerRows;
}

constexpr int kMaxVerifyTokens = 16;

// The most new tokens that the decode kernel takes where the prefill kernel is available.
constexpr int max_decode_tokens(int group, int rows = max_decode_rows(true)) {
  return lesser(kMaxVerifyTokens, rows / group);
}

// Beside prefills the host can't tell how wide the decodes are. Most are narrow, and the widest
// kernel would slow them.
constexpr int kMixedDecodeRows = 32;

// The cost of storing and combining a partial result, in key tiles. A verify's has fewer rows.
constexpr int kCheapestSplit = 4, kWideStepSplitCost = 2;

// The key tiles in each part of a unit, given a CTA's fair share of all the work.
EBBTIDE_HOST_DEVICE constexpr int prefill_part_tiles(int tiles, int share) {
  const int part = greater(share, kCheapestSplit);
  return tiles > part + kCheapestSplit ? part : tiles;
}

// Which units are split, and the share to which their parts are cut.
struct PrefillSplit {
  int units, share;  // the first `units` for each KV head

  // Units of about equal cost fill whole waves of CTAs, so only those of the last wave are split,
  // and only if it is far from full. Other units are split if they exceed a CTA's fair share.
  EBBTIDE_HOST_DEVICE static constexpr PrefillSplit of(int64_t tiles, int units, int heaviest,
                                                       int kv_heads, int ctas) {
    const auto share_of = [&](int64_t total) {
      const int64_t share = (total * kv_heads + ctas - 1) / ctas;
      return share < kUnbounded ? static_cast<int>(share) : kUnbounded;
    };
    if (4 * int64_t{heaviest} * units > 5 * tiles) return {units, share_of(tiles)};
    const int last_wave = ceil_div(int64_t{units} * kv_heads % ctas, kv_heads);
    if (8 * int64_t{last_wave} * kv_heads > 7 * ctas) return {0, kUnbounded};
    return {last_wave, share_of(int64_t{last_wave} * heaviest)};
  }
};

// A batch needs no plan if each unit can have a CTA, and none has enough keys to split. Returns the
// fewest rows for a unit with which that holds, or 0.
constexpr int unplanned_rows(int head_size, int rows, int sequences, int kv_heads, int most_keys,
                             int ctas) {
  if (most_keys > 2 * kCheapestSplit * kPrefillKeys) return 0;
  for (int each = kConsumerRows; each <= prefill_rows(head_size); each += kConsumerRows) {
    const int64_t units = (rows + int64_t{sequences} * (each - 1)) / each;
    if (units * kv_heads <= ctas) return each;
  }
  return 0;
}

// What the host knows of a batch, by its longest sequence.
struct Batch {
  int sequences, tokens, keys;
  bool is_uniform;  // in tokens
};

// Small units finish sooner if a CTA has up to this many tiles. A verify's graph is replayed at any
// length, so it is judged by a common one.
constexpr int kShortTwoPartTiles = 8, kCommonVerifyKeys = 16 << 10;

// The rows in a unit if the prefill kernel takes a whole batch as a step, and otherwise 0. That is
// so for wide verifies, and for prompts whose rows are so few that only split keys fill the GPU.
constexpr int wide_step_rows(Batch batch, int head_size, int group, int kv_heads, int ctas) {
  const int rows = batch.tokens * group, whole = prefill_rows(head_size);
  const bool is_verify = batch.tokens <= kMaxVerifyTokens;
  if (is_verify && rows <= kTwoPartRows) return kTwoPartRows;
  if (!batch.is_uniform) return 0;
  const auto ways = [&](int each) {
    return ctas / batch.sequences / kv_heads / ceil_div(rows, each);
  };
  const int keys = is_verify ? lesser(batch.keys, kCommonVerifyKeys) : batch.keys;
  const bool is_short =
      ceil_div(greater(keys, 1), kPrefillKeys) <= kShortTwoPartTiles * ways(kTwoPartRows);
  if (is_short || rows <= kTwoPartRows) return kTwoPartRows;
  return rows <= whole || ways(whole) >= 4 ? whole : 0;
}

// Whether such a step takes its work from the sorted queue. With several units to a CTA, whole ones
// then end together, and spare the two-part consumer its dear splits. At head size 64, the step's
// own schedule is kept for the way that it reads neighbouring heads.
constexpr bool is_wide_step_queued(int rows, int head_size, int heads_in_batch, int ctas) {
  return rows == kTwoPartRows && head_size > 64 && heads_in_batch > ctas;
}

// Either kernel splits its units into at most this many parts in all.
EBBTIDE_HOST_DEVICE constexpr int partial_slots(int ctas) { return 2 * ctas; }

}  // namespace ebbtide::attention
