// Checks the arguments that the steps of all recurrent layers share.
#pragma once

#include <climits>

#include "api/binding.h"
#include "common/step.h"

namespace ebbtide {

struct RoutingTensors {
  const Tensor& state;
  const OptionalTensor &slots, &cu_seqlens, &num_accepted;
  int64_t null_slot;

  Argument operator()(const char* name, const Tensor& tensor) const {
    return {name, tensor, state};
  }
};

// `input` names the tensor with the tokens. A verify step starts from a column of `slots`, unless
// it is `deferred`.
inline Routing routing_of(const RoutingTensors& in, const char* input, int64_t tokens,
                          bool deferred) {
  Routing routing{};
  int64_t sequences = Shape::kAny, columns = 1;
  if (in.cu_seqlens) {
    const Argument starts = in("cu_seqlens", *in.cu_seqlens);
    routing.cu_seqlens = starts.int32().shaped({Shape::kAny}).view<1>();
    require(starts.size(0) > 0, "cu_seqlens must have one more entry than there are sequences");
    sequences = starts.size(0) - 1;
  }
  if (in.slots) {
    const Argument slots = in("slots", *in.slots);
    slots.int32().shaped(deferred || slots.rank() < 2 ? Shape{sequences}
                                                      : Shape{sequences, Shape::kAny});
    routing.slots = slots.view<2>();
    sequences = slots.size(0);
    columns = slots.rank() == 2 ? slots.size(1) : 1;
    require(columns > 0 && columns <= INT_MAX, "slots must have at least one column");
  } else {
    require(sequences == Shape::kAny || sequences == in.state.size(0),
            "without slots, state must have ", sequences, " rows, one for each sequence, got ",
            in.state.size(0));
    sequences = in.state.size(0);
  }
  if (in.num_accepted) {
    require(deferred || (in.slots && in.slots->dim() == 2),
            "num_accepted needs slots of shape [sequences, tokens]");
    routing.num_accepted =
        in("num_accepted", *in.num_accepted).int32().shaped({sequences}).view<1>();
  }
  require(sequences <= kMaxSequences, "a call takes at most ", kMaxSequences, " sequences, got ",
          sequences);
  require(tokens <= kMaxTokens, "a call takes at most ", kMaxTokens, " tokens, got ", tokens);
  require(in.cu_seqlens || (sequences ? tokens % sequences : tokens) == 0, "without cu_seqlens, ",
          input, "'s ", tokens, " tokens must divide evenly among the ", sequences, " sequences");
  routing.sequences = sequences;
  routing.tokens = tokens;
  routing.uniform_length = in.cu_seqlens || sequences == 0 ? 0 : tokens / sequences;
  routing.max_length = in.cu_seqlens ? INT_MAX : routing.uniform_length;
  routing.slot_columns = columns;
  routing.pool_slots = std::min<int64_t>(in.state.size(0), INT_MAX);
  routing.null_slot = in.null_slot >= 0 && in.null_slot <= INT_MAX ? in.null_slot : -1;
  return routing;
}

// Limits a sequence's tokens. It raises if the host knows the lengths; the kernel checks ragged
// ones against the same limit.
inline void limit_length(Routing& routing, int64_t limit, const char* source) {
  require(routing.uniform_length <= limit, source, " allows ", limit, " tokens a sequence, got ",
          routing.uniform_length);
  routing.max_length = std::min<int64_t>(routing.max_length, limit);
}

inline Prompts prompts_of(const RoutingTensors& in, int64_t sequences,
                          const OptionalTensor& has_initial_state, const OptionalTensor& offsets,
                          const OptionalTensor& slots) {
  Prompts prompts{};
  if (has_initial_state) {
    prompts.has_initial_state = in("has_initial_state", *has_initial_state)
                                    .typed(ScalarType::Bool, "bool")
                                    .shaped({sequences})
                                    .view<1>();
  }
  require(offsets.has_value() == slots.has_value(),
          "checkpoint_offsets and checkpoint_slots need each other");
  if (offsets) {
    prompts.checkpoint_offsets =
        in("checkpoint_offsets", *offsets).int32().shaped({sequences}).view<1>();
    prompts.checkpoint_slots = in("checkpoint_slots", *slots).int32().shaped({sequences}).view<1>();
  }
  return prompts;
}

struct ConvArguments {
  Argument state, weight;
  const OptionalTensor& bias;
};

inline Conv conv_of(const RoutingTensors& in, const Routing& routing, int64_t channels,
                    const ConvArguments& given) {
  const auto& [state, weight, bias] = given;
  Conv conv{};
  conv.weight = weight.floating().shaped({channels, Shape::kAny}).view<2>();
  require(weight.size(1) >= 2 && weight.size(1) <= kMaxConvWidth, "conv_weight must have 2 to ",
          kMaxConvWidth, " taps, got ", weight.size(1));
  conv.width = weight.size(1);
  conv.state =
      state.floating().shaped({in.state.size(0), channels, Shape::kAny}).writable().view<3>();
  const int64_t columns = int64_t{conv.width} - 2 + routing.slot_columns;
  require(state.size(2) >= columns, "conv_state needs ", columns, " columns, got ", state.size(2));
  if (bias) conv.bias = in("conv_bias", *bias).floating().shaped({channels}).view<1>();
  return conv;
}

inline Rounding rounding_of(const OptionalTensor& rand_seed, int64_t rounds, const Tensor& state) {
  constexpr int kMaxRounds = 64;
  if (!rand_seed) return {};
  const Argument seed("rand_seed", *rand_seed, state);
  seed.typed(ScalarType::Long, "int64");
  require(rand_seed->numel() == 1, "rand_seed must have one element, got ", rand_seed->numel());
  require(rounds >= 1 && rounds <= kMaxRounds, "philox_rounds must be 1 to ", kMaxRounds, ", got ",
          rounds);
  const ScalarType type = state.scalar_type();
  require(type == ScalarType::Half || type == ScalarType::BFloat16,
          "rand_seed needs a float16 or bfloat16 state, got ", type);
  return {seed.data<uint64_t>(), static_cast<int>(rounds)};
}

}  // namespace ebbtide
