"""`ebbtide doctor`: is the install sound on this machine?"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from importlib import metadata
from typing import Literal, NamedTuple

import torch
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

from ebbtide import (
    __version__,
    deferred_delta_step,
    deferred_mamba_step,
    fused_delta_step,
    recurrent_delta_rule,
    selective_state_update,
)
from ebbtide.adapters.engine import Engine
from ebbtide.checks import attention_oracle, oracle, prefill_oracle
from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.draw import Arguments
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.cli import output
from ebbtide.ops.library import ARCHITECTURES, has_float8, why_no_kernels
from ebbtide.sglang import contract as sglang_contract
from ebbtide.vllm import contract

_DECODE = DeltaCase(lengths=(1,), key_heads=16)
_VERIFY = replace(_DECODE, lengths=(4, 2, 4, 1), slot_columns=4)
_UNUSUAL = DeltaCase(lengths=(3, 5), group=3, key_dim=64, value_dim=32, dtype=torch.float16)
_MAMBA_DECODE = MambaCase(lengths=(1, 1, 1), group=12)
_MAMBA_VERIFY = replace(_MAMBA_DECODE, lengths=(4, 2, 4, 1), slot_columns=4)
_MAMBA_UNUSUAL = replace(_MAMBA_VERIFY, group=3, dim=64, dstate=256, state_dtype=torch.float16)
_KERNELS: dict[str, tuple[Callable[..., torch.Tensor], Callable[[torch.device], Arguments]]] = {
    "GDN decode": (fused_delta_step, _DECODE.step),
    "GDN verify": (fused_delta_step, _VERIFY.step),
    "GDN verify, FP8 out": (fused_delta_step, replace(_VERIFY, fp8=True).step),
    "KDA verify": (fused_delta_step, replace(_VERIFY, group=1, decay="bounded").step),
    "step, other shapes": (fused_delta_step, _UNUSUAL.step),
    "deferred decode": (deferred_delta_step, _DECODE.deferred),
    "deferred verify": (deferred_delta_step, _VERIFY.deferred),
    "deferred, other shapes": (deferred_delta_step, _UNUSUAL.deferred),
    "recurrence": (recurrent_delta_rule, DeltaCase(lengths=(40, 3)).recurrent),
    "recurrence, other shapes": (recurrent_delta_rule, _UNUSUAL.recurrent),
    "recurrence, storing terms": (recurrent_delta_rule, DeltaCase((4, 4)).recurrent_with_terms),
    "Mamba-2 decode": (selective_state_update, _MAMBA_DECODE.update),
    "Mamba-2 verify": (selective_state_update, _MAMBA_VERIFY.update),
    "Mamba-2, other shapes": (selective_state_update, _MAMBA_UNUSUAL.update),
    "Mamba-2 deferred decode": (deferred_mamba_step, _MAMBA_DECODE.deferred),
    "Mamba-2 deferred verify": (deferred_mamba_step, _MAMBA_VERIFY.deferred),
    "Mamba-2 deferred, other shapes": (deferred_mamba_step, _MAMBA_UNUSUAL.deferred),
}
_PROMPTS = DeltaCase(lengths=(150, 17))
_PREFILLS = {
    "GDN prefill": _PROMPTS.prefill,
    "KDA prefill": replace(_PROMPTS, decay="bounded").prefill,
    "prefill with the conv and the norm": replace(_PROMPTS, key_heads=12).layer_prefill,
    "the same for KDA": replace(_PROMPTS, decay="channel", group=1).layer_prefill,
    "the same for short prompts": DeltaCase(lengths=(5, 3)).layer_prefill,
}
_ATTENTION = {
    "attention decode and verify": AttentionCase(((1, 2000), (4, 17)), head_size=256),
    "attention prefill": AttentionCase(((150, 150), (20, 1500))),
}


class Check(NamedTuple):
    name: str
    status: Literal["ok", "note", "failed"]
    detail: str


def doctor(as_json: output.JsonOption = False) -> None:
    """Check the GPU, the build, the engine, and each kernel against its reference."""
    output.run(_examine, _render, as_json)


def _examine(progress: Progress) -> output.Report:
    checks = [
        Check("ebbtide", "ok", f"{__version__}, compiled for {', '.join(ARCHITECTURES)}"),
        Check("torch", "ok", torch.__version__),
    ]
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    checks += map(_gpu, devices)
    if not devices:
        checks.append(Check("GPU", "note", "none found, so the CPU implementation is checked"))
    kernels = (*_KERNELS, *_PREFILLS, *_ATTENTION)
    task = progress.add_task("engines", total=len(kernels) + 1)
    checks += _vllm()
    checks += _sglang()
    usable = [device for device in devices if not why_no_kernels(device)]
    if usable or not devices:
        for name in kernels:
            progress.update(task, description=name, advance=1)
            checks.append(_kernel(name, usable[0] if usable else torch.device("cpu")))
    passed = all(check.status != "failed" for check in checks)
    return {"passed": passed, "checks": [check._asdict() for check in checks]}


def _gpu(device: torch.device) -> Check:
    gpu = torch.cuda.get_device_properties(device)
    name = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}"
    if problem := why_no_kernels(device):
        return Check(f"GPU {device.index}", "failed", f"{name}: {problem}")
    return Check(f"GPU {device.index}", "ok", name)


def _vllm() -> Iterator[Check]:
    yield from _engine(contract.VLLM, contract.ALL_NAMES, "vllm.general_plugins", "VLLM_PLUGINS")


def _sglang() -> Iterator[Check]:
    names = [sglang_contract.NAMES]
    yield from _engine(sglang_contract.SGLANG, names, "sglang.srt.plugins", "SGLANG_PLUGINS")


def _engine(
    engine: Engine, names: Iterable[Mapping[str, str]], group: str, allow_list: str
) -> Iterator[Check]:
    label, plugin = engine.label, f"{engine.label} plugin"
    if not output.installed_version(engine.package):
        yield Check(label, "note", f"not installed; the `{engine.package}` extra brings it")
        return
    problem = next(filter(None, map(engine.why_missing, names)), None)
    if problem := problem or engine.why_untested():
        yield Check(label, "failed", problem)
    else:
        yield Check(label, "ok", f"{engine.version()}, with every name that we rely on")

    if "ebbtide" not in metadata.entry_points(group=group).names:
        yield Check(plugin, "failed", "its entry point is missing; reinstall ebbtide")
    elif "ebbtide" not in os.environ.get(allow_list, "ebbtide").split(","):
        yield Check(plugin, "failed", f"{allow_list} is set and leaves ebbtide out")
    else:
        yield Check(plugin, "ok", "discovered; select it with --attention-backend ebbtide")


def _kernel(name: str, device: torch.device) -> Check:
    if name in _ATTENTION and device.type == "cuda" and not has_float8(device.index):
        return Check(name, "note", "needs a GPU, and a build, of compute capability 8.9 or newer")
    try:
        error = _error(name, device)
    except RuntimeError as failure:
        return Check(name, "failed", str(failure))
    detail = f"error against float64 is {error:.2f} of the limit, on {device}"
    return Check(name, "ok" if error <= 1 else "failed", detail)


def _error(name: str, device: torch.device) -> float:
    if name in _ATTENTION:
        return attention_oracle.error(_ATTENTION[name].draw(device))
    if name in _PREFILLS:
        return prefill_oracle.error(_PREFILLS[name](device))
    op, draw = _KERNELS[name]
    return max(oracle.errors(op, draw(device)).values())


def _render(report: output.Report) -> Table:
    table = output.table("check", "", "")
    for check in report["checks"]:
        status = check["status"]
        shown = "[yellow]note[/]" if status == "note" else output.verdict(status == "ok")
        table.add_row(check["name"], shown, escape(check["detail"]))
    return table
