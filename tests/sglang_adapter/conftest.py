"""These run against the real package, which `make test-sglang` puts on the path."""

import importlib.abc
import importlib.machinery
import importlib.util
import logging
import sys
from unittest import mock

import pytest

COMPILED = ("sgl_kernel", "sgl_fa3")
collect_ignore_glob = [] if importlib.util.find_spec("sglang") else ["test_*.py"]


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For SGLang's compiled packages, which need another torch. No test calls into them."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in COMPILED:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        def member(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.MagicMock(name=name)

        module.__getattr__ = member


if not collect_ignore_glob:
    sys.meta_path.append(StandIns())


@pytest.fixture(autouse=True)
def _as_on_an_h100(monkeypatch):
    from sglang.srt.arg_groups import memory_hook
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import override_platform, reset_context

    load_plugins()
    monkeypatch.setattr(memory_hook, "get_device_memory_capacity", lambda *device: 81_559)
    facts = dict.fromkeys(("is_cuda", "is_sm90", "is_hopper_with_cuda_12_3"), True)
    with override_platform(**facts, device_capability=(9, 0)):
        yield
    reset_context()


@pytest.fixture
def log(caplog):
    """Our records. SGLang replaces the root logger's handlers, and caplog's with them."""
    logger = logging.getLogger("sglang.ebbtide")
    logger.addHandler(caplog.handler)
    with caplog.at_level("INFO", logger.name):
        yield caplog
    logger.removeHandler(caplog.handler)
