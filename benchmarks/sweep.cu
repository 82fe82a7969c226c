// Times each tile shape at its best CTA or cluster size, and each variant of the deferred step, and
// prints Markdown tables. `make sweep` builds and runs it.
#include <string>

#include "common/device.cu"
#include "delta/deferred/kernel.cuh"
#include "delta/recurrent/kernel.cuh"
#include "delta/step/kernel.cuh"
#include "workload.cuh"

namespace ebbtide::delta {

template <TileShape Shape>
float best_time(bool fused, const Case& c, const Workload& workload, const Device& device) {
  using SweptTile = Tile<float, 128, false, Shape>;
  float best = INFINITY;
  for (int warps = 2; !fused && warps <= kMaxWarps; warps *= 2) {
    best = std::min(best, workload.time([&](const Layer& layer, cudaStream_t stream) {
      return launch_recurrent<SweptTile, true>(layer.p, {}, {}, warps, stream);
    }));
  }
  if constexpr (Shape.load_bytes == 16) {
    for (int cluster = 1; fused && cluster <= device.max_cluster; ++cluster) {
      if (!can_cluster(c.problem(), Shape, cluster)) continue;
      const StepPlan plan = step_plan_with(c.problem(), cluster);
      best = std::min(best, workload.time([&](const Layer& layer, cudaStream_t stream) {
        return launch_step<SweptTile, true>(layer.p, layer.conv, layer.norm, plan, stream);
      }));
    }
  }
  return best;
}

template <TileShape... Shapes>
void sweep(const Device& device) {
  std::printf("| Kernel | Batch | Tokens |");
  (std::printf(" %d x %d, %d B |", Shapes.subwarps, Shapes.depth, Shapes.load_bytes), ...);
  std::printf("\n|---|---|---|%s\n", (std::string() + ... + ((void)Shapes, "---|")).c_str());

  const auto row = [&](bool fused, int batch, int tokens) {
    const Case c{batch, tokens, 16, 2, sizeof(float), tokens == 4};
    const Workload workload(c);
    std::printf("| %s | %d | %d |", fused ? "fused" : "recurrent", batch, tokens);
    for (const float micros : {best_time<Shapes>(fused, c, workload, device)...}) {
      std::printf(std::isinf(micros) ? " |" : " %.1f |", micros);
    }
    std::printf("\n");
  };
  for (const bool fused : {true, false}) {
    for (const int batch : {1, 16, 128}) row(fused, batch, 1), row(fused, batch, 4);
  }
  row(false, 1, 512), row(false, 8, 512);
}

template <typename State, DeferredShape... Shapes>
void sweep_deferred(const Case& c, const Device& device) {
  const Workload workload(c);
  const auto time = [&]<DeferredShape Shape>() {
    DeferredPlan plan = deferred_plan(c.problem(), Shape.heads, device);
    plan.heads = Shape.heads, plan.cluster = c.group / Shape.heads;
    plan.key_share = key_share(c.problem(), plan.cluster);
    return workload.time([&](const Layer& l, cudaStream_t stream) {
      return launch_deferred<State, false, Shape>(l.p, l.conv, l.norm, l.log, plan, stream);
    });
  };
  std::printf("| %s | %d | %d |", sizeof(State) == 4 ? "fp32" : "bf16", c.batch, c.tokens);
  (std::printf(" %.1f |", time.template operator()<Shapes>()), ...);
  std::printf("\n");
}

void sweep_deferred(const Device& device) {
  constexpr DeferredShape kLong{1, log::kMaxEntries, true};
  constexpr DeferredShape kOne{1, kShortStep, true}, kTwo{2, kShortStep, true};
  std::printf("\n| State | Batch | Tokens | Registers | Buffer | Buffer, 2 heads |\n");
  std::printf("|---|---|---|---|---|---|\n");
  for (const int tokens : {1, 4}) {
    for (const int batch : {1, 16, 128}) {
      const Case c{batch, tokens, 16, 2, sizeof(float), tokens > 1, log::kMaxEntries};
      sweep_deferred<float, kLong, kOne, kTwo>(c, device);
    }
  }
}

}  // namespace ebbtide::delta

int main() {
  using ebbtide::delta::TileShape;
  ebbtide::Device device;
  ebbtide::delta::check(ebbtide::describe_current_device(device));
  ebbtide::delta::sweep<TileShape{1, 1, 4}, TileShape{1, 1, 16}, TileShape{2, 1, 16},
                        TileShape{4, 1, 4}, TileShape{4, 1, 16}, TileShape{4, 2, 16},
                        TileShape{2, 4, 16}>(device);
  ebbtide::delta::sweep_deferred(device);
}
