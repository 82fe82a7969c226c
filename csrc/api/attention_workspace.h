// The attention kernels' scratch memory. It comes from torch's allocator, so a CUDA graph keeps it.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <utility>

#include "api/binding.h"
#include "attention/params.h"

namespace ebbtide::attention {

class Workspace {
 public:
  Workspace(const Params& p, const Device& device, bool prefills, const Tensor& anchor) {
    const int ctas = p.split_keys ? device.multiprocessors : 0;
    const int64_t slots = partial_slots(ctas);
    decode.rows =
        decode_tile(p.head_size, p.group.value, lesser(p.max_query_len, p.max_decode_tokens)).rows;
    const int64_t rows = prefills ? prefill_rows(p.head_size) : decode.rows;
    queue.max_units = p.tokens * p.group.value / prefill_rows(p.head_size) + p.sequences;

    const int64_t values = reserve<float>(slots * rows * p.head_size);
    const int64_t stats = reserve<float2>(slots * rows), works = reserve<Work>(slots);
    const int64_t counts = reserve<Queue::Counts>(1);
    const int64_t entries = reserve<Work>(prefills ? queue.max_units + slots : 0);
    memory_ = torch::stable::new_empty(anchor, {bytes_}, ScalarType::Byte);
    place(decode.values, values), place(decode.stats, stats), place(decode.works, works);
    place(queue.counts, counts), place(queue.entries, entries);
    prefill = decode;
    prefill.rows = prefill_rows(p.head_size);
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
