"""The log of a pool of states, and what each of SGLang's steps does to it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ebbtide.engines.sglang import api
from ebbtide.ops.log import StateLog, commit_log, export_states, flush_log, fold_step

NULL_SLOT = 0  # SGLang pads a batch with this slot, and with -1
POOL_LOG = "ebbtide_log"  # the attribute of a pool that has one


class VerifyLog:
    """Holds one verify, which its commit folds into the states. So the pool is exact between steps.

    The batch's first request uses row 0, and so on.
    """

    def __init__(self, states: Tensor, log: StateLog, conv_scratch: Tensor | None) -> None:
        """Each tensor has the layers first. A server without drafts has no scratch."""
        self._states, self._log = states.unbind(), log
        self._conv_scratch = () if conv_scratch is None else conv_scratch.unbind()
        # The row of each request in the latest step.
        self._rows = torch.arange(len(log.cursors), dtype=torch.int32, device=states.device)
        self.arrivals = self._rows.new_zeros(log.keys.shape[1:3].numel())  # for Mamba-2's step

    def takes(self, mode: api.ForwardMode) -> bool:
        return mode.is_target_verify()

    def route(
        self, layer: int, batch: api.ForwardBatch, slots: Tensor, tokens: int
    ) -> tuple[int, dict[str, Any]]:
        """The count of a step's tokens before any padding, and its op's routing."""
        routing: dict[str, Any] = {"log": self._log, "layer": layer, "null_slot": NULL_SLOT}
        each = 1
        if batch.forward_mode.is_target_verify():
            each = batch.spec_info.draft_token_num
            routing["conv_scratch"] = self._conv_scratch[layer]
        requests = min(len(slots), len(self._rows), tokens // each)
        routing |= {"slots": slots[:requests].int(), "log_rows": self._rows[:requests]}
        return requests * each, routing

    def commit(
        self, slots: Tensor, last: Tensor, track_slots: Tensor | None, tracked: Tensor | None
    ) -> Tensor | None:
        """Ends a verify. Gives the requests' rows of conv scratch, or None for their positions.

        `last` is the index of a request's last accepted token, and `tracked` that of the token
        whose state the radix cache asks for, or else negative.
        """
        tracks = None
        if track_slots is not None and tracked is not None:
            tracks = _as_int32(track_slots), _as_int32(tracked)
        fold_step(self._log, self._states, _as_int32(slots), _as_int32(last), tracks, NULL_SLOT)
        return None


class LastingLog(VerifyLog):
    """Lasts across decodes and verifies, so a request's own slot holds only its checkpoint.

    A request uses its row in SGLang's request table. Padding has row 0, which no request holds.
    """

    def takes(self, mode: api.ForwardMode) -> bool:
        return mode.is_decode() or mode.is_target_verify()

    def route(
        self, layer: int, batch: api.ForwardBatch, slots: Tensor, tokens: int
    ) -> tuple[int, dict[str, Any]]:
        tokens, routing = super().route(layer, batch, slots, tokens)
        if layer == 0:  # A copy, since a draft's forward may refill the batch before the commit.
            rows = routing["log_rows"]
            rows.copy_(batch.req_pool_indices[: len(rows)])
        return tokens, routing

    def end_decode(self, routing: dict[str, Any], mask: Tensor | None, track_slots: Tensor) -> None:
        """Follows each layer's step, and SGLang's copy of the slots that `mask` marks for tracking.

        That copy is right for the conv histories, and the last layer replaces its stale states.
        """
        if routing["layer"] == len(self._states) - 1:
            slots = routing["slots"]
            commit_log(self._log, log_rows=routing["log_rows"])
            if mask is not None:
                self._export(slots, track_slots[: len(slots)], mask[: len(slots)])

    def commit(
        self, slots: Tensor, last: Tensor, track_slots: Tensor | None, tracked: Tensor | None
    ) -> Tensor:
        rows = self._rows[: len(last)]
        commit_log(self._log, log_rows=rows, num_accepted=_as_int32(last + 1))
        if track_slots is not None and tracked is not None:
            self._export(_as_int32(slots), track_slots, tracked >= 0, _as_int32(last - tracked))
        return rows

    def flush(self, rows: Tensor, slots: Tensor) -> None:
        """Makes these requests' own slots exact."""
        rows, slots = _as_int32(rows), _as_int32(slots)
        flush_log(self._log, self._states, log_rows=rows, slots=slots, null_slot=NULL_SLOT)

    def forget(self, rows: Tensor) -> None:
        self._log.cursors.index_fill_(0, rows, 0)

    def _export(
        self, slots: Tensor, track_slots: Tensor, mask: Tensor, rewind: Tensor | None = None
    ) -> None:
        export_states(
            self._log,
            self._states,
            _as_int32(track_slots * mask),  # the null slot, where nothing is tracked
            rewind=rewind,
            log_rows=self._rows[: len(slots)],
            slots=slots,
            null_slot=NULL_SLOT,
        )


def log_of(pool: object) -> VerifyLog | None:
    return getattr(pool, POOL_LOG, None)


def log_for(pool: object, batch: api.ForwardBatch) -> VerifyLog | None:
    """The pool's log, if this batch is a step that runs on it."""
    log = log_of(pool)
    return log if log and log.takes(batch.forward_mode) else None


def _as_int32(indices: Tensor) -> Tensor:
    """A view of the low halves of int64s, since a conversion would cost a launch."""
    return indices.contiguous().view(torch.int32)[:: indices.itemsize // 4]
