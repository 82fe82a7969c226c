"""CUDA graphs on the CPU, under SGLang's own runner with its static buffers and padding.

A graph is the list of ops that its capture dispatched. As on a GPU, a replay runs no Python of the
model's or the adapter's, and sees only what was written to the captured tensors in place.
"""

from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner import decode_cuda_graph_runner as graph_runner
from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend
from sglang.srt.runtime_context import get_disagg
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._launches = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags, f"{op} would wait for the GPU"
        return self.record(op, args, kwargs or {}, op._schema.is_mutable)

    def record(self, function, args, kwargs, is_mutable=True):
        result = function(*args, **kwargs)
        given = {_memory(x) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        new = [
            (n, x)
            for n, x in enumerate(tree_leaves(result))
            if torch.is_tensor(x) and _memory(x) not in given
        ]
        if new or is_mutable:
            self._launches.append((function, args, kwargs, new))
        return result

    def replay(self):
        for function, args, kwargs, new in self._launches:
            result = function(*args, **kwargs)
            for n, tensor in new:
                tensor.copy_(result if torch.is_tensor(result) else result[n])


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def kernel(function):
    """Makes a function one launch, which reads its tensors anew at each replay."""

    @wraps(function)
    def launch(*args, **kwargs):
        if not isinstance(graph := _get_current_dispatch_mode(), Graph):
            return function(*args, **kwargs)
        with _disable_current_modes():
            return graph.record(function, args, kwargs)

    return launch


class Graphs(BaseGraphBackend):
    supports_shared_read_events = False

    def __init__(self, runner):
        self._captured = {}

    def capture_one(self, shape_key, forward_fn, **unused):
        forward_fn()  # SGLang warms each shape up
        with Graph() as graph:
            self._captured[shape_key] = graph, forward_fn()

    def replay(self, shape_key, static_forward_batch):
        graph, output = self._captured[shape_key]
        graph.replay()
        return output

    def can_run(self, forward_batch, shape_key):
        return shape_key in self._captured

    def capture_session(self, stream):
        return nullcontext()

    def replay_session(self):
        return nullcontext()

    def cleanup(self):
        self._captured.clear()


def _capture(*, model_runner, **unused):
    """SGLang's own function would ask for torch.compile on a CPU."""
    decodes = get_disagg().disaggregation_mode != "prefill"
    runner = graph_runner.DecodeCudaGraphRunner(model_runner) if decodes else None
    return cuda_graph_setup.GraphCapture(
        runner=runner, memory_phase="decode", memory_usage_gb=0, capture_time=0
    )


REPLACED = [
    # A mock claims every capability, and so that of capturing graphs.
    (cuda_graph_setup, "current_platform", mock.Mock(wraps=cuda_graph_setup.current_platform)),
    (cuda_graph_setup, "capture_decode_graph", _capture),
    (ForwardMode, "is_cpu_graph", ForwardMode.is_cuda_graph),
    (graph_runner, "resolve_decode_backend", Graphs),
    (graph_runner, "get_or_create_global_graph_capture_stream", lambda: None),
    (graph_runner, "graph_capture", lambda stream: nullcontext(SimpleNamespace(stream=stream))),
    (graph_runner, "freeze_gc", nullcontext),  # two collections would take a second
    (torch.cpu, "is_current_stream_capturing", lambda: False),
]
