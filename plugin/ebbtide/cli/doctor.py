"""`ebbtide doctor`: is the install sound on this machine?"""

import os
from collections.abc import Iterator
from functools import partial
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
from ebbtide.harness.reports import Report, installed_version
from ebbtide.ops.library import ARCHITECTURES, has_float8, why_no_kernels

NO_GPU = "none found; check nvidia-smi and CUDA_VISIBLE_DEVICES, or add --cpu to check without one"


class Check(NamedTuple):
    name: str
    status: Literal["ok", "note", "failed"]
    detail: str


def doctor(cpu_only: bool, as_json: bool) -> None:
    output.run(partial(_examine, cpu_only), _render, as_json)


def _examine(cpu_only: bool, progress: Progress) -> Report:
    checks = [
        Check("ebbtide", "ok", f"{__version__}, compiled for {', '.join(ARCHITECTURES)}"),
        Check("torch", "ok", torch.__version__),
    ]
    if cpu_only:
        checks.append(Check("GPU", "note", "not checked, because of --cpu"))
        usable = [torch.device("cpu")]
    else:
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        found = {gpu: _gpu(gpu) for gpu in gpus}
        checks += found.values() or [Check("GPU", "failed", NO_GPU)]
        usable = [gpu for gpu, check in found.items() if check.status == "ok"]
    task = progress.add_task("engines", total=len(kernels.NAMES) + 1)
    checks += _engine(VLLM, "vllm.general_plugins", "VLLM_PLUGINS")
    checks += _engine(SGLANG, "sglang.srt.plugins", "SGLANG_PLUGINS")
    for name in kernels.NAMES if usable else ():
        progress.update(task, description=name, advance=1)
        checks.append(_kernel(name, usable[0]))
    passed = all(check.status != "failed" for check in checks)
    return {"passed": passed, "checks": [check._asdict() for check in checks]}


def _gpu(device: torch.device) -> Check:
    try:
        gpu = torch.cuda.get_device_properties(device)
    except (RuntimeError, AssertionError) as error:  # the driver lists it, but CUDA can't open it
        return Check(f"GPU {device.index}", "failed", str(error))
    name = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}"
    if problem := why_no_kernels(device):
        return Check(f"GPU {device.index}", "failed", f"{name}: {problem}")
    return Check(f"GPU {device.index}", "ok", name)


def _engine(engine: Engine, group: str, allow_list: str) -> Iterator[Check]:
    label, plugin = engine.label, f"{engine.label} plugin"
    if not installed_version(engine.package):
        yield Check(label, "note", f"not installed; the `{engine.package}` extra brings it")
        return
    try:
        problem = engine.why_unusable()
    except Exception as error:  # importing an engine can raise anything
        problem = f"it can't be imported: {type(error).__name__}: {error}"
    if problem:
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


def _render(report: Report) -> Table:
    table = output.table("check", "", "")
    for check in report["checks"]:
        status = check["status"]
        shown = "[yellow]note[/]" if status == "note" else output.verdict(status == "ok")
        table.add_row(check["name"], shown, escape(check["detail"]))
    return table
