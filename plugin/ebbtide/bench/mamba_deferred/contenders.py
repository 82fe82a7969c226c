"""Each library's way to take a step through many Mamba-2 layers."""

from ebbtide import deferred_mamba_step
from ebbtide.bench.deferred.shapes import StackShape
from ebbtide.bench.deferred.stacks import Builder, deferring, writing_every_state
from ebbtide.bench.deferred.workload import Stack, Workload
from ebbtide.bench.mamba.vllm_kernel import vllm_update
from ebbtide.bench.mamba_deferred import layers, replayssm
from ebbtide.bench.mamba_deferred.vllm_layer import vllm_layer
from ebbtide.checks.mamba_cases import MambaCase


def builders(shape: StackShape[MambaCase]) -> dict[str, Builder[MambaCase]]:
    """A peer that isn't installed raises when it is built."""
    replay = replayssm.verify if shape.tokens > 1 else replayssm.decode
    return {"ebbtide": _ebbtide, "vLLM": _vllm, "ReplaySSM": replay}


def _ebbtide(work: Workload[MambaCase]) -> Stack:
    return deferring(work, MambaCase.deferred, deferred_mamba_step)


def _vllm(work: Workload[MambaCase]) -> Stack:
    return writing_every_state(
        work, layers.with_slot_per_token, lambda layer: vllm_layer(layer, vllm_update)
    )
