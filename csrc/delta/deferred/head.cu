// The deferred step for a 16-bit or split state in heads of 128 by 128.
//
// Grid: (a key head's value heads, which are a cluster; key heads; sequences).
#include <iterator>

#include "delta/deferred/head.cuh"
#include "delta/dispatch.cuh"

namespace ebbtide::delta {

template <typename Cta>
__global__ void __launch_bounds__(Cta::kThreads, Cta::kCtasPerSm)
    deferred_kernel(Params p, Conv conv, Norm norm, const log::Log log) {
  constexpr HeadShape kShape = Cta::kShape;
  if constexpr (arch_for(kCompiledCompute).bulk_copies) {
    p.gates.per_channel = Cta::kPerChannel, p.key_dim = p.value_dim = kBlockWidth;
    if constexpr (kShape.specialised) specialise(p, conv, norm, HeadSizes{});
    __builtin_assume(threadIdx.x < Cta::kThreads);
    const unsigned warp = warp_index() & (Cta::kWarps - 1);
    const int row = log::row_of(log.rows, blockIdx.z);
    Sequence sequence = load_sequence(p.routing, blockIdx.z);
    log::prefetch_cursors(log.rows, Cta::kThreads);
    if (sequence.length == 0) return;
    if (is_skipped(p, sequence, row)) {
      return fill_skipped(p, sequence, Cta::key_head(), Cta::member(), 0, p.value_dim);
    }
    __builtin_assume(sequence.length > 0 && sequence.length <= kShape.tokens);
    if constexpr (kShape.tokens == 1) sequence.length = 1;
    const Cta cta{p, conv, norm, log, dynamic_shared<typename Cta::Shared>(), sequence, row, warp};
    cta.run(log::read_committed(log.rows, row));
  }
}

std::optional<cudaError_t> run_in_heads(const Params& p, const Conv& conv, const Norm& norm,
                                        const log::Log& log, const Device& device,
                                        cudaStream_t stream) {
  const Problem problem = problem_of(p);
  const bool is_specialised = can_specialise(p, conv, norm, HeadSizes{});
  if (!fits_head_ctas(problem, device)) return std::nullopt;

  std::optional<cudaError_t> status;
  const auto attempt = [&]<typename State, bool PerChannel, HeadShape Shape>() {
    constexpr log::Form kForm = log::kFormOf<State>;
    if constexpr (is_compiled(Shape, kForm, PerChannel)) {
      const HeadShape wanted = head_shape(problem, kForm, PerChannel, is_specialised, device);
      using Cta = HeadCta<State, PerChannel, Shape>;
      constexpr int kBytes = sizeof(typename Cta::Shared);
      if (Shape != wanted || PerChannel != p.gates.per_channel || kBytes > device.shared_bytes)
        return;
      const Launch shape{dim3(p.group, p.key_heads, p.routing.sequences), Cta::kThreads, p.group,
                         kBytes};
      status = launch(deferred_kernel<Cta>, shape, stream, p, conv, norm, log);
    }
  };
  log::with_checkpoint_type(p.state.dtype, log, [&]<typename State>() {
    [&]<size_t... I>(std::index_sequence<I...>) {
      (attempt.template operator()<State, false, kHeadShapes[I]>(), ...);
      (attempt.template operator()<State, true, kHeadShapes[I]>(), ...);
    }(std::make_index_sequence<std::size(kHeadShapes)>());
  });
  return status;
}

}  // namespace ebbtide::delta
