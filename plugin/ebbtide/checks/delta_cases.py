"""Random arguments for the delta-rule ops."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ebbtide.checks.draw import Arguments, Case, Draw


@dataclass(frozen=True, kw_only=True)
class DeltaCase(Case):
    """The defaults are a Qwen3.5 layer with few heads."""

    key_heads: int = 2
    key_dim: int = 128
    value_dim: int = 128
    decay: Literal["head", "channel", "bounded"] = "head"
    raw_gates: bool = True
    l2_norm: bool = True
    interleaved: bool = False  # Qwen3-Next's projections, grouped by key head
    gate: Literal["silu", "sigmoid"] = "silu"
    fp8: bool = False

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.group

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.value_dim, self.key_dim

    @property
    def channel_decay(self) -> bool:
        return self.decay != "head"

    def recurrent(self, device: torch.device | str) -> Arguments:
        """Keyword arguments of `recurrent_delta_rule`."""
        return _Draw(self, device).common

    def recurrent_with_terms(self, device: torch.device | str) -> Arguments:
        """`recurrent`, but with `scratch_updates` and its kin, and with the pool left as it is."""
        draw = _Draw(self, device)
        return draw.common | draw.terms()

    def prefill(self, device: torch.device | str) -> Arguments:
        """Keyword arguments of `prefill_delta_rule`. A slot table's column 1 takes checkpoints."""
        return _Draw(self, device).prefill()

    def normed_prefill(self, device: torch.device | str) -> Arguments:
        """The values of `prefill`, with the gated norm."""
        draw = _Draw(self, device)
        return draw.prefill() | draw.norm()

    def convolved_prefill(self, device: torch.device | str) -> Arguments:
        """The values of `prefill`, with the conv."""
        draw = _Draw(self, device)
        return draw.prefill() | draw.conv()

    def layer_prefill(self, device: torch.device | str) -> Arguments:
        """The values of `prefill`, with the conv and the gated norm."""
        draw = _Draw(self, device)
        return draw.prefill() | draw.fused()

    def step(self, device: torch.device | str) -> Arguments:
        """Keyword arguments of `fused_delta_step`."""
        draw = _Draw(self, device)
        return draw.common | draw.fused()

    def deferred(self, device: torch.device | str) -> Arguments:
        """Keyword arguments of `deferred_delta_step`, with logs of various lengths."""
        draw = _Draw(self, device, slot_per_token=False)
        return draw.common | draw.fused() | draw.log()


class _Draw(Draw):
    case: DeltaCase

    def __init__(
        self, case: DeltaCase, device: torch.device | str, slot_per_token: bool = True
    ) -> None:
        super().__init__(case, device, slot_per_token)
        routing = self.routing()
        self.conv_state, state = self.pools(routing["slots"])
        q, k, v, self.z = self.projections()
        self.common: Arguments = {"q": q, "k": k, "v": v, "state": state, **routing, **self.gates()}
        self.common |= {"l2_norm": case.l2_norm, "out": self.poisoned(v.shape, case.dtype)}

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

    def prefill(self) -> Arguments:
        return {
            name: x for name, x in self.common.items() if name != "num_accepted"
        } | self.prompts()

    def terms(self) -> Arguments:
        case, rows = self.case, len(self.case.lengths) + 1
        leading = (rows, max(case.lengths), case.value_heads)
        return {
            "update_state": False,
            "scratch_rows": self.shuffled(rows)[1:],
            "scratch_updates": self.poisoned((*leading, case.value_dim), torch.float32),
            "scratch_keys": self.poisoned((*leading, case.key_dim), torch.float32),
            "scratch_log_decays": self.poisoned(leading, torch.float32),
        }

    def prompts(self) -> Arguments:
        """Adds checkpoints. Every third sequence has no initial state, and NaN in its slot."""
        table, case = self.common["slots"], self.case
        if table.ndim == 1:
            return {}
        resumes = torch.arange(len(table), device=self.device) % 3 != 1
        self.common["state"][table[~resumes, 0]] = self.conv_state[table[~resumes, 0]] = torch.nan
        offsets = [(2 * length + case.seed) // 3 for length in case.lengths]
        return {
            "slots": table[:, 0],
            "has_initial_state": resumes,
            "checkpoint_offsets": table.new_tensor(offsets),
            "checkpoint_slots": table[:, 1],
        }

    def fused(self) -> Arguments:
        return self.conv() | self.norm()

    def conv(self) -> Arguments:
        case = self.case
        weight_dtype = case.dtype if case.decay == "head" else torch.float32
        std = 0.5 if case.l2_norm else 0.5 * case.key_dim**-0.5
        return {
            "conv_state": self.conv_state,
            "conv_weight": self.normal(case.channels, case.conv_width, dtype=weight_dtype, std=std),
            "conv_bias": self.normal(case.channels, std=std) if case.conv_bias else None,
        }

    def norm(self) -> Arguments:
        case = self.case
        arguments: Arguments = {
            "z": self.z,
            "norm_weight": self.normal(case.value_dim),
            "gate": case.gate,
        }
        if case.fp8:
            arguments["out_scale"] = torch.tensor(0.01, device=self.device)
            arguments["out"] = self.poisoned(self.z.shape, torch.float8_e4m3fn)
        return arguments
