"""A pool's tensors for drafts, where a log replaces SGLang's snapshot after each token."""

from __future__ import annotations

from torch import Tensor

from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.state_log.pool_log import VerifyLog


class LoggedCache(api.MambaPool.SpeculativeState):
    """SGLang's commit is given these tensors alone, so they carry the log."""

    # A slot keeps it out of `vars`, all of which SGLang sends to other servers as state.
    __slots__ = ("log",)
    log: VerifyLog

    @classmethod
    def without_snapshots(
        cls, stock: api.MambaPool.SpeculativeState, rows: int, channels_last: bool
    ) -> tuple[LoggedCache, Tensor]:
        """Also gives the conv's scratch, with this many rows."""
        states, windows = stock.temporal, stock.intermediate_conv_window[0]
        layers, stock_rows, tokens = windows.shape[:3]
        if stock_rows < rows:  # as in a decode server, which has rows for states in transit
            windows = windows.new_empty((layers, rows, *windows.shape[2:]))
        scratch, windows = overlapping(windows[:, :rows], channels_last)
        cache = cls(
            conv=stock.conv,
            temporal=states,
            intermediate_ssm=states.new_empty((layers, 0, tokens, *states.shape[2:])),
            intermediate_conv_window=[windows],
        )
        return cache, scratch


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
