"""The kernels that each row of the start-up table promises, and whether a profile shows them."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ebbtide.engines.common.table import Part
from ebbtide.harness.reports import Report
from ebbtide.ops.attention import max_decode_tokens

_DELTA_STEP = ("ebbtide::delta::(step|deferred|recurrent|single_token)_kernel",)
# The prompt's conv stands for a prefill that is too short for chunks.
_DELTA_PREFILL = ("ebbtide::delta::(chunk::chunk|conv)_kernel",)
# By a part's setting. Each pattern must match a kernel's name.
KERNELS = {
    "gdn_decode": _DELTA_STEP,
    "kda_decode": _DELTA_STEP,
    "gdn_prefill": _DELTA_PREFILL,
    "kda_prefill": _DELTA_PREFILL,
    "mamba_decode": ("ebbtide::mamba::",),
    "deferred_state": ("ebbtide::(delta|mamba)::deferred_kernel", "ebbtide::log::"),
    "fp8_attention": ("ebbtide::attention::(decode|prefill)_kernel",),
}


class Promise(NamedTuple):
    part: str
    kernels: Sequence[str]  # patterns, as in `KERNELS`
    why_unreached: str = ""  # why the profiled batches may all be the engine's, as its row says


class Observation(NamedTuple):
    """Of a profiled stretch of an engine's work."""

    launches: dict[str, int]  # by kernel name
    promises: list[Promise]
    notes: list[str]  # why ebbtide left a part to the engine


def of_table(parts: Iterable[Part], unreached: Mapping[str, str]) -> list[Promise]:
    """`unreached` has reasons by a part's setting, or by its name."""
    return [
        Promise(
            part.name,
            KERNELS[part.switch],
            unreached.get(part.switch) or unreached.get(part.name, ""),
        )
        for part in parts
        if part.switch and not part.why_not_ours
    ]


def why_no_decode_attention(step_tokens: int, group: int) -> str:
    """Where short prefills stay with the engine, only the decode kernel is sure to run."""
    if step_tokens <= max_decode_tokens(group):
        return ""
    return f"a step of {step_tokens} tokens counts as a short prefill, with {group} heads a group"


def check(promises: Iterable[Promise], launches: Mapping[str, int]) -> dict[str, Report]:
    """By part. Where workers promise the same part, one that was reached decides."""
    checks = {}
    for promise in sorted(promises, key=lambda promise: not promise.why_unreached):
        found = [_matches(pattern, launches) for pattern in promise.kernels]
        status = "ok" if all(found) else "unmeasured" if promise.why_unreached else "failed"
        kernels = sorted(name for names in found for name in names)
        absent = (x for x, names in zip(promise.kernels, found, strict=True) if not names)
        detail = {
            "ok": ", ".join(kernels),
            "unmeasured": promise.why_unreached,
            "failed": f"the start-up table gives it to ebbtide, but no {' or '.join(absent)} ran",
        }[status]
        checks[promise.part] = {"status": status, "detail": detail}
    return checks


def _matches(pattern: str, names: Collection[str]) -> list[str]:
    return [name for name in names if re.match(pattern, name)]
