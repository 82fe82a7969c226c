"""Stand-ins for the GPU, for timings, and for full-sized shapes."""

from dataclasses import replace
from unittest import mock

import torch
from typer.testing import CliRunner

from ebbtide.bench import gpu, runner, suite
from ebbtide.bench.suite import Graph, Trial
from ebbtide.bench.suites import (
    attention,
    deferred,
    kda,
    mamba,
    mamba_deferred,
    mamba_prefill,
    olmo,
    prefill,
    step,
)
from ebbtide_entry.command import app

HOPPER, AMPERE = (9, 0), (8, 0)


def cpu(times=None, capability=HOPPER, ceiling=1e9):
    """Runs a graph's first and last calls, and says that each took 10 us or its given time."""

    def microseconds_per_call(graphs, rounds=None):
        for calls in graphs.values():
            for call in (*calls[:1], *calls[1:][-1:]):
                call()
        return {label: (times or {}).get(label, 10.0) for label in graphs}

    clocks = microseconds_per_call, lambda call: 7.0, lambda only_reads: ceiling
    return gpu.Gpu("a CPU", capability, "cpu", *clocks)


def measure(of, shape, contenders, times=None):
    return runner.measure(replace(of, contenders=lambda shape: contenders), shape, cpu(times), 1e9)


class Given(Trial):
    """Runs nothing. The contenders that have a time are right, and the others raise."""

    def __init__(self, times):
        self.times = times

    def check(self, contender):
        if contender.label not in self.times:
            raise RuntimeError("[/it] refused")
        return 0.001

    def graph(self, contender):
        return Graph([list])


def invoke(name, *options, on, **changes):
    """Runs a suite's command on a fake GPU, with some of the suite's fields replaced."""
    changed = replace(suite.load(name), **changes)
    command = [] if name == "step" else [name.replace("_", "-")]
    with (
        mock.patch.object(suite, "load", {name: changed}.get),
        mock.patch.object(gpu, "find_gpu", return_value=on),
    ):
        return CliRunner().invoke(app, ["bench", *command, *options], catch_exceptions=False)


def invoke_with_times(name, times, *options, capability=HOPPER):
    on = cpu(times, capability, 3e12)
    return invoke(name, *options, on=on, trial=lambda shape, device: Given(times))


def shrunk(shape_class, **sizes):
    class Tiny(shape_class):
        @property
        def case(self):
            return replace(super().case, **sizes)

    return Tiny


GDN_SIZES = {"key_heads": 1, "key_dim": 32, "value_dim": 32}
MAMBA_SIZES = {"groups": 1, "group": 2, "dim": 16, "dstate": 32}
TinyStep, TinyDeferred = (shrunk(x.Shape, **GDN_SIZES) for x in (step, deferred))
TinyKda = shrunk(kda.Shape, key_dim=32, value_dim=32)
TinyMambaDeferred = shrunk(mamba_deferred.Shape, **MAMBA_SIZES)
# Triton's interpreter has no bf16 arithmetic.
TinyMamba = shrunk(mamba.Shape, groups=2, group=3, dim=8, dstate=16, dtype=torch.float16)
TINY = {
    "step": [
        TinyStep("layer", 32, "float32", 1, 1),
        TinyStep("layer", 32, "bfloat16", 4, 1, "interleaved"),
        TinyStep("layer", 32, "float32", 1, 2, "FP8 out"),
        TinyStep("recurrence", 32, "float32", 4, 2),
    ],
    "deferred": [TinyDeferred(1, 1), TinyDeferred(4, 2)],
    "kda": [TinyKda(1, 1, 12), TinyKda(8, 2, 2), TinyKda(4, 1, 2, projects_g=True)],
    "olmo": [olmo.Shape(1, 2, heads=1)],
    "mamba": [TinyMamba(1, 2), TinyMamba(4, 1)],
    "mamba_deferred": [TinyMambaDeferred(1, 1), TinyMambaDeferred(4, 2)],
    "mamba_prefill": [mamba_prefill.Shape(2, 20, 4, 16, 16, groups=2)],
    "attention": [attention.Shape(2, tokens, 128, 4, 2, 64) for tokens in (1, 4, 32)],
    "prefill": [prefill.Shape("GDN", 2, 20, 1, 2), prefill.Shape("KDA", 1, 20, 2, 2, "strong")],
    "kda_prefill": [prefill.Shape(prefill.KDA_LAYER, 2, 20, 2, 2)],
}
