// The attention kernels' scratch memory. It comes from torch's allocator, so a CUDA graph keeps it.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <utility>

#include "api/binding.h"
#include "attention/params.h"

namespace ebbtide::attention {

class Workspace {
 public:
  Workspace(const Params& p, const Device& device, int decode_rows, int prefill_unit_rows,
            const Tensor& anchor) {
    const int64_t slots = p.split_keys ? partial_slots(device.multiprocessors) : 0;
    decode.rows = decode_rows, prefill.rows = prefill_unit_rows;
    queue = {.max_units = p.tokens * p.group.value / prefill_rows(p.head_size) + p.sequences};
    const int64_t rows = slots * std::max(decode.rows, prefill.rows);

    const int64_t values = reserve<float>(rows * p.head_size), stats = reserve<float2>(rows);
    const int64_t works = reserve<Work>(slots), counts = reserve<Queue::Counts>(1);
    const int64_t entries = reserve<Work>(prefill.rows ? queue.max_units + slots : 0);
    memory_ = torch::stable::new_empty(anchor, {bytes_}, ScalarType::Byte);
    for (Partials* each : {&decode, &prefill}) {
      place(each->values, values), place(each->stats, stats), place(each->works, works);
    }
    place(queue.counts, counts), place(queue.entries, entries);
  }

  Partials decode, prefill;  // These share one buffer, since the kernels run one after the other.
  Queue queue;

 private:
  template <typename T>
  int64_t reserve(int64_t count) {
    return std::exchange(bytes_, bytes_ + (count * sizeof(T) + 15) / 16 * 16);
  }

  template <typename T>
  void place(T*& pointer, int64_t offset) {
    pointer = reinterpret_cast<T*>(static_cast<char*>(memory_.data_ptr()) + offset);
  }

  int64_t bytes_ = 0;
  Tensor memory_;
};

}  // namespace ebbtide::attention
