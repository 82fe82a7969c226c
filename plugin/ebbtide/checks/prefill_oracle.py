"""What prefill should give, in float64, and how far the chunked kernel may be from it."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ebbtide.checks.draw import Arguments
from ebbtide.checks.oracle import with_defaults
from ebbtide.ops.delta import prefill_delta_rule
from ebbtide.reference import delta

CHUNK = 16
TOKENS_AT_ONCE = 256
# These limit the relative L2 error. The chunked kernel's seven roundings to bf16 add up to about
# 0.005, and a row that is the small difference of large terms can have several times that.
TENSOR_ERROR, ROW_ERROR = 0.008, 0.04
PEER_ERROR_RATIO = 1.2  # our error over flash-linear-attention's, at most

# It takes a state, the conv's results, the arguments and their tokens, and gives the outputs.
Advance = Callable[[Tensor, list[Tensor], Arguments, slice], Tensor]


def error_in_tolerances(actual: Tensor, exact: Tensor) -> float:
    """The worse of the whole tensor's error and its worst row's, where 1 is the limit."""
    if not torch.equal(actual.isnan(), exact.isnan()):
        return torch.inf
    errors, sizes = (x.nan_to_num().norm(dim=-1) for x in (actual.double() - exact, exact))
    if not sizes.any():
        return torch.inf if errors.any() else 0.0
    typical = sizes[sizes > 0].square().mean().sqrt()
    worst_row = (errors / sizes.clamp(min=typical)).max()
    return max(float(errors.norm() / sizes.norm()) / TENSOR_ERROR, float(worst_row) / ROW_ERROR)


def error(arguments: Arguments) -> float:
    """Runs the op, and gives the worse of its output's and its states' `error_in_tolerances`."""
    exact = expected_in_chunks(arguments)
    results = prefill_delta_rule(**arguments), arguments["state"][arguments["slots"]]
    return max(map(error_in_tolerances, results, exact))


def expected_in_chunks(arguments: Arguments) -> tuple[Tensor, Tensor]:
    """The outputs and each sequence's last state, in float64."""
    a = with_defaults(prefill_delta_rule, arguments)
    out, states = scan_prompts(a, "qkv", a["v"], TOKENS_AT_ONCE, _advance)
    if a["z"] is not None:
        norm = a["z"], a["norm_weight"], a["norm_eps"], a["gate"] == "sigmoid", a["out_scale"]
        out = delta.gated_norm(out, *norm)
    return out, states


def scan_prompts(
    a: Arguments, conv_inputs: str, like: Tensor, tokens_at_once: int, advance: Advance
) -> tuple[Tensor, Tensor]:
    """Runs any family's conv and recurrence, for outputs shaped as `like` and the last states.

    It takes many tokens at once, since the token-by-token reference is too slow for long prompts.
    Every sequence has to have an initial state.
    """
    states = a["state"][a["slots"]].double()
    out = torch.empty_like(like, dtype=torch.float64)
    length = len(out) // len(states)
    starts = range(0, len(out) + 1, length) if a["cu_seqlens"] is None else a["cu_seqlens"].tolist()
    for state, slot, (start, end) in zip(states, a["slots"], pairwise(starts), strict=True):
        history = None
        if a["conv_state"] is not None:
            history = a["conv_state"][slot, :, : a["conv_weight"].shape[1] - 1].T.double()
        for first in range(start, end, tokens_at_once):
            tokens = slice(first, min(first + tokens_at_once, end))
            inputs = [a[name][tokens].double() for name in conv_inputs]
            if history is not None:
                inputs = _convolved(inputs, history, a)
            out[tokens] = advance(state, inputs, a, tokens).reshape(out[tokens].shape)
    return out, states


def _convolved(inputs: list[Tensor], history: Tensor, a: Arguments) -> list[Tensor]:
    """Updates `history` in place."""
    rows = torch.cat([history, torch.cat([x.flatten(1) for x in inputs], 1)])
    history[:] = rows[-len(history) :]
    sums = (rows.unfold(0, len(history) + 1, 1) * a["conv_weight"]).sum(2)
    results = F.silu(sums if a["conv_bias"] is None else sums + a["conv_bias"])
    parts = results.split([x[0].numel() for x in inputs], 1)
    return [part.reshape(x.shape) for part, x in zip(parts, inputs, strict=True)]


def _advance(state: Tensor, qkv: list[Tensor], a: Arguments, tokens: slice) -> Tensor:
    """Updates `state` in place over `tokens` by the chunked delta rule, and gives their outputs."""
    gates = (a[name][tokens].double() for name in ("g", "beta"))
    q, k, v, g, beta = delta.widen_and_ungroup(*qkv, *gates)
    decay, beta = delta.gates(g, beta, a["A_log"], a["dt_bias"], a["lower_bound"], a["beta_scale"])
    scale = q.shape[-1] ** -0.5 if a["scale"] is None else a["scale"]
    q, k = delta.for_value_heads(q, k, v.shape[1], scale, a["l2_norm"])
    count, log_decay = len(q), decay.log().clamp(min=-700)
    q, k, v, log_decay, beta = map(_in_chunks, (q, k, v, log_decay, beta))

    so_far = log_decay.cumsum(2)
    decayed_keys = (so_far[:, :, :, None] - so_far[:, :, None]).clamp(max=0).exp() * k[:, :, None]
    overlaps, scores = (torch.einsum("nhtc,nhtsc->nhts", x, decayed_keys).tril() for x in (k, q))
    solve = torch.linalg.solve_triangular(
        beta * overlaps, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    q, k, kept = q * so_far.exp(), k * so_far.exp(), so_far[:, :, -1:].exp()
    outputs = []
    for n in range(len(q)):
        updates = solve[n] @ (v[n] - k[n] @ state.mT)
        outputs.append(q[n] @ state.mT + scores[n] @ updates)
        state.mul_(kept[n]).baddbmm_(updates.mT, decayed_keys[n, :, -1])
    return torch.cat(outputs, 1).transpose(0, 1)[:count]


def _in_chunks(x: Tensor) -> Tensor:
    """From `[tokens, heads, channels]` to `[chunks, heads, CHUNK, channels]`."""
    return F.pad(x, (0, 0, 0, 0, 0, -len(x) % CHUNK)).unflatten(0, (-1, CHUNK)).transpose(1, 2)
