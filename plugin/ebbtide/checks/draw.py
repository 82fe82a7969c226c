"""What the random cases of all recurrent layers share: sequences, pools and logs."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ebbtide.ops.log import MAX_ENTRIES, StateLog

Arguments = dict[str, Any]
NULL_SLOT = 0
PAGE_PADDING = 48  # bytes between a pool's slots


@dataclass(frozen=True)
class Case(ABC):
    """Describes an op's arguments, in an engine's layouts. Memory that no op should read is NaN."""

    lengths: tuple[int, ...] = (1, 1)
    _: KW_ONLY
    group: int = 2  # heads that share a key
    dtype: torch.dtype = torch.bfloat16
    state_dtype: torch.dtype = torch.float32
    slot_columns: int = 0  # 0 updates in place; more is verify, with a slot per token
    conv_width: int = 4
    conv_bias: bool = False
    conv_channels_first: bool = False
    log_capacity: int = MAX_ENTRIES
    split: bool = False  # whether the log splits its checkpoints, which are drawn plain
    page_padding: int = PAGE_PADDING
    seed: int = 0

    @property
    @abstractmethod
    def state_shape(self) -> tuple[int, int, int]:
        """Heads, value size and key size."""

    @property
    def channel_decay(self) -> bool:
        return False

    @property
    def channels(self) -> int:
        heads, value_dim, key_dim = self.state_shape
        return heads * value_dim + 2 * (heads // self.group) * key_dim

    def empty_log(self, rows: int, device: torch.device | str, layers: int = 1) -> StateLog:
        heads, value_dim, key_dim = self.state_shape
        return StateLog.allocate(
            layers=layers,
            rows=rows,
            key_heads=heads // self.group,
            value_heads=heads,
            key_dim=key_dim,
            value_dim=value_dim,
            capacity=self.log_capacity,
            channel_decay=self.channel_decay,
            split=self.split,
            device=device,
        )


class Draw:
    """Makes the random tensors of a case, from its seed."""

    def __init__(self, case: Case, device: torch.device | str, slot_per_token: bool) -> None:
        self.case, self.device, self.slot_per_token = case, device, slot_per_token
        self.generator = torch.Generator(device).manual_seed(case.seed)
        self.tokens = sum(case.lengths)

    def normal(self, *shape: int, dtype: torch.dtype | None = None, std: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device=self.device)
        return values.mul_(std).to(dtype or self.case.dtype)

    def poisoned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.full(shape, torch.nan, device=self.device).to(dtype)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=self.device).int()

    def routing(self) -> Arguments:
        """The arguments that map sequences to tokens and to shuffled slots."""
        sequences, columns = len(self.case.lengths), max(self.case.slot_columns, 1)
        slots = columns if self.slot_per_token else 1
        table = torch.zeros((sequences, slots + 1), dtype=torch.int32, device=self.device)
        table[:, :slots] = self.shuffled(sequences * slots).view(sequences, slots) + 1
        routing: Arguments = {"slots": table[:, 0], "null_slot": NULL_SLOT}
        if self.case.slot_columns:
            routing["num_accepted"] = (table[:, 0] + self.case.seed) % columns + 1
            if self.slot_per_token:
                routing["slots"] = table[:, :columns]
        if self.case.slot_columns or len(set(self.case.lengths)) > 1:
            routing["cu_seqlens"] = table.new_tensor([0, *itertools.accumulate(self.case.lengths)])
        return routing

    def pools(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The conv and recurrent pools, as strided views of the same pages, as in vLLM."""
        case, count = self.case, slots.numel()
        history = case.conv_width - 2 + max(case.slot_columns, 1)
        shape = case.state_shape
        conv_bytes = case.channels * history * case.dtype.itemsize
        state_bytes = torch.Size(shape).numel() * case.state_dtype.itemsize
        state_start = conv_bytes + -conv_bytes % 16
        page = state_start + state_bytes + case.page_padding
        pages = torch.full((count + 1, page), 0xFF, dtype=torch.uint8, device=self.device)

        conv = pages[:, :conv_bytes].view(case.dtype)
        if case.conv_channels_first:
            conv = conv.unflatten(1, (case.channels, history))
        else:
            conv = conv.unflatten(1, (history, case.channels)).mT
        state = pages[:, state_start : state_start + state_bytes].view(case.state_dtype)
        conv[1:].normal_(generator=self.generator)
        state[1:].normal_(std=0.5, generator=self.generator)
        return conv, state.unflatten(1, shape)

    def log(self) -> Arguments:
        case, rows = self.case, len(self.case.lengths) + 1
        log = case.empty_log(rows, self.device)
        picks = 7 * torch.arange(rows, device=self.device) + case.seed
        log.cursors[:, 0] = picks % (case.log_capacity + 1)
        log.cursors[:, 1] = picks % MAX_ENTRIES * (picks % 3 == 0)  # A third write back early.
        unused = torch.arange(case.log_capacity, device=self.device) >= log.lengths[:, None]
        ranges = ((-1, 1), (-1, 1), (0, 1), (0.7, 1))
        for entries, (low, high) in zip(log[:-1], ranges, strict=True):
            entries.uniform_(low, high, generator=self.generator)
            entries[0].transpose(1, 2)[unused] = torch.nan
        return {"log": log, "log_rows": self.shuffled(rows)[1:]}
