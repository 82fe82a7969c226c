"""Checks the kernels before they serve on a GPU that they were only compiled for."""

import logging
import subprocess
import sys
from functools import cache

import torch

from ebbtide.engines.common.layers import Kernels
from ebbtide.ops.library import has_warpgroup_mma, unsupported_device_reason

MODULE = "ebbtide.checks.kernels"
SECONDS = 600  # the driver may have to compile PTX first


def fallback_reason(device: torch.device, kernels: Kernels, logger: logging.Logger) -> str | None:
    """Why these steps can't serve on `device`. Only code that has been run goes unchecked."""
    if (problem := unsupported_device_reason(device)) or device.type == "cpu":
        return problem
    index = torch.cuda.current_device() if device.index is None else device.index
    return None if has_warpgroup_mma(index) else failure(f"cuda:{index}", kernels, logger)


@cache
def failure(device: str, kernels: Kernels, logger: logging.Logger) -> str | None:
    """Checks in another process, since a kernel that faults or hangs ruins its CUDA context."""
    command = [sys.executable, "-m", MODULE, kernels, device]
    try:
        done = subprocess.run(command, capture_output=True, timeout=SECONDS)
        started, cause = done.stdout, _cause(done.stderr) or f"exit status {done.returncode}"
        if done.returncode == 0:
            logger.info("ebbtide: its %s kernels passed their check on %s", kernels, device)
            return None
    except subprocess.TimeoutExpired as timeout:
        started, cause = timeout.stdout or b"", f"no result in {SECONDS} s"
    kernel = (started.decode(errors="replace").splitlines() or ["its start"])[-1]
    problem = f"the check on this GPU failed at {kernel}: {cause}"
    logger.warning("ebbtide: %s. The engine's kernels run instead; see `ebbtide doctor`.", problem)
    return problem


def _cause(stderr: bytes) -> str:
    """The last line that names an error, since torch prints advice after a CUDA error."""
    lines = stderr.decode(errors="replace").strip().splitlines()
    errors = [line for line in lines if "Error: " in line]
    return (errors or lines or [""])[-1]
