"""Runs the recurrences of a transformers model on our ops.

A layer calls its kernels through global names in its model's module. Each is replaced by a
dispatcher, which calls our op only while a patched layer runs. So transformers keeps its own
forward and cache, and unpatched models run as before.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from inspect import signature
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ebbtide.ops.drop_in import needs_gradient
from ebbtide.ops.fla import Result, chunk_gated_delta_rule
from ebbtide.ops.mamba import PREFILL_ROWS
from ebbtide.ops.mamba_ssm import mamba_chunk_scan_combined
from ebbtide.ops.ssu import selective_state_update

Model = TypeVar("Model", bound=nn.Module)
Kernel = Callable[..., Any]

_MARK = "_ebbtide_patched"
# A layer also hands its kernels every keyword that the model was called with.
_SCAN_OPTIONS = signature(mamba_chunk_scan_combined).parameters
_in_patched_layer = ContextVar("in_patched_layer", default=False)


def patch_transformers(model: Model) -> Model:
    """Puts the model's Qwen3.5, Qwen3-Next and Mamba-2 recurrences on our ops, and returns it.

    transformers' own code still runs packed sequences, Mamba-2 prompts in float32 or with a head
    size that isn't a multiple of 16, and whatever needs a gradient or is under torch.compile. A
    model with no such layer, or with sizes that the ops lack, raises an error and is unchanged.
    """
    layers = [
        (layer, _FAMILIES[name])
        for layer in model.modules()
        if (name := type(layer).__name__) in _FAMILIES
    ]
    if not layers:
        raise ValueError(
            f"ebbtide: {type(model).__name__} has none of the layers {', '.join(_FAMILIES)}"
        )
    for layer, family in layers:
        _require_servable(layer, family)
    for layer, _ in layers:
        if not hasattr(layer, _MARK):
            vars(layer).update(
                {_MARK: True, "forward": partial(_patched_forward, type(layer), layer.forward)}
            )
    return model


def _patch_target(kind: type, name: str) -> tuple[object, str]:
    """The object and attribute to replace, for the kernel that the layer class calls `name`.

    The `kernels` package turns a kernel into an nn.Module. Pickle has to find that by its name, so
    it stays in place and its `forward` is replaced.
    """
    module = sys.modules[kind.__module__]
    kernel = getattr(module, name, None)
    return (kernel, "forward") if isinstance(kernel, nn.Module) else (module, name)


def _require_servable(layer: nn.Module, family: "_Family") -> None:
    kind = type(layer).__name__
    if missing := [
        name for name in family.kernels if not hasattr(*_patch_target(type(layer), name))
    ]:
        raise RuntimeError(
            f"ebbtide: {type(layer).__module__} has no {missing[0]}, "
            f"through which {kind} is patched"
        )
    try:
        with torch.device("cpu"):
            family.try_sizes(layer)
    except RuntimeError as error:
        cause = str(error).removeprefix("ebbtide: ")
        raise ValueError(f"ebbtide: this {kind} can't be served: {cause}") from None


def _patched_forward(kind: type, forward: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Installs the dispatchers on each call, so that an unpickled model has them too."""
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    for name, ours in _FAMILIES[kind.__name__].kernels.items():
        holder, attribute = _patch_target(kind, name)
        if not hasattr(theirs := getattr(holder, attribute), _MARK):
            setattr(holder, attribute, _dispatcher(theirs, ours))
    before = _in_patched_layer.set(True)
    try:
        return forward(*args, **kwargs)
    finally:
        _in_patched_layer.reset(before)


def _dispatcher(theirs: Kernel, ours: Kernel) -> Kernel:
    """`ours` returns None for a call that it leaves to `theirs`."""

    @wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        patched = not torch.compiler.is_compiling() and _in_patched_layer.get()
        # Packed sequences stay with transformers, which refuses them if its conv has mixed them.
        packed = any(kwargs.get(name) is not None for name in ("cu_seqlens", "seq_idx"))
        served = patched and not packed and not needs_gradient(*args, *kwargs.values())
        result = ours(*args, **kwargs) if served else None
        return theirs(*args, **kwargs) if result is None else result

    setattr(call, _MARK, True)
    return call


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, initial_state: Tensor | None, **options: Any
) -> Result:
    """Gives transformers' cache [K, V] views of our [V, K] states, so no step has to transpose."""
    start = None if initial_state is None else initial_state.mT
    out, state = chunk_gated_delta_rule(q, k, v, initial_state=start, state_v_first=True, **options)
    return out, None if state is None else state.mT


def _state_update(
    state: Tensor,
    *inputs: Tensor,
    z: Tensor | None,
    dt_bias: Tensor,
    dt_softplus: bool,
    **_: object,
) -> Tensor:
    dense = state.contiguous()
    x, dt, A, B, C, D = inputs
    out = selective_state_update(dense, x, dt, A, B, C, D, z, dt_bias, dt_softplus)
    if dense is not state:
        state.copy_(dense)
    return out


def _chunk_scan(x: Tensor, *inputs: Any, **options: Any) -> Tensor | tuple[Tensor, ...] | None:
    if x.dtype not in (torch.bfloat16, torch.float16) or x.shape[3] % PREFILL_ROWS:
        return None
    known = {name: value for name, value in options.items() if name in _SCAN_OPTIONS}
    return mamba_chunk_scan_combined(x, *inputs, **known)


def _try_delta_sizes(layer: Any) -> None:
    k, v = (
        torch.zeros(1, 1, 1, size, dtype=torch.float32)
        for size in (layer.head_k_dim, layer.head_v_dim)
    )
    chunk_gated_delta_rule(k, k, v, v[..., 0], v[..., 0])


def _try_mamba_sizes(layer: Any) -> None:
    state = torch.zeros(1, 1, layer.head_dim, layer.ssm_state_size, dtype=torch.float32)
    x, key = torch.zeros_like(state[..., 0]), torch.zeros_like(state[:, :, 0])
    selective_state_update(state, x, x, torch.zeros_like(state[0]), key, key, None)


@dataclass(frozen=True)
class _Family:
    kernels: dict[str, Kernel]  # ours, by transformers' name
    try_sizes: Callable[[Any], None]  # raises what the ops would, for this layer


_DELTA_NAMES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
_GDN = _Family(dict.fromkeys(_DELTA_NAMES, _delta_rule), _try_delta_sizes)
_MAMBA = _Family(
    {"mamba2_selective_state_update": _state_update, "mamba2_chunk_scan": _chunk_scan},
    _try_mamba_sizes,
)
_FAMILIES = {
    "Qwen3_5GatedDeltaNet": _GDN,
    "Qwen3_5MoeGatedDeltaNet": _GDN,
    "Qwen3NextGatedDeltaNet": _GDN,
    "BambaMixer": _MAMBA,
    "FalconH1Mixer": _MAMBA,
    "GraniteMoeHybridMambaLayer": _MAMBA,
    "Mamba2Mixer": _MAMBA,
    "NemotronHMamba2Mixer": _MAMBA,
    "Zamba2MambaMixer": _MAMBA,
}
