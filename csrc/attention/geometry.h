// How attention's work is cut into tiles. Plain C++, so that it is tested without a GPU.
//
// The query rows of one sequence and KV head are numbered token * group + head, so the heads that
// share keys are neighbours.
#pragma once

#include <cstdint>

#include "common/arch.h"

namespace ebbtide::attention {

constexpr int kPageMultiple = 16;  // for TMA
// No count of tokens, rows or keys is larger, so sums of three fit an int.
constexpr int kUnbounded = 1 << 29;

EBBTIDE_HOST_DEVICE constexpr int lesser(int a, int b) { return a < b ? a : b; }
EBBTIDE_HOST_DEVICE constexpr int greater(int a, int b) { return a > b ? a : b; }

// Divides any number from 0 to 2^31 - 1 by multiplying.
struct Factor {
  int value, shift;
  uint32_t reciprocal;

  static constexpr Factor of(int value) {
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

  EBBTIDE_HOST_DEVICE constexpr int first_tile(int size) const { return begin / size; }

  // The aligned tiles that cover it. At least one, so that rows that see no key get their output.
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

// One of the parts into which a unit's keys are split. A unit is a tile of rows with all its keys.
struct Part {
  int index, count;
  int first_slot;  // of the unit's partial results

  EBBTIDE_HOST_DEVICE constexpr bool is_whole() const { return count <= 1; }
  EBBTIDE_HOST_DEVICE constexpr int slot() const { return first_slot + index; }
};

// Decode

constexpr int kDecodeWarps = 8;
constexpr int kDecodeTileBytes = 32 << 10;  // of K and V

EBBTIDE_HOST_DEVICE constexpr int decode_keys(int head_size) {
  return kDecodeTileBytes / 2 / head_size;
}

// As many as a warp has registers for.
EBBTIDE_HOST_DEVICE constexpr int warp_rows(int head_size) { return head_size > 128 ? 8 : 16; }

struct DecodeTile {
  int rows;       // whole head groups, unless one group is larger than any tile
  int row_warps;  // the CTA's other warps take other keys
};

EBBTIDE_HOST_DEVICE constexpr DecodeTile decode_tile(int head_size, int group, int tokens) {
  const int most = kDecodeWarps * warp_rows(head_size);
  if (group > most) return {most, kDecodeWarps};
  int rows = group * greater(tokens, 1);
  if (rows > most) rows = most / group * group;
  int row_warps = 1;
  while (row_warps * warp_rows(head_size) < rows) row_warps *= 2;
  return {rows, row_warps};
}

// The units stand in a line, each as a fixed cost and then its key tiles, and the CTAs take equal
// shares of that line.
constexpr int kUnitCost = 1;

struct Portion {
  Range tiles;  // of the unit's; may be empty
  Part part;
};

struct Shares {
  int64_t size;

  // Units of one size stay whole if that idles few CTAs, since the rest still keep memory busy.
  EBBTIDE_HOST_DEVICE static constexpr Shares of(int64_t total, int64_t units, int ctas) {
    const int64_t size = (total + ctas - 1) / ctas;
    if (8 * units >= 7 * ctas && total % units == 0) {
      const int64_t whole = (units + ctas - 1) / ctas * (total / units);
      if (whole <= size + size / 16) return {whole};
    }
    return {size > 0 ? size : 1};
  }

  // What `cta` takes of the unit whose key tiles start at `start`. Unsplit, a unit goes whole to
  // the CTA that holds its first tile.
  EBBTIDE_HOST_DEVICE constexpr Portion portion(int cta, int64_t start, int tiles,
                                                bool split) const {
    const int first = start / size, last = split ? (start + tiles - 1) / size : first;
    if (cta < first || cta > last) return {};
    const int begin = cta == first ? 0 : cta * size - start;
    const int end = cta == last ? tiles : (cta + 1) * size - start;
    return {{begin, end}, {cta - first, last - first + 1, 2 * first}};
  }
};

// Prefill

constexpr int kPrefillKeys = 128;
constexpr int kConsumerRows = 64;  // of a warpgroup

// As many warpgroups attend as there are registers for.
EBBTIDE_HOST_DEVICE constexpr int prefill_consumers(int head_size) {
  return head_size <= 128 ? 3 : 2;
}

EBBTIDE_HOST_DEVICE constexpr int prefill_rows(int head_size) {
  return prefill_consumers(head_size) * kConsumerRows;
}

// A sequence with more new tokens goes to the prefill kernel, where there is one. Past 32 rows
// mma.sync can't keep up with memory.
constexpr int max_decode_tokens(int group) { return lesser(16, 32 / group); }

constexpr int kCheapestSplit = 4;  // in key tiles: what a partial result costs to store and combine

// The key tiles in each part of a unit, given a CTA's fair share of all the work.
EBBTIDE_HOST_DEVICE constexpr int prefill_part_tiles(int tiles, int share) {
  const int part = greater(share, kCheapestSplit);
  return tiles > part + kCheapestSplit ? part : tiles;
}

// Either kernel splits its units into at most this many parts in all.
EBBTIDE_HOST_DEVICE constexpr int partial_slots(int ctas) { return 2 * ctas; }

}  // namespace ebbtide::attention
