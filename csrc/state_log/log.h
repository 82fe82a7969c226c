// The log that lets a recurrent state be written rarely. Plain C++, shared by host and kernel.
//
// A head's state is a checkpoint, followed by entries that each stand for
//   S = S * decay + scale * update key'.
// Nothing here knows how an update is computed, so every linear recurrence can share it.
#pragma once

#include "common/view.h"

namespace ebbtide::log {

constexpr int kMaxEntries = 16;
constexpr int kBlockChannels = 128;  // key channels that are processed at once
// The limit is kBlockChannels where the decay differs by channel.
constexpr int kMaxKeyDim = 2 * kBlockChannels;
constexpr int kTileColumns = 16;  // columns of a head's state that one warp takes
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlockColumns = kWarps * kTileColumns;  // columns that a CTA takes at once
constexpr int kMaxValueDim = 2 * kBlockColumns;
constexpr int kNoRow = -1;

// How full a row's log is, which is the same for all layers. All zeros is an empty log.
struct alignas(16) Cursor {
  // Steps only read this half, so every layer makes the same decision to write back.
  struct alignas(8) Committed {
    int length;
    // How early this log writes back, in units of capacity / kMaxEntries. commit_kernel sets it to
    // stagger the write-backs of different sequences.
    int cut;
  } committed;
  // Steps only write this half.
  struct alignas(8) Pending {
    // The number of layers, from the first, in which the pending step has written back. If it isn't
    // 0, the step's entries start at entry 0.
    int folded_layers;
    int count;
  } pending;
};

// Whether a step folds the log into the checkpoint and appends from entry 0.
EBBTIDE_HOST_DEVICE constexpr bool writes_back(int length, unsigned cut, int tokens,
                                               unsigned capacity) {
  return length > 0 && length + tokens > static_cast<int>(capacity - cut * capacity / kMaxEntries);
}

// How a step finds its checkpoints.
enum class Form { kFp32, kSplit, k16Bit };

// The kernels with a thread for each column are compiled for steps of up to this many tokens.
constexpr int tokens_to_stage(int length, bool specialised) {
  if (length > (specialised ? 8 : 4)) return kMaxEntries;
  return length > 4 ? 8 : length > 1 || !specialised ? 4 : 1;
}

// Which row of the log belongs to each sequence.
struct Rows {
  Cursor* cursors;
  View<1> of_sequence;  // without it, sequence n uses row n
  int count;
  unsigned stride;  // more than 1 where a split log's exponents follow each cursor

  EBBTIDE_HOST_DEVICE Cursor& cursor(unsigned row) const { return cursors[uint64_t{stride} * row]; }
  EBBTIDE_HOST_DEVICE unsigned row_bytes() const { return stride * sizeof(Cursor); }
};

// One layer's entries, in dense arrays.
struct Log {
  Rows rows;
  uint16_t* keys;     // fp16 [row, key head, entry, key channel], at most 1 in magnitude
  uint16_t* updates;  // fp16 [row, value head, entry, column], likewise
  float* scales;      // [row, value head, entry]
  float* decays;      // [row, value head, entry, 1 or key channel]
  // [row, value head, column], with the cursors' stride between rows. It is null unless the log
  // splits its checkpoints, as planes.cuh describes.
  uint8_t* exponents;
  int capacity;
  int layer;
  // [row, channel], with the conv state's columns. If present, it takes a step's new history.
  View<2> conv_scratch;

  EBBTIDE_HOST_DEVICE uint8_t* exponents_of(unsigned row, unsigned column) const {
    return exponents + (uint64_t{rows.row_bytes()} * row + column);
  }
};

struct Heads {
  int key_heads;
  int group;  // value heads per key head
  int key_dim;
  int value_dim;
};

}  // namespace ebbtide::log
