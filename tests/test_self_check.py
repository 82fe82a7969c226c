"""The check of the kernels at start-up, here on the ops' CPU code."""

import logging
import os
from unittest import mock

import pytest
import torch

from ebbtide.checks import kernels
from ebbtide.engines.common import self_check

LOGGER = logging.getLogger("engine")
# Each runs in the checking process, in place of the flush.
FAULTS = {
    "pass": "its error against float64 is",
    "raise RuntimeError('CUDA error: misaligned\\nSome advice')": "CUDA error: misaligned",
    "os._exit(7)": "exit status 7",
}


@pytest.fixture(autouse=True)
def _unchecked():
    self_check.failure.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("family", kernels.FAMILIES)
def test_sound_kernels_pass_once(family, caplog):
    caplog.set_level(logging.INFO)
    assert not any(self_check.failure("cpu", family, LOGGER) for _ in range(2))
    assert [record.levelname for record in caplog.records] == ["INFO"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_is_named_in_a_warning(fault, tmp_path, monkeypatch, caplog):
    script = f"import os, runpy, ebbtide\ndef flush(*a, **k): {fault}\nebbtide.flush_log = flush\n"
    (tmp_path / "faulty.py").write_text(
        f"{script}runpy.run_module({self_check.MODULE!r}, None, '__main__')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(self_check, "MODULE", "faulty")
    problem = self_check.failure("cpu", "mamba", LOGGER)
    assert "failed at Mamba-2 commit and flush" in problem
    assert FAULTS[fault] in problem
    assert [(x.levelname, problem in x.message) for x in caplog.records] == [("WARNING", True)]


@pytest.mark.parametrize(
    ("op", "name"), [("export_states", "commit and flush"), ("fold_step", "verify and fold")]
)
@pytest.mark.parametrize("family", ["", "KDA ", "Mamba-2 "])
def test_a_write_that_does_nothing_fails(family, op, name, monkeypatch):
    monkeypatch.setattr(kernels, op, lambda *a, **k: None)
    assert kernels.error(family + name, torch.device("cpu")) > 1


def test_a_hang_is_a_failure(monkeypatch):
    monkeypatch.setattr(self_check, "SECONDS", 0.01)
    assert "no result in" in self_check.failure("cpu", "delta", LOGGER)


@pytest.mark.parametrize("is_hoppers_own", [False, True])
def test_only_hoppers_own_code_is_trusted(is_hoppers_own):
    with mock.patch.multiple(
        self_check,
        unsupported_device_reason=lambda device: None,
        has_warpgroup_mma=lambda index: is_hoppers_own,
        failure=lambda device, *_: device,
    ):
        problem = self_check.fallback_reason(torch.device("cuda", 3), "delta", LOGGER)
    assert problem == (None if is_hoppers_own else "cuda:3")
