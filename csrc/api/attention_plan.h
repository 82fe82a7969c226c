// A prefill queue that outlives its call, so that a model's later layers needn't plan again.
#pragma once

#include <array>

#include "api/binding.h"
#include "attention/params.h"

namespace ebbtide::attention {

// The first call leaves its queue in the buffer, and its signature on the host. Only a call with
// the same signature uses the buffer after that, and any other plans for itself.
class SharedPlan {
 public:
  // All that the planner reads, with the stream and the graph capture that order it before a use.
  using Signature = std::array<int64_t, 17>;

  SharedPlan() = default;

  SharedPlan(const Tensor& buffer, const Tensor& signature, const Tensor& q) {
    const Argument bytes("plan's buffer", buffer, q, "q");
    const Argument words("plan's signature", signature, signature);
    require(signature.is_cpu(), "plan's signature must be on the CPU");
    bytes.typed(ScalarType::Byte, "uint8").shaped({Shape::kAny}).dense();
    words.typed(ScalarType::Long, "int64").shaped({std::tuple_size_v<Signature>}).dense();
    buffer_ = bytes.data<char>(), capacity_ = bytes.size(0), signature_ = words.data<Signature>();
  }

  // `capture` is the id of the stream's graph capture, or 0.
  static Signature signature_of(const Params& p, cudaStream_t stream, int64_t capture) {
    const auto address = [](const void* pointer) { return reinterpret_cast<int64_t>(pointer); };
    return {address(p.seq_lens.data),
            p.seq_lens.stride[0],
            address(p.cu_seqlens.data),
            p.cu_seqlens.stride[0],
            p.sequences,
            p.tokens,
            p.kv_heads,
            p.group.value,
            p.unit_rows,
            p.max_keys,
            p.max_decode_tokens,
            p.window.left,
            p.window.right,
            p.split_keys,
            static_cast<int64_t>(p.planning),
            address(stream),
            capture};
  }

  bool holds(const Signature& call) const { return signature_ && *signature_ == call; }

  // Where a call's queue of `bytes` may go, or null.
  char* room_for(const Signature& call, int64_t bytes) const {
    return bytes <= capacity_ && (holds(call) || holds({})) ? buffer_ : nullptr;
  }

  void record_if_first(const Signature& call) const {
    if (holds({})) *signature_ = call;
  }

 private:
  char* buffer_ = nullptr;
  int64_t capacity_ = 0;
  Signature* signature_ = nullptr;
};

}  // namespace ebbtide::attention
