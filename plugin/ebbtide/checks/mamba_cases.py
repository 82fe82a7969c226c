"""Random arguments for the Mamba-2 ops."""

from dataclasses import dataclass

import torch

from ebbtide.checks.draw import Arguments, Case, Draw


@dataclass(frozen=True, kw_only=True)
class MambaCase(Case):
    """The defaults are a Nemotron-H layer with few heads."""

    groups: int = 2
    dim: int = 80
    dstate: int = 128
    conv_bias: bool = True

    @property
    def heads(self) -> int:
        return self.groups * self.group

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.dim, self.dstate

    def update(self, device: torch.device | str) -> Arguments:
        """Keyword arguments of `selective_state_update`, as vLLM passes them."""
        draw = _Draw(self, device, slot_per_token=True)
        common, routing = draw.common, draw.sequences
        arguments: Arguments = common | {
            "A": common["A"][:, None, None].expand(self.state_shape),
            "state_batch_indices": routing["slots"],
            "pad_slot_id": routing["null_slot"],
            "cu_seqlens": routing.get("cu_seqlens"),
        }
        for name in ("dt", "D", "dt_bias"):
            arguments[name] = common[name][..., None].expand(*common[name].shape, self.dim)
        if self.slot_columns:
            arguments["dst_state_batch_indices"] = routing["slots"]
            arguments["num_accepted_tokens"] = routing["num_accepted"]
        elif "cu_seqlens" not in routing and draw.tokens != len(self.lengths):
            for name in ("x", "dt", "B", "C", "out"):
                arguments[name] = arguments[name].unflatten(0, (len(self.lengths), self.lengths[0]))
        return arguments

    def deferred(self, device: torch.device | str) -> Arguments:
        """Keyword arguments of `deferred_mamba_step`, with logs of various lengths."""
        draw = _Draw(self, device, slot_per_token=False)
        conv = draw.conv()
        arrivals = draw.sequences["slots"].new_zeros(len(self.lengths) * self.groups)
        return draw.common | draw.sequences | conv | {"arrivals": arrivals} | draw.log()

    def prefill(self, device: torch.device | str) -> Arguments:
        """Keyword arguments of `prefill_mamba`, with the conv."""
        draw = _Draw(self, device, slot_per_token=False)
        sequences = {name: x for name, x in draw.sequences.items() if name != "num_accepted"}
        return draw.common | sequences | draw.conv()


class _Draw(Draw):
    def __init__(self, case: MambaCase, device: torch.device | str, slot_per_token: bool) -> None:
        super().__init__(case, device, slot_per_token)
        self.sequences = self.routing()
        self.conv_state, state = self.pools(self.sequences["slots"])
        sizes = [case.heads * case.dim, *[case.groups * case.dstate] * 2, case.heads]
        sizes.append(-sum(sizes) % 8)  # Pads the rows to the alignment that released models have.
        x, B, C, dt, _ = self.normal(self.tokens, sum(sizes)).split(sizes, 1)
        self.common: Arguments = {
            "state": state,
            "x": x.unflatten(1, (case.heads, case.dim)),
            "dt": dt,
            "A": -self.normal(case.heads, dtype=torch.float32).exp(),
            "B": B.unflatten(1, (case.groups, case.dstate)),
            "C": C.unflatten(1, (case.groups, case.dstate)),
            "D": self.normal(case.heads),
            "dt_bias": self.normal(case.heads) - 2,
            "dt_softplus": True,
            "out": self.poisoned((self.tokens, case.heads, case.dim), case.dtype),
        }

    def conv(self) -> Arguments:
        case = self.case
        return {
            "conv_state": self.conv_state,
            "conv_weight": self.normal(case.channels, case.conv_width, std=0.5),
            "conv_bias": self.normal(case.channels, std=0.5) if case.conv_bias else None,
        }
