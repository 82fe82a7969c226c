"""A pool whose verify writes a log, in place of SGLang's snapshot after each token.

Each commit folds the log into the states. So the pool is exact between steps, and nothing else in
SGLang needs to know.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ebbtide.engines.common.projections import Heads
from ebbtide.engines.sglang import api
from ebbtide.ops.log import StateLog, fold_step

NULL_SLOT = 0  # SGLang pads a batch with this slot, and with -1


class LoggedCache(api.MambaPool.SpeculativeState):
    """A pool's tensors, with a log in place of the snapshots.

    The log is empty between steps, so a request needs no row of its own. The batch's first request
    uses row 0, and so on.
    """

    # Slots keep these out of `vars`, all of which SGLang sends to other servers as state.
    __slots__ = ("_layers", "_log", "_rows", "_states", "arrivals")
    arrivals: Tensor  # for Mamba-2's step
    _log: StateLog
    _rows: Tensor
    _states: Sequence[Tensor]
    _layers: list[dict[str, Any]]

    @classmethod
    def take_over(cls, pool: api.MambaPool, key_heads: int, has_channel_gate: bool) -> LoggedCache:
        """Frees the pool's snapshots first, which are larger than the log."""
        if isinstance(pool.mamba_cache, cls):  # another of the runner's backends has done it
            return pool.mamba_cache
        assert isinstance(pool.mamba_cache, api.MambaPool.SpeculativeState)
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
        """The count of tokens before any padding, and the op's routing. A request has `each`."""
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
    """A view of the low halves of int64s, since a conversion would cost a launch."""
    return indices.contiguous().view(torch.int32)[:: indices.itemsize // 4]


def overlapping(windows: Tensor, channels_last: bool) -> tuple[Tensor, Tensor]:
    """Reuses SGLang's conv window for each draft as one row of inputs, in which they overlap.

    Gives those rows as the op's `[layers, rows, channels, columns]`, and the sliding windows over
    them from which SGLang commits.
    """
    layers, rows, tokens, channels, width = (windows.mT if channels_last else windows).shape
    columns = tokens + width - 1
    strides = (1, channels) if channels_last else (columns, 1)
    scratch = windows.as_strided(
        (layers, rows, channels, columns), (*windows.stride()[:2], *strides)
    )
    windows = scratch.unfold(3, width, 1).transpose(2, 3)
    return scratch, windows.mT if channels_last else windows
