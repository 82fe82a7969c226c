"""vLLM's decode under `--use-replayssm`, with its default buffer and no prefix caching."""

import math

import torch
from torch import Tensor

from ebbtide.checks.cases import Arguments, DeltaCase
from ebbtide.cli.bench.contenders import vllm_layer
from ebbtide.cli.bench.deferred.shapes import GROUP_LAYERS
from ebbtide.cli.bench.deferred.workload import Stack, Workload

Rings = dict[str, tuple[tuple[int, ...], torch.dtype]]  # each one's shape and type, for one slot


def stack(work: Workload) -> Stack:
    from vllm.config import CacheConfig
    from vllm.model_executor.layers.mamba.ops.ssu_dispatch import plan_replayssm_decode
    from vllm.third_party.flash_linear_attention import ops

    length = CacheConfig().replayssm_buffer_len
    rings = _rings(work.shape.case(), length)
    layers = work.draw(DeltaCase.step, work.shape.layers, page_padding=sum(_sizes(rings)))
    slots = layers[0]["slots"]
    for index, layer in enumerate(layers):
        if index % GROUP_LAYERS == 0:
            plan = _staggered_plan(slots, len(layer["state"]), length)
        layer |= plan | _in_pages(rings, layer["state"]) | {"plans": index % GROUP_LAYERS == 0}

    def recurrence(a: Arguments, qkv: Tensor, out: Tensor) -> Tensor:
        if a["plans"]:
            plan_replayssm_decode(a["ring_pos"], slots, a["write_pos"], a["is_flush"], length)
        ops.fused_recurrent_gated_delta_rule_replayssm(
            *(qkv, a["g"], a["beta"], a["A_log"], a["dt_bias"], a["q"].shape[-1] ** -0.5),
            *(a["state"], a["d_cache"], a["k_cache"], a["g_cache"], out.unsqueeze(1)),
            *(slots, a["write_pos"], a["is_flush"]),
            use_qk_l2norm_in_kernel=True,
        )
        return out

    calls = [vllm_layer(layer, recurrence, keep_input=True) for layer in layers]

    def step(index: int) -> Tensor:
        outputs = [call() for call in calls]
        return outputs[-1]

    return Stack(layers, step)


def _rings(case: DeltaCase, length: int) -> Rings:
    from vllm.model_executor.layers.mamba import mamba_utils

    shapes = mamba_utils.MambaStateShapeCalculator.gated_delta_net_state_shape(
        *(1, case.key_heads, case.value_heads, case.key_dim, case.value_dim, case.conv_width),
        replayssm_buffer_len=length,
    )
    dtypes = mamba_utils.MambaStateDtypeCalculator.gated_delta_net_state_dtype(
        case.dtype, "auto", use_replayssm=True
    )
    names = ("d_cache", "k_cache", "g_cache")  # after the conv and recurrent states
    return dict(zip(names, zip(shapes[2:], dtypes[2:], strict=True), strict=True))


def _sizes(rings: Rings) -> list[int]:
    return [math.prod(shape) * dtype.itemsize for shape, dtype in rings.values()]


def _in_pages(rings: Rings, state: Tensor) -> Arguments:
    """Zeroed rings at the end of each of the pool's pages, where vLLM keeps them."""
    pages = state.new_empty(0, dtype=torch.uint8).set_(state.untyped_storage()).view(len(state), -1)
    parts = pages[:, -sum(_sizes(rings)) :].zero_().split(_sizes(rings), 1)
    return {
        name: part.view(dtype).unflatten(1, shape)
        for (name, (shape, dtype)), part in zip(rings.items(), parts, strict=True)
    }


def _staggered_plan(slots: Tensor, pool_slots: int, length: int) -> Arguments:
    """A cache group's counters. Entries of zeros change no state, so a ring can start anywhere."""
    return {
        "ring_pos": torch.arange(pool_slots, dtype=torch.int32, device=slots.device) % length,
        "write_pos": torch.zeros_like(slots),
        "is_flush": torch.zeros_like(slots, dtype=torch.int8),
    }
