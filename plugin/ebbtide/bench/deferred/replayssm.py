"""vLLM's GDN decode under `--use-replayssm`, with its default buffer and no prefix caching."""

from torch import Tensor

from ebbtide.bench.contenders import vllm_layer
from ebbtide.bench.deferred import rings
from ebbtide.bench.deferred.workload import Stack, Workload
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.draw import Arguments


def stack(work: Workload[DeltaCase]) -> Stack:
    from vllm.third_party.flash_linear_attention import ops

    length = rings.buffer_length()
    layers = rings.draw(work, DeltaCase.step, _rings(work.shape.case(), length))
    rings.add_plans(layers, length)

    def recurrence(a: Arguments, qkv: Tensor, out: Tensor) -> Tensor:
        rings.plan(a, length)
        ops.fused_recurrent_gated_delta_rule_replayssm(
            *(qkv, a["g"], a["beta"], a["A_log"], a["dt_bias"], a["q"].shape[-1] ** -0.5),
            *(a["state"], a["d_cache"], a["k_cache"], a["g_cache"], out.unsqueeze(1)),
            *(a["slots"], a["write_pos"], a["is_flush"]),
            use_qk_l2norm_in_kernel=True,
        )
        return out

    calls = [vllm_layer(layer, recurrence, keep_input=True) for layer in layers]

    def step(index: int) -> Tensor:
        outputs = [call() for call in calls]
        return outputs[-1]

    return Stack(layers, step)


def _rings(case: DeltaCase, length: int) -> rings.Rings:
    from vllm.model_executor.layers.mamba import mamba_utils

    shapes = mamba_utils.MambaStateShapeCalculator.gated_delta_net_state_shape(
        *(1, case.key_heads, case.value_heads, case.key_dim, case.value_dim, case.conv_width),
        replayssm_buffer_len=length,
    )
    dtypes = mamba_utils.MambaStateDtypeCalculator.gated_delta_net_state_dtype(
        case.dtype, "auto", str(case.state_dtype).removeprefix("torch."), use_replayssm=True
    )
    names = ("d_cache", "k_cache", "g_cache")  # after the conv and recurrent states
    return dict(zip(names, zip(shapes[2:5], dtypes[2:5], strict=True), strict=True))
