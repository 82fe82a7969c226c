"""vLLM's Mamba-2 layer under `--use-replayssm`: Triton, the default buffer, no prefix caching."""

from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from ebbtide.bench.deferred import rings
from ebbtide.bench.deferred.workload import Stack, Workload
from ebbtide.bench.mamba_deferred.layers import with_one_slot
from ebbtide.bench.mamba_deferred.vllm_layer import vllm_layer
from ebbtide.checks.draw import Arguments
from ebbtide.checks.mamba_cases import MambaCase

RINGS = ("x_cache", "B_cache", "dt_cache")  # in a page, after the conv and recurrent states
TRACKERS = "trackers"  # after the rings: where each starts, and its committed length
OF_THE_UPDATE = ("state", "x", "dt", "A", "B", "C", "D", "dt_bias", "dt_softplus", "out")


def decode(work: Workload[MambaCase]) -> Stack:
    from vllm.model_executor.layers.mamba.ops.selective_state_update_replayssm_output_only import (
        selective_state_update_replayssm_output_only as kernel,
    )

    length, layers = rings.buffer_length(), _draw(work)
    rings.add_plans(layers, length)
    scratch = torch.empty(work.shape.batch, work.shape.case().groups, length, device=work.device)

    def recurrence(layer: Arguments, update: Arguments) -> None:
        rings.plan(layer, length)
        kernel(
            **{name: update[name] for name in (*OF_THE_UPDATE, "state_batch_indices")},
            **{name: layer[name] for name in (*RINGS, "write_pos", "is_flush")},
            bc_pre=scratch,
            max_cache_len=length,
        )

    calls = [vllm_layer(layer, partial(recurrence, layer)) for layer in layers]

    def step(index: int) -> Tensor:
        outputs = [call(None) for call in calls]
        return outputs[-1]

    return Stack(layers, step)


def verify(work: Workload[MambaCase]) -> Stack:
    from vllm.model_executor.layers.mamba.ops.selective_state_update_replayssm_spec import (
        selective_state_update_replayssm_spec as kernel,
    )

    layers = _draw(work)
    trackers = _Trackers(layers)

    def recurrence(layer: Arguments, update: Arguments) -> None:
        kernel(
            **{name: update[name] for name in (*OF_THE_UPDATE, "cu_seqlens")},
            **{name: layer[name] for name in RINGS},
            ring_start=layer[TRACKERS][:, 0],
            prev_num_accepted_tokens=layer[TRACKERS][:, 1],
            max_seqlen=work.shape.tokens,
            state_batch_indices=layer["slots"],
        )

    calls = [vllm_layer(layer, partial(recurrence, layer)) for layer in layers]

    def step(index: int) -> Tensor:
        outputs = [call(work.accepted(index - 1)) for call in calls]
        trackers.commit(work.accepted(index))
        return outputs[-1]

    return Stack(layers, step)


class _Trackers:
    """Each slot's place in its ring, which vLLM's runner moves once a step for all layers."""

    def __init__(self, layers: list[Arguments]) -> None:
        from vllm.v1.worker.replayssm_utils import ReplaySSMModelContext

        slots, length = layers[0]["slots"], rings.buffer_length()
        for layer in layers:
            layer[TRACKERS][:, 1] = rings.staggered(layer, length)
        mixers = [
            SimpleNamespace(
                kv_cache=[layer[name] for name in ("conv_state", "state", *RINGS, TRACKERS)],
                replayssm_buffer_len=length,
                make_replayssm_materializer=lambda layers, plan: None,  # only for prefix caching
            )
            for layer in layers
        ]
        # Without prefix caching, a request's position and the block size have no effect.
        group = mixers, SimpleNamespace(block_size=1024), slots[:, None]
        context = ReplaySSMModelContext.create([group], len(slots), materialize_prefixes=False)
        self._postprocess = partial(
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

    def commit(self, num_accepted: Tensor | None) -> None:
        self._postprocess(num_accepted_tokens=num_accepted)


def _draw(work: Workload[MambaCase]) -> list[Arguments]:
    from vllm.config.mamba import MambaBackendEnum
    from vllm.model_executor.layers.mamba import mamba_utils

    case = work.shape.case()
    shapes = mamba_utils.MambaStateShapeCalculator.append_replayssm_ring(
        base_shapes=((), case.state_shape),
        n_groups=case.groups,
        tp_world_size=1,
        logical_window=rings.buffer_length(),
        backend=MambaBackendEnum.TRITON,
        num_speculative_tokens=work.shape.tokens - 1,
    )
    dtypes = mamba_utils.MambaStateDtypeCalculator.append_replayssm_ring((), case.dtype)
    if len(dtypes) == len(RINGS):
        raise RuntimeError("the bench lays its pages out as vLLM 0.36 does")
    layout = dict(zip((*RINGS, TRACKERS), zip(shapes[2:], dtypes, strict=True), strict=True))
    return rings.draw(work, with_one_slot, layout)
