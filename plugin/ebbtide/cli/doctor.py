"""`ebbtide doctor`: is the install sound on this machine?"""

import os
from collections.abc import Iterator
from importlib import metadata
from typing import Literal, NamedTuple

import torch
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

from ebbtide import __version__
from ebbtide.checks import kernels
from ebbtide.cli import output
from ebbtide.engines.common.engine import Engine
from ebbtide.engines.sglang.contract import SGLANG
from ebbtide.engines.vllm.versions import VLLM
from ebbtide.ops.library import ARCHITECTURES, has_float8, why_no_kernels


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
    task = progress.add_task("engines", total=len(kernels.NAMES) + 1)
    checks += _engine(VLLM, "vllm.general_plugins", "VLLM_PLUGINS")
    checks += _engine(SGLANG, "sglang.srt.plugins", "SGLANG_PLUGINS")
    usable = [device for device in devices if not why_no_kernels(device)]
    if usable or not devices:
        for name in kernels.NAMES:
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


def _engine(engine: Engine, group: str, allow_list: str) -> Iterator[Check]:
    label, plugin = engine.label, f"{engine.label} plugin"
    if not output.installed_version(engine.package):
        yield Check(label, "note", f"not installed; the `{engine.package}` extra brings it")
        return
    if problem := engine.why_unusable():
        yield Check(label, "failed", problem)
    else:
        yield Check(label, "ok", f"{engine.version()}, with every name that we rely on")

    if "ebbtide" not in metadata.entry_points(group=group).names:
        yield Check(plugin, "failed", "its entry point is missing; reinstall ebbtide")
    elif "ebbtide" not in os.environ.get(allow_list, "ebbtide").split(","):
        yield Check(plugin, "failed", f"{allow_list} is set and leaves ebbtide out")
    else:
        yield Check(plugin, "ok", "discovered; select it with the flag, or with EBBTIDE=1")


def _kernel(name: str, device: torch.device) -> Check:
    if name in kernels.ATTENTION and device.type == "cuda" and not has_float8(device.index):
        return Check(name, "note", "needs a GPU, and a build, of compute capability 8.9 or newer")
    try:
        error = kernels.error(name, device)
    except RuntimeError as failure:
        return Check(name, "failed", str(failure))
    detail = f"error against float64 is {error:.2f} of the limit, on {device}"
    return Check(name, "ok" if error <= 1 else "failed", detail)


def _render(report: output.Report) -> Table:
    table = output.table("check", "", "")
    for check in report["checks"]:
        status = check["status"]
        shown = "[yellow]note[/]" if status == "note" else output.verdict(status == "ok")
        table.add_row(check["name"], shown, escape(check["detail"]))
    return table
