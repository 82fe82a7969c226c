// How a sequence is cut into the prefill kernel's units.
#pragma once

#include "attention/rows.cuh"

namespace ebbtide::attention {

// A sequence's units for each KV head. It has none if the decode kernel takes it.
__device__ inline int row_tiles(const Params& p, const Sequence& sequence, int unit_rows) {
  const int rows = sequence.tokens > p.max_decode_tokens ? sequence.tokens * p.group.value : 0;
  return ceil_div(rows, unit_rows);
}

__device__ inline Work whole_unit(const Params& p, const Rows& rows) {
  const Range keys = keys_seen(p, rows, 0, rows.count - 1);
  return {rows, keys, keys.first_tile(kPrefillKeys) * kPrefillKeys, keys.tiles(kPrefillKeys)};
}

}  // namespace ebbtide::attention
