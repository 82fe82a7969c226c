"""Each library's way to take a step through many Mamba-2 layers."""

from ebbtide import deferred_mamba_step
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.cli.bench.deferred.shapes import StackShape
from ebbtide.cli.bench.deferred.stacks import Builder, deferring, writing_every_state
from ebbtide.cli.bench.deferred.workload import Stack, Workload
from ebbtide.cli.bench.mamba.vllm_kernel import vllm_update
from ebbtide.cli.bench.mamba_deferred import layers, replayssm
from ebbtide.cli.bench.mamba_deferred.vllm_layer import vllm_layer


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
