// Host entry points of the kernels that work on a log between steps. They expect checked arguments.
#pragma once

#include <cuda_runtime_api.h>

#include "common/step.h"
#include "state_log/log.h"

namespace ebbtide::log {

// Without `accepted`, every pending entry stays.
cudaError_t run_commit(const Rows& rows, const View<1>& accepted, int sequences,
                       cudaStream_t stream);

constexpr int kLayersPerLaunch = 64;

// The arguments for writing out consecutive layers' states: each checkpoint with its log folded in.
struct WriteOut {
  Log log;  // the first layer's
  Heads heads;
  bool per_channel;
  View<2> pools[kLayersPerLaunch];  // [slot, value head], each a dense [value_dim, key_dim] matrix
  View<2> slots;                    // [layer, sequence]; without it, sequence n uses slot n
  View<2> destinations;             // as slots; without it, the states are written in place
  View<1> rewind;                   // [sequence]: trailing entries to leave out
  // Both are [sequence]. With `last`, sequence n has row n and the cursors aren't used. The state
  // after entry `last` is written in place, and the state after entry `tracked` to its destination.
  View<1> last, tracked;
  Rounding rounding;
  int layers;
  int sequences;
  int pool_slots;
  int null_slot;
};

cudaError_t run_write_out(const WriteOut& work, const Device& device, cudaStream_t stream);

// Drops the committed entries of the sequences that `work`, which has every layer, wrote in place.
cudaError_t run_clear(const WriteOut& work, cudaStream_t stream);

}  // namespace ebbtide::log
