"""What Mamba-2's prefill should give, in float64. Its limits are those of `prefill_oracle`."""

from torch import Tensor

from ebbtide.checks.draw import Arguments
from ebbtide.checks.oracle import with_defaults
from ebbtide.checks.prefill_oracle import error_in_tolerances, scan_prompts
from ebbtide.ops.mamba import prefill_mamba
from ebbtide.reference.ssu import step_sizes

CHUNK = 128


def error(arguments: Arguments) -> float:
    """Runs the op, and gives the worse of its output's and its states' `error_in_tolerances`."""
    exact = expected_in_chunks(arguments)
    results = prefill_mamba(**arguments), arguments["state"][arguments["slots"]]
    return max(map(error_in_tolerances, results, exact))


def expected_in_chunks(arguments: Arguments) -> tuple[Tensor, Tensor]:
    """The outputs and each sequence's last state."""
    a = with_defaults(prefill_mamba, arguments)
    return scan_prompts(a, "xBC", a["x"], CHUNK, _advance)


def _advance(state: Tensor, inputs: list[Tensor], a: Arguments, tokens: slice) -> Tensor:
    """Updates `state` in place over a chunk, and gives its outputs."""
    dt = a["dt"][tokens].double()
    x, B, C = (y.repeat_interleave(len(state) // y.shape[1], 1).transpose(0, 1) for y in inputs)
    sizes = step_sizes(dt, a["dt_bias"], a["dt_softplus"]).clamp(*a["dt_limit"]).T
    so_far = (sizes * a["A"][:, None]).clamp(min=-700).cumsum(1)
    weights = (so_far[:, :, None] - so_far[:, None]).exp().tril() * sizes[:, None]
    y = (C @ B.mT * weights) @ x + so_far.exp()[:, :, None] * (C @ state.mT)
    state.mul_(so_far[:, -1, None, None].exp()).baddbmm_(x.mT * weights[:, -1:], B)
    return (y if a["D"] is None else y + a["D"].view(len(state), 1, -1) * x).transpose(0, 1)
