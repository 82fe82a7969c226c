"""Runs an op beside its float64 reference and measures the difference."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from ebbtide.checks.draw import Arguments
from ebbtide.ops.log import StateLog
from ebbtide.reference import deferred, delta, mamba_prefill, ssu

# The arguments that an op may write into.
WRITTEN = (
    *("out", "state", "conv_state", "conv_scratch", "scratch", "intermediate_states_buffer"),
    *("scratch_updates", "scratch_keys", "scratch_log_decays"),
    *StateLog._fields,
)
REFERENCES: dict[str, Callable[..., None]] = {
    "recurrent_delta_rule": delta.recurrent_delta_rule,
    "prefill_delta_rule": delta.prefill_delta_rule,
    "fused_delta_step": delta.fused_delta_step,
    "deferred_delta_step": deferred.deferred_delta_step,
    "selective_state_update": ssu.selective_state_update,
    "deferred_mamba_step": deferred.deferred_mamba_step,
    "prefill_mamba": mamba_prefill.prefill_mamba,
}
# What fp32 arithmetic may add to the rounding of a result, as a share of its tensor's RMS.
ARITHMETIC_ERROR = 3e-5


def by_name(arguments: Arguments) -> Arguments:
    """The arguments, with a log replaced by its tensors."""
    others = {name: value for name, value in arguments.items() if name != "log"}
    return others | (arguments["log"]._asdict() if "log" in arguments else {})


def with_defaults(op: Callable[..., object], arguments: Arguments) -> Arguments:
    bound = inspect.signature(op).bind(**arguments)
    bound.apply_defaults()
    return bound.arguments


def expected(op: Callable[..., Tensor], arguments: Arguments) -> dict[str, Tensor]:
    """What `op` should leave in each tensor that it writes, in float64. Changes no argument."""
    given = by_name(with_defaults(op, arguments))
    wide: Arguments = {name: _widen(value) for name, value in given.items()}
    if "scale" in wide and wide["scale"] is None:
        wide["scale"] = wide["q"].shape[-1] ** -0.5
    if "gate" in wide:
        wide["sigmoid_gate"] = wide.pop("gate") == "sigmoid"
    if "dt_limit" in wide:
        wide["least_dt"], wide["most_dt"] = wide["dt_limit"]
    reference = REFERENCES[op.__name__]
    reference(*(wide[name] for name in inspect.signature(reference).parameters))
    return {name: wide[name] for name in WRITTEN if wide.get(name) is not None}


def error_in_tolerances(actual: Tensor, exact: Tensor, share: float = ARITHMETIC_ERROR) -> float:
    """The worst element's error, where 1 is one rounding to actual's dtype plus fp32 arithmetic."""
    if not actual.is_floating_point():
        return 0.0 if torch.equal(actual, exact) else torch.inf
    limits, actual = torch.finfo(actual.dtype), actual.double()
    if not torch.equal(actual.isnan(), exact.isnan()):
        return torch.inf
    known = ~exact.isnan()
    actual, exact = actual[known], exact[known]
    if not len(exact):
        return 0.0
    rounding = limits.eps / 2 * exact.abs().clamp(min=limits.smallest_normal)
    arithmetic = share * exact.square().mean().sqrt()
    return float(((actual - exact).abs() / (rounding + arithmetic)).max())


def relative_error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.double() - exact).norm() / exact.norm())


def errors(op: Callable[..., Tensor], arguments: Arguments) -> dict[str, float]:
    """Runs `op` and gives each written tensor's `error_in_tolerances`."""
    exact = expected(op, arguments)
    op(**arguments)
    return {name: error_in_tolerances(by_name(arguments)[name], exact[name]) for name in exact}


def _widen(value: object) -> object:
    if not isinstance(value, Tensor):
        return value
    return value.to(torch.float64 if value.is_floating_point() else value.dtype, copy=True)
