// Checks attention's tile chooser and its splitting of keys, exhaustively where that is possible.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <set>
#include <vector>

#include "attention/geometry.h"

using namespace ebbtide;
using namespace ebbtide::attention;

#define CHECK(condition)                                         \
  if (!(condition)) {                                            \
    std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
    std::exit(1);                                                \
  }

void check_tile(int head_size, int group, int tokens) {
  const int most = kDecodeWarps * warp_rows(head_size);
  const DecodeTile tile = decode_tile(head_size, group, tokens);
  const int capacity = tile.row_warps * warp_rows(head_size);
  CHECK(kDecodeWarps % tile.row_warps == 0);
  CHECK(0 < tile.rows && tile.rows <= capacity);
  CHECK(tile.row_warps == 1 || tile.rows > capacity / 2);
  CHECK(tile.rows <=
        decode_tile(head_size, group, tokens + 1).rows);  // the host sizes by the longest
  if (group > most) {
    CHECK(tile.rows == most);
    return;
  }
  CHECK(tile.rows >= group && tile.rows % group == 0);
  if (tokens > 0 && group * tokens <= most) CHECK(tile.rows == group * tokens);
  if (group * tokens > most) CHECK(tile.rows + group > most);
}

// Every tile is taken once, by a CTA whose share holds it, and no two parts have one slot.
void check_shares(const std::vector<int>& units, int ctas, bool split) {
  int64_t total = 0, position = 0;
  for (const int tiles : units) total += kUnitCost + tiles;
  const Shares shares = Shares::of(total, units.size(), ctas);
  std::set<int> slots, records;
  for (const int tiles : units) {
    const int64_t start = position + kUnitCost;
    int done = 0, parts = 0, first_slot = 0, promised = 0;
    for (int cta = 0; cta < ctas; ++cta) {
      const Portion mine = shares.portion(cta, start, tiles, split);
      if (mine.part.count == 0) continue;
      CHECK(mine.tiles.begin == done && mine.tiles.end > done && mine.part.index == parts);
      CHECK((start + done) / shares.size == cta);
      CHECK(!split || mine.tiles.end - done <= shares.size);
      if (parts == 0) first_slot = mine.part.slot(), promised = mine.part.count;
      if (mine.part.count > 1) {
        CHECK(mine.part.slot() == first_slot + parts && mine.part.slot() < partial_slots(ctas));
        CHECK(slots.insert(mine.part.slot()).second);
        CHECK(records.insert(2 * cta + (parts == 0)).second);
      }
      done = mine.tiles.end, ++parts;
    }
    CHECK(done == tiles && parts == promised && (split || parts == 1));
    position = start + tiles;
  }
}

void check_prefill_parts(const std::vector<int>& units, int ctas) {
  int64_t total = 0;
  for (const int tiles : units) total += tiles;
  int splits = 0, slots = 0;
  for (const int tiles : units) {
    const int parts = ceil_div(tiles, prefill_part_tiles(tiles, (total + ctas - 1) / ctas));
    if (parts > 1) ++splits, slots += parts;
  }
  CHECK(splits <= ctas && slots <= partial_slots(ctas));
}

void check_divmod(int value) {
  const FastDivmod factor = FastDivmod::of(value);
  const int last = 0x7fffffff / value * value;
  for (const int number : {0, value - 1, value, value + 1, last - 1, last, 0x7fffffff}) {
    CHECK(factor.quotient(number) == number / value && factor.remainder(number) == number % value);
  }
}

int main() {
  for (int value = 1; value < 100000; ++value)
    check_divmod(value), check_divmod(kUnbounded + 1 - value);
  for (int group = 1; group <= 256; ++group) {
    for (int tokens = 0; tokens <= 256; ++tokens) {
      for (const int head_size : {64, 128, 256}) check_tile(head_size, group, tokens);
    }
  }
  CHECK(Shares::of(256 * 129, 256, 132).size == 2 * 129);
  CHECK(Shares::of(140 * 129, 140, 132).size == 137);
  std::mt19937 random(0);
  for (int trial = 0; trial < 4000; ++trial) {
    std::vector<int> units(1 + random() % (1 << random() % 9));
    const int longest = random() % 23;
    for (int& tiles : units) tiles = 1 + random() % (1 << random() % (longest + 1));
    if (trial % 4 == 0) units.assign(units.size(), units[0]);
    const int ctas = 1 + random() % 160;
    check_shares(units, ctas, true), check_shares(units, ctas, false);
    check_prefill_parts(units, ctas);
  }
}
