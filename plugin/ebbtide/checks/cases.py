"""Random arguments for the delta-rule ops, laid out in memory as an engine lays them out."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ebbtide.ops.log import MAX_ENTRIES, StateLog

Arguments = dict[str, Any]
NULL_SLOT = 0
PAGE_PADDING = 48  # bytes between a pool's slots


@dataclass(frozen=True)
class DeltaCase:
    """The defaults are a Qwen3.5 layer with few heads. Memory that nothing should read is NaN."""

    lengths: tuple[int, ...] = (1, 1)
    key_heads: int = 2
    group: int = 2
    key_dim: int = 128
    value_dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    state_dtype: torch.dtype = torch.float32
    decay: Literal["head", "channel", "bounded"] = "head"
    raw_gates: bool = True
    l2_norm: bool = True
    slot_columns: int = 0  # 0 updates in place; more is verify, with a slot per token
    interleaved: bool = False  # Qwen3-Next's projections, grouped by key head
    conv_width: int = 4
    conv_bias: bool = False
    conv_channels_first: bool = False
    gate: Literal["silu", "sigmoid"] = "silu"
    fp8: bool = False
    log_capacity: int = MAX_ENTRIES
    page_padding: int = PAGE_PADDING
    seed: int = 0

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.group

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def recurrent(self, device: torch.device | str) -> Arguments:
        """Keyword arguments of `recurrent_delta_rule`."""
        return _Draw(self, device).common

    def step(self, device: torch.device | str) -> Arguments:
        """Keyword arguments of `fused_delta_step`."""
        draw = _Draw(self, device)
        return draw.common | draw.fused()

    def deferred(self, device: torch.device | str) -> Arguments:
        """Keyword arguments of `deferred_delta_step`, with logs of various lengths."""
        draw = _Draw(self, device, slot_per_token=False)
        return draw.common | draw.fused() | draw.log()

    def empty_log(self, rows: int, device: torch.device | str, layers: int = 1) -> StateLog:
        return StateLog.allocate(
            layers=layers,
            rows=rows,
            key_heads=self.key_heads,
            value_heads=self.value_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            capacity=self.log_capacity,
            channel_decay=self.decay != "head",
            device=device,
        )


class _Draw:
    def __init__(
        self, case: DeltaCase, device: torch.device | str, slot_per_token: bool = True
    ) -> None:
        self.case, self.device, self.slot_per_token = case, device, slot_per_token
        self.generator = torch.Generator(device).manual_seed(case.seed)
        self.tokens = sum(case.lengths)
        routing = self.routing()
        self.conv_state, state = self.pools(routing["slots"])
        q, k, v, self.z = self.projections()
        self.common: Arguments = {"q": q, "k": k, "v": v, "state": state, **routing, **self.gates()}
        self.common |= {"l2_norm": case.l2_norm, "out": self.poisoned(v.shape, case.dtype)}

    def normal(self, *shape: int, dtype: torch.dtype | None = None, std: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device=self.device)
        return values.mul_(std).to(dtype or self.case.dtype)

    def poisoned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.full(shape, torch.nan, device=self.device).to(dtype)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=self.device).int()

    def routing(self) -> Arguments:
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
        """Conv and recurrent state, which share each page."""
        case, count = self.case, slots.numel()
        history = case.conv_width - 2 + max(case.slot_columns, 1)
        shape = (case.value_heads, case.value_dim, case.key_dim)
        conv_bytes = case.channels * history * case.dtype.itemsize
        state_bytes = torch.Size(shape).numel() * case.state_dtype.itemsize
        page = conv_bytes + state_bytes + case.page_padding
        pages = torch.full((count + 1, page), 0xFF, dtype=torch.uint8, device=self.device)

        conv = pages[:, :conv_bytes].view(case.dtype)
        if case.conv_channels_first:
            conv = conv.unflatten(1, (case.channels, history))
        else:
            conv = conv.unflatten(1, (history, case.channels)).mT
        state = pages[:, conv_bytes : conv_bytes + state_bytes].view(case.state_dtype)
        conv[1:].normal_(generator=self.generator)
        state[1:].normal_(std=0.5, generator=self.generator)
        return conv, state.unflatten(1, shape)

    def projections(self) -> list[Tensor]:
        """q, k, v and z as slices of one buffer."""
        case = self.case
        # Without the L2 norm, the recurrence is stable only for keys of about unit length.
        std = 1.0 if case.l2_norm else 0.5 * case.key_dim**-0.5
        sizes = [case.key_dim] * 2 + [case.group * case.value_dim] * 2
        row = self.normal(self.tokens, case.key_heads * sum(sizes), std=std)
        if case.interleaved:
            q, k, v, z = row.unflatten(1, (case.key_heads, -1)).split(sizes, 2)
            return [q, k, *(x.unflatten(2, (case.group, -1)) for x in (v, z))]
        q, k, v, z = row.split([case.key_heads * size for size in sizes], 1)
        return [x.unflatten(1, (-1, case.key_dim)) for x in (q, k)] + [
            x.unflatten(1, (-1, case.value_dim)) for x in (v, z)
        ]

    def gates(self) -> Arguments:
        case = self.case
        if case.interleaved:
            beta, g = self.normal(self.tokens, case.key_heads, 2, case.group).unbind(2)
        else:
            beta, g = self.normal(self.tokens, 2, case.value_heads).unbind(1)
        channels = () if case.decay == "head" else (case.key_dim,)
        if channels:
            g = self.normal(*g.shape, *channels)
        if not case.raw_gates:
            return {"g": -0.3 * g.float().abs(), "beta": beta.float().sigmoid()}
        return {
            "g": g,
            "beta": beta,
            "A_log": self.normal(case.value_heads, dtype=torch.float32) - 1,
            "dt_bias": self.normal(case.value_heads, *channels),
            "lower_bound": -5.0 if case.decay == "bounded" else None,
        }

    def fused(self) -> Arguments:
        case = self.case
        weight_dtype = case.dtype if case.decay == "head" else torch.float32
        std = 0.5 if case.l2_norm else 0.5 * case.key_dim**-0.5
        arguments: Arguments = {
            "conv_state": self.conv_state,
            "conv_weight": self.normal(case.channels, case.conv_width, dtype=weight_dtype, std=std),
            "conv_bias": self.normal(case.channels, std=std) if case.conv_bias else None,
            "z": self.z,
            "norm_weight": self.normal(case.value_dim),
            "gate": case.gate,
        }
        if case.fp8:
            arguments["out_scale"] = torch.tensor(0.01, device=self.device)
            arguments["out"] = self.poisoned(self.z.shape, torch.float8_e4m3fn)
        return arguments

    def log(self) -> Arguments:
        case, rows = self.case, len(self.case.lengths) + 1
        log = case.empty_log(rows, self.device)
        picks = 7 * torch.arange(rows, device=self.device) + case.seed
        log.cursors[:, 0], log.cursors[:, 1] = picks % (case.log_capacity + 1), picks % 3 > 0
        unused = torch.arange(case.log_capacity, device=self.device) >= log.lengths[:, None]
        ranges = ((-1, 1), (-1, 1), (0, 1), (0.7, 1))
        for entries, (low, high) in zip(log[:-1], ranges, strict=True):
            entries.uniform_(low, high, generator=self.generator)
            entries[0].transpose(1, 2)[unused] = torch.nan
        return {"log": log, "log_rows": self.shuffled(rows)[1:]}
