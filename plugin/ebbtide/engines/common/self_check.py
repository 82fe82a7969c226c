"""Checks the kernels before they serve on a GPU that the build's code was only compiled for."""

import logging
import subprocess
import sys
from functools import cache
from typing import Literal

import torch

from ebbtide.ops.library import has_warpgroup_mma, why_no_kernels

Family = Literal["delta", "mamba"]
MODULE = "ebbtide.checks.kernels"
SECONDS = 600  # the driver may have to compile PTX first


def why_not_on(device: torch.device, family: Family, logger: logging.Logger) -> str | None:
    """Why a family's steps can't serve on `device`. Only the code for sm_90a is taken on trust."""
    if (problem := why_no_kernels(device)) or device.type == "cpu":
        return problem
    index = torch.cuda.current_device() if device.index is None else device.index
    return None if has_warpgroup_mma(index) else why_wrong(f"cuda:{index}", family, logger)


@cache
def why_wrong(device: str, family: Family, logger: logging.Logger) -> str | None:
    """In another process, since a kernel that faults or hangs takes its CUDA context with it."""
    command = [sys.executable, "-m", MODULE, family, device]
    try:
        done = subprocess.run(command, capture_output=True, timeout=SECONDS)
        started, cause = done.stdout, _cause(done.stderr) or f"exit status {done.returncode}"
        if done.returncode == 0:
            logger.info("ebbtide: its %s kernels passed their check on %s", family, device)
            return None
    except subprocess.TimeoutExpired as timeout:
        started, cause = timeout.stdout or b"", f"no result in {SECONDS} s"
    kernel = (started.decode(errors="replace").splitlines() or ["its start"])[-1]
    problem = f"the check on this GPU failed at {kernel}: {cause}"
    logger.warning("ebbtide: %s. The engine's kernels run instead; see `ebbtide doctor`.", problem)
    return problem


def _cause(stderr: bytes) -> str:
    """torch follows a CUDA error with lines of advice."""
    lines = stderr.decode(errors="replace").strip().splitlines()
    errors = [line for line in lines if "Error: " in line]
    return (errors or lines or [""])[-1]
