"""What Mamba-2's prefill should give, in float64.

It works in chunks, since the token-by-token reference is too slow for long prompts. Its limits are
those of `prefill_oracle`.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ebbtide.checks.draw import Arguments
from ebbtide.checks.oracle import with_defaults
from ebbtide.checks.prefill_oracle import error_in_tolerances
from ebbtide.ops.mamba import prefill_mamba
from ebbtide.reference.ssu import step_sizes

CHUNK = 128


def error(arguments: Arguments) -> float:
    """Runs the op, and gives the worse of its output's and its states' `error_in_tolerances`."""
    exact = expected_in_chunks(arguments)
    results = prefill_mamba(**arguments), arguments["state"][arguments["slots"]]
    return max(map(error_in_tolerances, results, exact))


def expected_in_chunks(arguments: Arguments) -> tuple[Tensor, Tensor]:
    """The outputs and each sequence's last state. Every sequence has to have an initial state."""
    a = with_defaults(prefill_mamba, arguments)
    states = a["state"][a["slots"]].double()
    out = torch.empty_like(a["x"], dtype=torch.float64)
    length = len(out) // len(states)
    starts = range(0, len(out) + 1, length) if a["cu_seqlens"] is None else a["cu_seqlens"].tolist()
    for state, slot, (start, end) in zip(states, a["slots"], pairwise(starts), strict=True):
        history = None
        if a["conv_state"] is not None:
            history = a["conv_state"][slot, :, : a["conv_weight"].shape[1] - 1].T.double()
        for first in range(start, end, CHUNK):
            tokens = slice(first, min(first + CHUNK, end))
            inputs = [a[name][tokens].double() for name in "xBC"]
            if history is not None:
                inputs = _convolved(inputs, history, a)
            out[tokens] = _advance(state, inputs, a["dt"][tokens].double(), a)
    return out, states


def _convolved(inputs: list[Tensor], history: Tensor, a: Arguments) -> list[Tensor]:
    """Updates `history` in place."""
    rows = torch.cat([history, torch.cat([x.flatten(1) for x in inputs], 1)])
    history[:] = rows[-len(history) :]
    sums = (rows.unfold(0, len(history) + 1, 1) * a["conv_weight"]).sum(2)
    results = F.silu(sums if a["conv_bias"] is None else sums + a["conv_bias"])
    parts = results.split([x[0].numel() for x in inputs], 1)
    return [part.reshape(x.shape) for part, x in zip(parts, inputs, strict=True)]


def _advance(state: Tensor, inputs: list[Tensor], dt: Tensor, a: Arguments) -> Tensor:
    """Updates `state` in place over a chunk, and gives its outputs."""
    x, B, C = (y.repeat_interleave(len(state) // y.shape[1], 1).transpose(0, 1) for y in inputs)
    sizes = step_sizes(dt, a["dt_bias"], a["dt_softplus"]).clamp(*a["dt_limit"]).T
    so_far = (sizes * a["A"][:, None]).clamp(min=-700).cumsum(1)
    weights = (so_far[:, :, None] - so_far[:, None]).exp().tril() * sizes[:, None]
    y = (C @ B.mT * weights) @ x + so_far.exp()[:, :, None] * (C @ state.mT)
    state.mul_(so_far[:, -1, None, None].exp()).baddbmm_(x.mT * weights[:, -1:], B)
    return (y if a["D"] is None else y + a["D"].view(len(state), 1, -1) * x).transpose(0, 1)
