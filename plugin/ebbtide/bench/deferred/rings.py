"""The buffers and counters that vLLM keeps under `--use-replayssm`."""

import math

import torch
from torch import Tensor

from ebbtide.bench.deferred.shapes import GROUP_LAYERS, Case
from ebbtide.bench.deferred.workload import ArgumentsOf, Workload
from ebbtide.checks.draw import Arguments

Rings = dict[str, tuple[tuple[int, ...], torch.dtype]]  # each one's shape and type, for one slot


def buffer_length() -> int:
    from vllm.config import CacheConfig

    return CacheConfig().replayssm_buffer_len


def draw(work: Workload[Case], arguments_of: ArgumentsOf[Case], rings: Rings) -> list[Arguments]:
    """Layers with zeroed rings at the end of each of the pool's pages, where vLLM keeps them."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in rings.values()]
    layers = work.draw(arguments_of, work.shape.layers, page_padding=sum(sizes))
    for layer in layers:
        state = layer["state"]
        memory = state.new_empty(0, dtype=torch.uint8).set_(state.untyped_storage())
        parts = memory.view(len(state), -1)[:, -sum(sizes) :].zero_().split(sizes, 1)
        for (name, (shape, dtype)), part in zip(rings.items(), parts, strict=True):
            layer[name] = part.view(dtype).unflatten(1, shape)
    return layers


def staggered(layer: Arguments, length: int) -> Tensor:
    """Each slot's count of entries. Zeros change no state, so a ring can start with any number."""
    return (
        torch.arange(len(layer["state"]), dtype=torch.int32, device=layer["state"].device) % length
    )


def add_plans(layers: list[Arguments], length: int) -> None:
    """For decode. A cache group shares its counters, and its first layer moves them."""
    for index, layer in enumerate(layers):
        if first := index % GROUP_LAYERS == 0:
            counters = {
                "ring_pos": staggered(layer, length),
                "write_pos": torch.zeros_like(layer["slots"]),
                "is_flush": torch.zeros_like(layer["slots"], dtype=torch.int8),
            }
        layer.update(counters, plans=first)


def plan(a: Arguments, length: int) -> None:
    from vllm.model_executor.layers.mamba.ops.ssu_dispatch import plan_replayssm_decode

    if a["plans"]:
        plan_replayssm_decode(a["ring_pos"], a["slots"], a["write_pos"], a["is_flush"], length)
