"""The log of recent tokens, which lets a recurrent state be written once in several steps."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ebbtide.ops.library import register_reference
from ebbtide.reference import log as reference
from ebbtide.reference.log import CURSOR_WORDS, MAX_ENTRIES

register_reference("commit_log", reference.commit_log)
register_reference("write_log_states", reference.write_log_states)
register_reference("_fold_step", reference.fold_step)


class StateLog(NamedTuple):
    """Each sequence's tokens since its state was last written, in every layer of a model.

    The written state is the checkpoint. An entry advances it by one token:
    `S = S * decay + scale * update key'`.
    """

    keys: Tensor  # float16 [layers, rows, key_heads, capacity, K]
    updates: Tensor  # float16 [layers, rows, value_heads, capacity, V]
    scales: Tensor  # float32 [layers, rows, value_heads, capacity]
    decays: Tensor  # float32 [layers, rows, value_heads, capacity, 1 or K]
    # int32 [rows, 4]; zeros are an empty log. A split log adds a byte for each of its states' rows.
    cursors: Tensor

    @classmethod
    def allocate(
        cls,
        *,
        rows: int,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        layers: int = 1,
        capacity: int = MAX_ENTRIES,
        channel_decay: bool = False,
        split: bool = False,
        device: torch.device | str | None = None,
    ) -> "StateLog":
        """An empty log for `rows` sequences.

        Args:
            channel_decay: For KDA's gates.
            split: Keeps float32 checkpoints as two planes, of which a step reads one. From a
                sequence's first step until `flush_log`, only these ops can read its checkpoint.
        """
        if not 1 <= capacity <= MAX_ENTRIES:
            raise ValueError(f"ebbtide: capacity must be 1 to {MAX_ENTRIES}, got {capacity}")
        entries = (layers, rows, value_heads, capacity)
        exponent_words = layers * value_heads * value_dim // 4 if split else 0
        narrow, wide = torch.float16, torch.float32
        return cls(
            torch.empty((layers, rows, key_heads, capacity, key_dim), dtype=narrow, device=device),
            torch.empty((*entries, value_dim), dtype=narrow, device=device),
            torch.empty(entries, dtype=wide, device=device),
            torch.empty((*entries, key_dim if channel_decay else 1), dtype=wide, device=device),
            torch.zeros((rows, CURSOR_WORDS + exponent_words), dtype=torch.int32, device=device),
        )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)

    @property
    def lengths(self) -> Tensor:
        """A view of how many committed entries each row has."""
        return self.cursors[:, 0]

    def clear(self, row: int) -> None:
        """Forgets a row's entries, so that a new sequence can use it with a plain checkpoint."""
        self.cursors[row].zero_()


def commit_log(
    log: StateLog, *, log_rows: Tensor | None = None, num_accepted: Tensor | None = None
) -> None:
    """Ends a step, for all layers at once. A row that took no step stays as it is.

    Args:
        log_rows: int32 `[sequences]`. By default, every row.
        num_accepted: int32 `[sequences]`: how many of the step's tokens are accepted, which is at
            least one. By default, all.
    """
    torch.ops.ebbtide.commit_log.default(log.cursors, log_rows, num_accepted)


def flush_log(
    log: StateLog,
    states: Sequence[Tensor],
    *,
    log_rows: Tensor | None = None,
    slots: Tensor | None = None,
    null_slot: int = -1,
    rand_seed: Tensor | None = None,
    philox_rounds: int = 10,
) -> None:
    """Brings checkpoints up to the last committed token, and empties their logs.

    A split checkpoint becomes plain again. The entries of a step that hasn't been committed yet
    stay in the log.

    Args:
        states: Each layer's pool, `[pool_slots, value_heads, V, K]`.
        log_rows: int32 `[sequences]`; a negative one is skipped. By default, every row.
        slots: int32 `[sequences]` or `[layers, sequences]`. By default, sequence n uses slot n.
            A sequence must be padding in all layers or in none.
        rand_seed: One int64. Rounds 16-bit states stochastically, with `philox_rounds`.
    """
    torch.ops.ebbtide.write_log_states.default(
        list(states), *log, log_rows, slots, None, None, null_slot, rand_seed, philox_rounds
    )


def export_states(
    log: StateLog,
    states: Sequence[Tensor],
    destinations: Tensor,
    *,
    rewind: Tensor | None = None,
    log_rows: Tensor | None = None,
    slots: Tensor | None = None,
    null_slot: int = -1,
    rand_seed: Tensor | None = None,
    philox_rounds: int = 10,
) -> None:
    """Writes the states at a chosen token to other slots. Checkpoints and logs stay as they are.

    The other arguments are those of `flush_log`.

    Args:
        destinations: As `slots`. Padding, or the sequence's own slot, is skipped.
        rewind: int32 `[sequences]`: how many of the last committed tokens to leave out. The last
            commit's tokens can always be left out, until the next step or flush. A state from
            before the checkpoint is lost, and is written as NaN.
    """
    torch.ops.ebbtide.write_log_states.default(
        list(states),
        *log,
        log_rows,
        slots,
        destinations,
        rewind,
        null_slot,
        rand_seed,
        philox_rounds,
    )


def fold_step(
    log: StateLog,
    states: Sequence[Tensor],
    slots: Tensor,
    last: Tensor,
    tracks: tuple[Tensor, Tensor] | None = None,
    null_slot: int = -1,
) -> None:
    """A commit, an export and a flush in one launch, for a log that lasts one step, as in SGLang.

    Sequence n uses row n of the log. All tensors but the pools are int32 `[sequences]`.

    Args:
        last: The index in the step of the last accepted token. A negative one skips the sequence.
        tracks: Slots to export to, for the prefix cache, and the index of the token whose state
            each receives. A negative index exports nothing.
    """
    if log.cursors.shape[1] != CURSOR_WORDS:
        raise ValueError("ebbtide: a log that lasts one step can't be split")
    torch.ops.ebbtide._fold_step.default(
        list(states), *log[:-1], slots, last, *tracks or (None, None), null_slot
    )
