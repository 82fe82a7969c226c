"""Each library's way to take a step through many GDN layers."""

from functools import partial
from importlib.util import find_spec

from ebbtide import deferred_delta_step
from ebbtide.bench.contenders import vllm_layer
from ebbtide.bench.deferred import replayssm
from ebbtide.bench.deferred.shapes import StackShape
from ebbtide.bench.deferred.stacks import Builder, deferring, writing_every_state
from ebbtide.bench.deferred.workload import Stack, Workload
from ebbtide.checks.delta_cases import DeltaCase


def installed(shape: StackShape[DeltaCase]) -> dict[str, Builder[DeltaCase]]:
    builders: dict[str, Builder[DeltaCase]] = {"ebbtide": _ebbtide}
    if find_spec("vllm"):
        builders["vLLM"] = _vllm
        if shape.tokens == 1:  # `bench engine` times its verify, in a whole model
            builders["ReplaySSM"] = replayssm.stack
    return builders


def _ebbtide(work: Workload[DeltaCase]) -> Stack:
    return deferring(work, DeltaCase.deferred, deferred_delta_step)


def _vllm(work: Workload[DeltaCase]) -> Stack:
    # A conv that is fed its own result at every step overflows.
    return writing_every_state(work, DeltaCase.step, partial(vllm_layer, keep_input=True))
