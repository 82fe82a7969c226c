"""Hides the CUDA driver from child processes, so that a preview is the same on every machine."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def hidden() -> Iterator[None]:
    """vLLM's extensions link to libcuda, so they need some library by that name to load.

    Any library does for a process that binds symbols lazily and launches no kernel.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "libcuda.so.1").symlink_to(_c_library())
        Path(folder, "libnvidia-ml.so.1").touch()  # NVML then fails to load
        path = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
        with mock.patch.dict(os.environ, LD_LIBRARY_PATH=path, CUDA_VISIBLE_DEVICES=""):
            os.environ.pop("LD_BIND_NOW", None)
            yield


def _c_library() -> str:
    mappings = Path("/proc/self/maps").read_text().splitlines()
    mapped = (line.split(maxsplit=5)[-1] for line in mappings)
    return next(path for path in mapped if Path(path).name.startswith(("libc.so", "libc-2")))
