"""Which tokens and state slots belong to each sequence of a ragged batch."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

NO_SLOT = -1

# A callback that stores states. It gets t, the sequences with a token t, and their states after it.
Keep = Callable[[int, Tensor, Tensor], None]


def is_slot(slots: Tensor, pool: Tensor, null_slot: int) -> Tensor:
    return (slots >= 0) & (slots < len(pool)) & (slots != null_slot)


class Batch:
    """The sequences that an op computes. Padding, empty and overlong ones only get an output.

    `needs_first_slot` treats a sequence as padding if its first slot is, since the conv uses that.
    """

    def __init__(
        self,
        tokens: int,
        pool: Tensor,
        slots: Tensor | None,
        cu_seqlens: Tensor | None,
        num_accepted: Tensor | None,
        null_slot: int,
        max_length: int,
        needs_first_slot: bool = False,
    ) -> None:
        if slots is None:
            slots = torch.arange(len(pool), device=pool.device)
        self.slot_per_token = slots.ndim == 2
        table = (slots if self.slot_per_token else slots[:, None]).long()
        table = table.where(is_slot(table, pool, null_slot), NO_SLOT)
        rows = torch.arange(len(table), device=pool.device)

        if cu_seqlens is None:
            bounds = torch.arange(len(table) + 1, device=pool.device) * tokens // max(len(table), 1)
        else:
            bounds = cu_seqlens.long().clamp(0, tokens)
        starts, lengths = bounds[:-1], bounds.diff().clamp(min=0)
        accepted = torch.ones_like(rows) if num_accepted is None else num_accepted.long()
        columns = accepted.clamp(1, table.shape[1]) - 1

        runs = (table[rows, columns] != NO_SLOT) & (lengths > 0) & (lengths <= max_length)
        if needs_first_slot:
            runs &= table[:, 0] != NO_SLOT
        self.rows, self.table, self.start_columns = rows[runs], table[runs], columns[runs]
        self.starts, self.lengths = starts[runs], lengths[runs]
        self.start_slots = table[rows, columns][runs]
        self._skipped = list(zip(starts[~runs].tolist(), lengths[~runs].tolist(), strict=True))
        self._max_length = max_length

    def steps(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yields t, the sequences that have a token t, and those tokens."""
        for t in range(max(self.lengths.tolist(), default=0)):
            active = (self.lengths > t).nonzero()[:, 0]
            yield t, active, self.starts[active] + t

    def write(self, out: Tensor, result: Tensor) -> None:
        """Copies each sequence's result: zeros for padding, NaN for one that is too long."""
        result = result.reshape(out.shape)
        for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True):
            out[start : start + length] = result[start : start + length].to(out.dtype)
        for start, length in self._skipped:
            out[start : start + length] = torch.nan if length > self._max_length else 0.0


class Prompts:
    """What prefill adds to a batch: the sequences that start from zeros, and checkpoints."""

    def __init__(
        self,
        batch: Batch,
        has_initial_state: Tensor | None,
        checkpoint_offsets: Tensor | None,
        checkpoint_slots: Tensor | None,
        null_slot: int,
    ) -> None:
        self.new_slots = batch.start_slots[:0]
        if has_initial_state is not None:
            self.new_slots = batch.start_slots[~has_initial_state[batch.rows]]
        self._rows, self._null_slot = batch.rows, null_slot
        self._offsets, self._slots = checkpoint_offsets, checkpoint_slots

    def keep_checkpoints(self, pool: Tensor, t: int, active: Tensor, states: Tensor) -> None:
        """With its pool, this is a `Keep`."""
        if self._offsets is not None and self._slots is not None:
            rows = self._rows[active]
            targets = self._slots[rows].long()
            due = (self._offsets[rows] == t + 1) & is_slot(targets, pool, self._null_slot)
            pool[targets[due]] = states[due].to(pool.dtype)
