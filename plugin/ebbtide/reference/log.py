"""The ops on a log, with the arguments of their schemas, and what a deferred step does to one.

A row's cursor holds four numbers: its committed entries; its cut, by which its first write-back
comes early, in sixteenths of the capacity; how many layers the pending step has written back; and
the pending step's tokens. In a split log, the exponents of the row's checkpoints follow it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ebbtide.reference import planes
from ebbtide.reference.batch import is_slot
from ebbtide.reference.rounding import Rounding

MAX_ENTRIES = 16
CURSOR_WORDS = 4
NO_ROW = -1
# Logs that start at one commit are staggered, so that their write-backs fall in different steps.
# The kernel ranks them within each warp of sequences, and the cut is the rank, bit-reversed.
WARP = 32
CUTS = (0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15)


class Entries(NamedTuple):
    """One layer of one row of a log."""

    keys: Tensor
    updates: Tensor
    scales: Tensor
    decays: Tensor

    def fold(self, checkpoint: Tensor, count: int) -> Tensor:
        """The state after the first `count` entries."""
        state = checkpoint.to(self.scales.dtype, copy=True)
        keys = self.keys.repeat_interleave(len(state) // len(self.keys), 0)
        for i in range(count):
            update = self.scales[:, i, None] * self.updates[:, i]
            state = state * self.decays[:, i, None] + update[:, :, None] * keys[:, i, None]
        return state

    def write(self, i: int, key: Tensor, update: Tensor, decay: Tensor) -> None:
        """Stores entry i. Each vector is divided by its largest value, so that fp16 holds it."""
        tiny = torch.finfo(torch.float32).tiny
        key_size, size = (x.abs().amax(1, keepdim=True).clamp(min=tiny) for x in (key, update))
        self.keys[:, i], self.updates[:, i], self.decays[:, i] = (
            key / key_size,
            update / size,
            decay,
        )
        self.scales[:, i] = (size * key_size.repeat_interleave(len(update) // len(key), 0))[:, 0]


def rows_of(cursors: Tensor, log_rows: Tensor | None) -> list[int]:
    rows = range(len(cursors)) if log_rows is None else log_rows.tolist()
    return [row if 0 <= row < len(cursors) else NO_ROW for row in rows]


def exponents_of(cursors: Tensor, row: int, layer: int, pool: Tensor) -> Tensor | None:
    """A view of them as `[heads, V]`, if the log splits its checkpoints."""
    if cursors.shape[1] == CURSOR_WORDS:
        return None
    return cursors[row, CURSOR_WORDS:].view(torch.uint8).view(-1, *pool.shape[1:3])[layer]


def committed_length(cursors: Tensor, row: int, capacity: int) -> int:
    return min(max(int(cursors[row, 0]), 0), capacity)


def begin_step(cursors: Tensor, row: int, layer: int, tokens: int, capacity: int) -> int:
    """Gives the index of the step's first entry, which is 0 if the log is first written back."""
    length, (cut, folded_layers) = committed_length(cursors, row, capacity), cursors[row, 1:3]
    cursors[row, 3] = tokens
    # The product wraps as the kernel's unsigned one does.
    if length == 0 or length + tokens <= capacity - int(cut) * capacity % 2**32 // MAX_ENTRIES:
        return length
    folded_layers.clamp_(min=layer + 1)
    return 0


def commit_log(cursors: Tensor, log_rows: Tensor | None, num_accepted: Tensor | None) -> None:
    starters: Counter[int] = Counter()
    for sequence, row in enumerate(rows_of(cursors, log_rows)):
        if row == NO_ROW:
            continue
        length, cut, folded_layers, pending = cursors[row, :CURSOR_WORDS].tolist()
        if pending <= 0:
            continue
        if length <= 0:
            length, cut = 0, CUTS[starters[sequence // WARP] % MAX_ENTRIES]
            starters[sequence // WARP] += 1
        elif folded_layers:
            length = cut = 0
        kept = pending if num_accepted is None else int(num_accepted[sequence].clamp(1, pending))
        cursors[row, :CURSOR_WORDS] = torch.tensor([length + kept, cut, 0, 0])


def drop_committed(entries: Sequence[Tensor], cursors: Tensor, row: int) -> None:
    """Empties a flushed row, and moves the entries of an uncommitted step to its front."""
    folded_layers, pending = cursors[row, 2:CURSOR_WORDS].tolist()
    first = 0 if folded_layers else committed_length(cursors, row, entries[0].shape[3])
    for array in entries:
        kept = array[:, row, :, first : first + pending].clone()
        array[:, row, :, : kept.shape[2]] = kept
    cursors[row, :3] = 0


def write_log_states(
    states: list[Tensor],
    keys: Tensor,
    updates: Tensor,
    scales: Tensor,
    decays: Tensor,
    cursors: Tensor,
    log_rows: Tensor | None,
    slots: Tensor | None,
    destinations: Tensor | None,
    rewind: Tensor | None,
    null_slot: int,
    rand_seed: Tensor | None = None,
    philox_rounds: int = 10,
) -> None:
    """`export_states` if there are `destinations`, and otherwise `flush_log`."""
    rounding = Rounding(rand_seed)
    rows, in_place = rows_of(cursors, log_rows), destinations is None
    sources = (torch.arange(len(rows)) if slots is None else slots).expand(len(states), -1)
    targets = sources if destinations is None else destinations.expand(len(states), -1)
    has_source, has_target = (is_slot(x.long(), states[0], null_slot) for x in (sources, targets))
    for sequence, row in enumerate(rows):
        if row == NO_ROW:
            continue
        left_out = 0 if rewind is None else max(int(rewind[sequence]), 0)
        for layer, pool in enumerate(states):
            length = 0 if layer < cursors[row, 2] else committed_length(cursors, row, keys.shape[3])
            source, target = int(sources[layer, sequence]), int(targets[layer, sequence])
            if not (has_source[layer, sequence] and has_target[layer, sequence]):
                continue
            exponents = exponents_of(cursors, row, layer, pool)
            is_split = exponents is not None and bool(exponents.any())
            if length > 0 or is_split if in_place else source != target:
                entries = Entries(*(x[layer, row] for x in (keys, updates, scales, decays)))
                checkpoint = planes.read(pool[source], exponents)
                state = rounding(entries.fold(checkpoint, length - left_out), pool.dtype)
                pool[target] = state if length >= left_out else torch.nan
                if in_place and exponents is not None:
                    exponents.zero_()
        if in_place and has_source[0, sequence]:
            drop_committed((keys, updates, scales, decays), cursors, row)


def fold_step(
    states: list[Tensor],
    keys: Tensor,
    updates: Tensor,
    scales: Tensor,
    decays: Tensor,
    slots: Tensor,
    last: Tensor,
    track_slots: Tensor | None,
    tracked: Tensor | None,
    null_slot: int,
) -> None:
    def write(destinations: Tensor | None, entries: Tensor) -> None:
        cursors = entries.new_zeros(keys.shape[1], CURSOR_WORDS)
        cursors[: len(entries), 0] = entries.clamp(max=keys.shape[3] - 1) + 1
        rows = torch.arange(len(entries), device=entries.device).where(entries >= 0, NO_ROW)
        log = keys, updates, scales, decays, cursors
        write_log_states(states, *log, rows, slots, destinations, None, null_slot)

    if tracked is not None:
        write(track_slots, tracked)
    write(None, last)
