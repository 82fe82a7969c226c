"""The kernels that each row of the start-up table should launch, and whether a profile has them."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ebbtide.engines.common.table import STATES_SPLIT, Part
from ebbtide.harness.reports import Report

# A profile's names lose their template arguments, but a kernel for split states gets this suffix.
SPLIT_SUFFIX = "<Split>"
_DEFERRED_STEP, _LOG = "ebbtide::(delta|mamba)::deferred_kernel", "ebbtide::log::"
_DELTA_STEP = ("ebbtide::delta::(step|deferred|recurrent|single_token)_kernel",)
# A prompt that is too short for the chunked kernel is recognised by the prefill's conv kernel.
_DELTA_PREFILL = ("ebbtide::delta::(chunk::chunk|conv)_kernel",)
# The key is the setting that switches a part. Each pattern must match a kernel in the profile.
KERNELS = {
    "gdn_decode": _DELTA_STEP,
    "kda_decode": _DELTA_STEP,
    "gdn_prefill": _DELTA_PREFILL,
    "kda_prefill": _DELTA_PREFILL,
    "mamba_decode": ("ebbtide::mamba::(?!prefill::)",),
    "mamba_prefill": ("ebbtide::mamba::prefill::scan_kernel",),
    "deferred_state": (f"{_DEFERRED_STEP}$", _LOG),
    "fp8_attention": ("ebbtide::attention::(decode|prefill)_kernel",),
}
_SPLIT_KERNELS = (_DEFERRED_STEP + SPLIT_SUFFIX, _LOG)


class Expectation(NamedTuple):
    """The start-up table gives a part to ebbtide, so a profile should show these kernels."""

    part: str
    kernels: Sequence[str]  # patterns, as in `KERNELS`
    # Why the profiled batches may all go to the engine's kernel. Absence is then no failure.
    unreached_reason: str = ""


class Observation(NamedTuple):
    """What an engine launched while it was profiled, and what its start-up table says."""

    launches: dict[str, int]  # by kernel name
    expectations: list[Expectation]
    notes: list[str]  # why ebbtide left a part to the engine


def from_table(parts: Iterable[Part], unreached: Mapping[str, str]) -> list[Expectation]:
    """One for each part that ebbtide serves. `unreached` maps a setting or a name to a reason."""
    return [
        Expectation(
            part.name,
            _SPLIT_KERNELS if part.detail.endswith(STATES_SPLIT) else KERNELS[part.switch],
            unreached.get(part.switch) or unreached.get(part.name, ""),
        )
        for part in parts
        if part.switch and not part.fallback_reason
    ]


def check(expectations: Iterable[Expectation], launches: Mapping[str, int]) -> dict[str, Report]:
    """Gives each part's status. A part must run if the batches reach it in any one worker."""
    checks = {}
    for expectation in sorted(
        expectations, key=lambda expectation: not expectation.unreached_reason
    ):
        found = [_matches(pattern, launches) for pattern in expectation.kernels]
        status = "ok" if all(found) else "unmeasured" if expectation.unreached_reason else "failed"
        kernels = sorted(name for names in found for name in names)
        absent = (x for x, names in zip(expectation.kernels, found, strict=True) if not names)
        detail = {
            "ok": ", ".join(kernels),
            "unmeasured": expectation.unreached_reason,
            "failed": f"the start-up table gives it to ebbtide, but no {' or '.join(absent)} ran",
        }[status]
        checks[expectation.part] = {"status": status, "detail": detail}
    return checks


def _matches(pattern: str, names: Collection[str]) -> list[str]:
    return [name for name in names if re.match(pattern, name)]
