"""Verify on a log, in place of SGLang's snapshots. Each commit folds the log into the states.

So the pool is exact between steps, and nothing else in SGLang needs to know.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache.memory_pool import MambaPool
from sglang.srt.runtime_context import get_exec, get_spec
from sglang.srt.speculative.ragged_verify import ragged_verify_compact_enabled
from torch import Tensor

from ebbtide.engines.common.projections import Heads
from ebbtide.engines.common.settings import Settings
from ebbtide.ops.log import MAX_ENTRIES, StateLog, fold_step

NULL_SLOT = 0  # SGLang pads with it, and with -1
NOT_SPECULATING = "in SGLang, only verify uses the log"


class LoggedCache(MambaPool.SpeculativeState):
    """A pool's tensors, without snapshots. A request's row is its place in the batch."""

    # SGLang takes all that is in `vars` for state to send to other servers.
    __slots__ = ("_layers", "_log", "_rows", "_states", "arrivals")
    arrivals: Tensor  # for Mamba-2's step
    _log: StateLog
    _rows: Tensor
    _states: Sequence[Tensor]
    _layers: list[dict[str, Any]]

    @classmethod
    def take_over(cls, pool: Any, key_heads: int, has_channel_gate: bool) -> "LoggedCache":
        """Frees the pool's snapshots first, which are larger than the log."""
        if isinstance(pool.mamba_cache, cls):  # for another of the runner's backends
            return pool.mamba_cache
        states, histories = pool.mamba_cache.temporal, pool.mamba_cache.conv[0]
        windows = pool.mamba_cache.intermediate_conv_window[0]
        layers, rows, tokens = windows.shape[:3]
        scratch, windows = overlapping(windows, channels_last=has_channel_gate)
        pool.mamba_cache = cache = cls(
            conv=[histories],
            temporal=states,
            intermediate_ssm=states.new_empty((layers, 0, tokens, *states.shape[2:])),
            intermediate_conv_window=[windows],
        )
        value_heads, value_dim, key_dim = states.shape[2:]
        cache._log = StateLog.allocate(
            **Heads(key_heads, value_heads, key_dim, value_dim)._asdict(),
            layers=layers,
            rows=rows,
            capacity=tokens,
            channel_decay=has_channel_gate,
            device=states.device,
        )
        cache._rows = torch.arange(rows, dtype=torch.int32, device=states.device)
        cache._states = states.unbind()
        cache._layers = [{"layer": n, "conv_scratch": own} for n, own in enumerate(scratch)]
        cache.arrivals = cache._rows.new_zeros(rows * key_heads)
        return cache

    def step(self, layer: int, slots: Tensor, tokens: int, each: int) -> tuple[int, dict[str, Any]]:
        """How many of a batch's tokens can be a request's, and the deferred op's routing."""
        requests = min(len(slots), len(self._rows), tokens // each)
        routing = {"log": self._log, "log_rows": self._rows[:requests], "null_slot": NULL_SLOT}
        return requests * each, routing | self._layers[layer] | {"slots": slots[:requests].int()}

    def commit(
        self, slots: Tensor, last: Tensor, track_slots: Tensor | None, tracked: Tensor | None
    ) -> None:
        """`last` and `tracked` count a step's tokens from 0, and are negative for none."""
        tracks = None  # the states that the radix cache asks for
        if track_slots is not None and tracked is not None:
            tracks = _as_int32(track_slots), _as_int32(tracked)
        fold_step(self._log, self._states, _as_int32(slots), _as_int32(last), tracks, NULL_SLOT)


def _as_int32(indices: Tensor) -> Tensor:
    """The low halves of int64s, which takes no launch."""
    return indices.contiguous().view(torch.int32)[:: indices.itemsize // 4]


def overlapping(windows: Tensor, channels_last: bool) -> tuple[Tensor, Tensor]:
    """Lays the conv's history after each token over one another, in the memory that they have.

    Gives the op's `[layers, rows, channels, columns]`, and the windows that SGLang commits from it.
    """
    layers, rows, tokens, channels, width = (windows.mT if channels_last else windows).shape
    columns = tokens + width - 1
    strides = (1, channels) if channels_last else (columns, 1)
    scratch = windows.as_strided(
        (layers, rows, channels, columns), (*windows.stride()[:2], *strides)
    )
    windows = scratch.unfold(3, width, 1).transpose(2, 3)
    return scratch, windows.mT if channels_last else windows


def why_no_chains() -> str | None:
    """Why a verify isn't of equally long chains of drafts."""
    if (get_spec().speculative_eagle_topk or 1) > 1:
        return "the drafts are a tree"
    return "verify is ragged" if ragged_verify_compact_enabled() else None


def why_off(runner: Any, pool: Any, layers: Sequence[Heads], settings: Settings) -> str | None:
    """For the model's recurrent layers, all of which ebbtide has a deferred step for."""
    options, cache = get_exec(), pool.mamba_cache
    if not isinstance(cache, MambaPool.SpeculativeState) or runner.is_draft_worker:
        return NOT_SPECULATING
    if problem := settings.why_off("deferred_state") or why_no_chains():
        return problem
    if type(pool) is not MambaPool or envs.SGLANG_ENABLE_PP_SPEC.get():
        return "unified memory or pipeline stages choose the rows for drafts"
    if options.kernel.enable_nvidia_megakernel or options.overlap.enable_two_batch_overlap:
        return "a megakernel or two-batch overlap is on"
    if options.graph.enable_torch_compile:  # it would see two overlapping views of the histories
        return "--enable-torch-compile is on"
    if cache.intermediate_ssm is None and cache.intermediate_ssm_u is None:
        return "this server doesn't verify"
    if len(set(layers)) > 1 or len(layers) != len(cache.temporal) or len(cache.conv) > 1:
        return "the pool's layers aren't all alike"
    if (tokens := cache.intermediate_conv_window[0].shape[2]) > MAX_ENTRIES:
        return f"{tokens} tokens a step are more than {MAX_ENTRIES}"
    return None


def committing(
    scatter: Callable[..., None],
    cache: Any,
    slots: Tensor,
    last: Tensor,
    track_slots: Tensor | None,
    tracked: Tensor | None,
    **options: Any,
) -> None:
    """SGLang still commits the conv's histories."""
    if isinstance(cache, LoggedCache):
        cache.commit(slots, last, track_slots, tracked)
        options["skip_ssm"] = True
    scatter(cache, slots, last, track_slots, tracked, **options)
