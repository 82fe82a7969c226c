// Checks attention's tile chooser and its splitting of keys, exhaustively where that is possible.
#include <algorithm>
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

void check_capacity(int rows, bool warpgroup_mma) {
  const int capacity = decode_capacity(rows, warpgroup_mma), most = max_decode_rows(warpgroup_mma);
  CHECK(capacity == 8 || capacity % 16 == 0);
  CHECK(lesser(rows, most) <= capacity && capacity <= most && capacity < greater(rows, 1) + 16);
}

Shares shares_of(const std::vector<int>& units, int ctas) {
  uint64_t total = 0;
  for (const int tiles : units) total += kUnitCost + tiles;
  return Shares::of(total, FastDivmod::of(ctas));
}

// Every tile is taken once, in the time that the deal promises, and no two parts have one slot.
void check_deal(const std::vector<int>& hands, int ctas, int split_cost, bool split) {
  const Deal deal = Deal::of(hands.size(), ctas, split_cost, split);
  std::set<int> slots;
  int turn = 0;
  for (const int tiles : hands) {
    int done = 0, parts = 0, promised = 0;
    for (const int first = turn; turn < first + deal.ways.value; ++turn) {
      const Portion mine = deal.portion(turn, tiles, true);
      if (mine.part.count == 0) continue;
      CHECK(mine.tiles.begin == done && mine.tiles.end > done && mine.part.index == parts);
      CHECK(mine.tiles.end - done <= deal.time(tiles));
      if (mine.part.count > 1) {
        CHECK(deal.rounds == 1 && mine.part.first_slot == first && mine.part.slot() < ctas);
        CHECK(slots.insert(mine.part.slot()).second);
      }
      done = mine.tiles.end, promised = mine.part.count, ++parts;
    }
    CHECK(done == tiles && parts == promised && (split || parts == 1));
  }
  CHECK(turn == deal.turns && turn <= deal.rounds * ctas);
}

bool is_dealt(const std::vector<int>& hands, int ctas) {
  const Deal deal = Deal::of(hands.size(), ctas, decode_split_cost(8, 256), true);
  return deal.is_as_fast(std::ranges::max(hands), shares_of(hands, ctas).size);
}

// Every tile is taken once, by a CTA whose share holds it, and no two parts have one slot.
void check_shares(const std::vector<int>& units, int ctas, bool split) {
  uint64_t position = 0;
  const Shares shares = shares_of(units, ctas);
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

// Returns the number of parts, for all KV heads, of the units that are split.
int check_prefill_parts(const std::vector<int>& units, int kv_heads, int ctas) {
  int64_t total = 0;
  int heaviest = 0, slots = 0;
  for (const int tiles : units) total += tiles, heaviest = greater(heaviest, tiles);
  const auto split = PrefillSplit::of(total, units.size(), heaviest, kv_heads, ctas);
  for (int unit = 0; unit < split.units; ++unit) {
    const int parts = ceil_div(units.at(unit), prefill_part_tiles(units[unit], split.share));
    if (parts > 1) slots += parts * kv_heads;
  }
  CHECK(slots <= partial_slots(ctas));
  return slots;
}

// However the rows are divided among the sequences, a batch without a plan has a CTA for each unit.
void check_unplanned(const std::vector<int>& sequences, int kv_heads, int ctas) {
  int rows = 0, units = 0;
  for (const int own : sequences) rows += own;
  const int each = unplanned_rows(128, rows, sequences.size(), kv_heads, 1, ctas);
  for (const int own : sequences) units += each ? ceil_div(own, each) : 0;
  CHECK(units * kv_heads <= ctas && each <= prefill_rows(128));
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
  for (int rows = 0; rows <= 256; ++rows) check_capacity(rows, true), check_capacity(rows, false);
  CHECK(is_dealt(std::vector(256, 128), 132) && is_dealt({4, 1, 3}, 132) &&
        is_dealt({500, 500}, 132));
  CHECK(!is_dealt(std::vector(140, 128), 132) && !is_dealt({2000, 8, 8}, 132));
  CHECK(shares_of(std::vector(140, 128), 132).size == 137);
  CHECK(check_prefill_parts(std::vector(43, 256), 8, 132) == 2 * 80);  // of 2.6 waves
  CHECK(check_prefill_parts(std::vector(96, 256), 4, 132) == 0);       // of 2.9
  CHECK(unplanned_rows(128, 2048, 1, 8, 512, 132) == 128);
  CHECK(unplanned_rows(128, 2048, 1, 8, 8192, 132) == 0);
  const auto step_rows = [](Batch batch) { return wide_step_rows(batch, 128, 16, 2, 132); };
  CHECK(step_rows({128, 4, 1 << 17, false}) == 64 && step_rows({128, 8, 1 << 17, true}) == 192);
  CHECK(step_rows({1, 8, 1 << 17, true}) == 64 && step_rows({128, 8, 1024, false}) == 0);
  CHECK(step_rows({1, 32, 1024, true}) == 64 && step_rows({1, 64, 1 << 15, true}) == 192);
  CHECK(step_rows({1, 2048, 2048, true}) == 0 && step_rows({1, 2048, 0, true}) == 0);
  CHECK(is_wide_step_queued(64, 128, 133, 132) && !is_wide_step_queued(64, 128, 132, 132));
  CHECK(!is_wide_step_queued(64, 64, 256, 132) && !is_wide_step_queued(192, 128, 256, 132));
  std::mt19937 random(0);
  for (int trial = 0; trial < 4000; ++trial) {
    std::vector<int> units(1 + random() % (1 << random() % 9));
    const int longest = random() % 23;
    for (int& tiles : units) tiles = 1 + random() % (1 << random() % (longest + 1));
    if (trial % 4 == 0) units.assign(units.size(), units[0]);
    const int ctas = 1 + random() % 160;
    check_shares(units, ctas, true), check_shares(units, ctas, false);
    check_deal(units, ctas, 2 + random() % 8, trial % 5);
    check_prefill_parts(units, 1 + random() % 40, ctas);
    check_unplanned(units, 1 + random() % 8, ctas);
  }
}
