// The attention kernels' scratch memory. It comes from torch's allocator, so a CUDA graph keeps it.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <utility>

#include "api/binding.h"
#include "attention/params.h"

namespace ebbtide::attention {

// Lays arrays end to end, each at a multiple of 16 bytes.
struct Extent {
  int64_t bytes = 0;

  template <typename T>
  int64_t reserve(int64_t count) {
    return std::exchange(bytes, bytes + (count * sizeof(T) + 15) / 16 * 16);
  }
};

inline int slots_of(const Params& p, const Device& device) {
  return p.split_keys ? partial_slots(device.multiprocessors) : 0;
}

// What the prefill's planner writes: the queue, and the records of its split units.
class QueueLayout {
 public:
  QueueLayout(const Params& p, const Device& device)
      : max_units_(p.tokens * p.group.value / p.unit_rows + p.sequences),
        counts_(extent_.reserve<Queue::Counts>(1)),
        works_(extent_.reserve<Work>(slots_of(p, device))),
        entries_(extent_.reserve<Work>(max_units_ + slots_of(p, device))) {}

  int64_t bytes() const { return extent_.bytes; }
  Work* works_in(char* memory) const { return reinterpret_cast<Work*>(memory + works_); }

  Queue queue_in(char* memory) const {
    return {reinterpret_cast<Queue::Counts*>(memory + counts_),
            reinterpret_cast<Work*>(memory + entries_), max_units_};
  }

 private:
  Extent extent_;
  int max_units_;
  int64_t counts_, works_, entries_;
};

class Workspace {
 public:
  // The queue goes into `queue_memory`, if that is given.
  Workspace(const Params& p, const Device& device, int decode_rows, int prefill_unit_rows,
            char* queue_memory, const Tensor& anchor) {
    const int64_t slots = slots_of(p, device);
    const int64_t rows = slots * (decode_rows + prefill_unit_rows);
    const QueueLayout layout(p, device);
    Extent extent;
    const int64_t values = extent.reserve<float>(rows * p.head_size);
    const int64_t stats = extent.reserve<float2>(rows), works = extent.reserve<Work>(slots);
    const int64_t own_queue =
        extent.reserve<char>(prefill_unit_rows && !queue_memory ? layout.bytes() : 0);
    memory_ = torch::stable::new_empty(anchor, {extent.bytes}, ScalarType::Byte);
    char* const base = static_cast<char*>(memory_.data_ptr());

    decode = {reinterpret_cast<Work*>(base + works), reinterpret_cast<float2*>(base + stats),
              reinterpret_cast<float*>(base + values), decode_rows};
    if (!prefill_unit_rows) return;
    if (!queue_memory) queue_memory = base + own_queue;
    prefill = {layout.works_in(queue_memory), decode.stats + slots * decode_rows,
               decode.values + slots * decode_rows * p.head_size, prefill_unit_rows};
    queue = layout.queue_in(queue_memory);
  }

  Partials decode, prefill{};
  Queue queue{};

 private:
  Tensor memory_;
};

}  // namespace ebbtide::attention
