"""vLLM's layers under `--use-replayssm`: Triton, the default buffer and no prefix caching.

A page ends with three ring buffers, and then each ring's start and its count of committed entries.
The kernels fold a full ring into the state themselves.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from ebbtide.bench.mamba_layer import POSITIONAL
from ebbtide.bench.peers import gdn, mamba
from ebbtide.bench.steps import GROUP_LAYERS, Stack, Workload, with_one_slot
from ebbtide.checks.draw import Arguments

# vLLM pads a page to the size of an attention page, so the 8 bytes of trackers misalign nothing.
PAGE_ALIGNMENT = 256


def gdn_stack(work: Workload) -> Stack:
    from vllm.model_executor.layers.mamba import mamba_utils

    case, length = work.case, _buffer_length()
    shapes = mamba_utils.MambaStateShapeCalculator.gated_delta_net_state_shape(
        *(1, case.key_heads, case.value_heads, case.key_dim, case.value_dim, case.conv_width),
        num_spec=work.tokens - 1,
        replayssm_buffer_len=length,
    )
    dtypes = mamba_utils.MambaStateDtypeCalculator.gated_delta_net_state_dtype(
        case.dtype, "auto", str(case.state_dtype).removeprefix("torch."), use_replayssm=True
    )

    def decode(a: Arguments, qkv: Tensor, out: Tensor) -> Tensor:
        from vllm.third_party.flash_linear_attention import ops

        a["plan"]()
        ops.fused_recurrent_gated_delta_rule_replayssm(
            *(qkv, a["g"], a["beta"], a["A_log"], a["dt_bias"], case.key_dim**-0.5, a["state"]),
            *(*a["rings"], out.unsqueeze(1), a["slots"], a["write_pos"], a["is_flush"]),
            use_qk_l2norm_in_kernel=True,
        )
        return out

    def verify(a: Arguments, qkv: Tensor, out: Tensor) -> Tensor:
        gdn_replayssm_verify(
            *(qkv, a["g"], a["beta"], a["A_log"], a["dt_bias"], a["state"], *a["rings"]),
            *(*a["trackers"].unbind(1), a["slots"], a["cu_seqlens"], out),
            max_query_len=work.tokens,
            logical_window=length,
            scale=case.key_dim**-0.5,
        )
        return out

    if work.tokens > 1:  # vLLM has this from 0.36.
        from vllm.model_executor.layers.mamba.ops.gdn_replayssm import gdn_replayssm_verify

    layers, commit = _draw(work, shapes[2:], dtypes[2:])
    recurrence = verify if work.tokens > 1 else decode
    return Stack(layers, [gdn.vllm_layer(a, recurrence, keep_input=True) for a in layers], commit)


def mamba_stack(work: Workload) -> Stack:
    from vllm.config.mamba import MambaBackendEnum
    from vllm.model_executor.layers.mamba import mamba_utils
    from vllm.model_executor.layers.mamba.ops import (
        selective_state_update_replayssm_output_only as decode_ops,
    )
    from vllm.model_executor.layers.mamba.ops import (
        selective_state_update_replayssm_spec as verify_ops,
    )

    case, length = work.case, _buffer_length()
    shapes = mamba_utils.MambaStateShapeCalculator.append_replayssm_ring(
        ((), case.state_shape), case.groups, 1, length, MambaBackendEnum.TRITON, work.tokens - 1
    )
    dtypes = mamba_utils.MambaStateDtypeCalculator.append_replayssm_ring((), case.dtype)
    if torch.int32 not in dtypes:
        raise RuntimeError("the bench lays its pages out as vLLM 0.36 does")
    scratch = torch.empty(work.batch, case.groups, length, device=work.device)

    def recurrence(a: Arguments, update: Arguments) -> None:
        given = {x: update[x] for x in (*POSITIONAL, "D", "dt_bias", "dt_softplus", "out")}
        given |= zip(("x_cache", "B_cache", "dt_cache"), a["rings"], strict=True)
        if work.tokens > 1:
            verify_ops.selective_state_update_replayssm_spec(
                **given,
                cu_seqlens=a["cu_seqlens"],
                ring_start=a["trackers"][:, 0],
                prev_num_accepted_tokens=a["trackers"][:, 1],
                max_seqlen=work.tokens,
                state_batch_indices=a["slots"],
            )
            return
        a["plan"]()
        decode_ops.selective_state_update_replayssm_output_only(
            **given | {name: a[name] for name in ("write_pos", "is_flush")},
            state_batch_indices=update["state_batch_indices"],
            bc_pre=scratch,
            max_cache_len=length,
        )

    layers, commit = _draw(work, shapes[2:], dtypes)
    return Stack(layers, [mamba.vllm_layer(a, partial(recurrence, a)) for a in layers], commit)


def _buffer_length() -> int:
    from vllm.config import CacheConfig

    return CacheConfig().replayssm_buffer_len


def _draw(
    work: Workload, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[torch.dtype]
) -> tuple[list[Arguments], Callable[..., object] | None]:
    """Layers whose pages end with zeroed tensors of these shapes, and verify's commit."""
    sizes = [math.prod(x) * dtype.itemsize for x, dtype in zip(shapes, dtypes, strict=True)]
    sizes.append(-sum(sizes) % PAGE_ALIGNMENT)
    layers = work.draw(with_one_slot, page_padding=sum(sizes))
    for a in layers:
        memory = a["state"].new_empty(0, dtype=torch.uint8).set_(a["state"].untyped_storage())
        parts = memory.view(len(a["state"]), -1)[:, -sum(sizes) :].zero_().split(sizes, 1)
        views = [x.view(t).unflatten(1, s) for x, s, t in zip(parts, shapes, dtypes, strict=False)]
        a |= {"rings": views[:3], "trackers": views[-1]}
    # Zero entries change no state, so the rings can start at lengths that spread their flushes.
    length, slots = _buffer_length(), len(layers[0]["state"])
    staggered = torch.arange(slots, dtype=torch.int32, device=work.device) % length
    prepare = _prepare_verify if work.tokens > 1 else _prepare_decode
    return layers, prepare(layers, staggered, length)


def _prepare_decode(layers: list[Arguments], entries: Tensor, length: int) -> None:
    """A cache group's layers share their counters, which its first layer advances."""
    from vllm.model_executor.layers.mamba.ops.ssu_dispatch import plan_replayssm_decode

    slots = layers[0]["slots"]
    for first in range(0, len(layers), GROUP_LAYERS):
        write_pos, is_flush = torch.zeros_like(slots), torch.zeros_like(slots, dtype=torch.int8)
        for a in layers[first : first + GROUP_LAYERS]:
            a |= {"write_pos": write_pos, "is_flush": is_flush, "plan": lambda: None}
        plan = partial(plan_replayssm_decode, entries.clone(), slots, write_pos, is_flush, length)
        layers[first]["plan"] = plan


def _prepare_verify(layers: list[Arguments], entries: Tensor, length: int) -> Callable[..., None]:
    """Gives the one launch with which vLLM's runner commits a step in all layers."""
    from vllm.v1.worker.replayssm_utils import ReplaySSMModelContext

    slots, mixers = layers[0]["slots"], []
    for a in layers:
        a["trackers"][:, 1] = entries
        mixer = SimpleNamespace(kv_cache=[a["conv_state"], a["state"], *a["rings"], a["trackers"]])
        mixer.replayssm_buffer_len = length
        mixer.make_replayssm_materializer = lambda layers, plan: None
        mixers.append(mixer)
    # Without prefix caching, the materializer, the positions and the block size have no effect.
    group = mixers, SimpleNamespace(block_size=1024), slots[:, None]
    context = ReplaySSMModelContext.create([group], len(slots), materialize_prefixes=False)
    postprocess = partial(
        context.postprocess,
        idx_mapping=torch.arange(len(slots), dtype=slots.dtype, device=slots.device),
        query_metadata=layers[0]["cu_seqlens"],
        query_metadata_is_cumulative=True,
        num_computed_tokens=torch.zeros_like(slots),
        num_computed_is_post_step=True,
        is_prefilling=torch.zeros_like(slots, dtype=torch.bool),
        live_cols=None,
        num_reqs=len(slots),
    )
    return lambda num_accepted: postprocess(num_accepted_tokens=num_accepted)
