"""What `ebbtide doctor` passes and fails."""

import json

import pytest
import torch
from typer.testing import CliRunner

from ebbtide.checks import kernels
from ebbtide.doctor import install
from ebbtide.engines.common.engine import Engine
from ebbtide.reference import delta
from ebbtide_entry.command import app

pytestmark = pytest.mark.slow  # doctor imports vLLM.


def doctor(*options):
    return CliRunner().invoke(app, ["doctor", *options], catch_exceptions=False)


def failures(*options, kernel_names=()):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "NAMES", kernel_names)
        result = doctor("--json", *options)
    assert result.exit_code == 1
    checks = json.loads(result.stdout)["checks"]
    return {check["name"]: check["detail"] for check in checks if check["status"] == "failed"}


@pytest.mark.parametrize("options", [["--cpu"], pytest.param([], marks=pytest.mark.gpu)], ids=str)
def test_a_sound_install_passes(options):
    result = doctor(*options)
    assert result.exit_code == 0
    assert "GDN verify" in result.stdout
    assert "Mamba-2 verify" in result.stdout
    assert ("on cpu" in result.stdout) == bool(options)


def test_a_machine_without_a_gpu_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "add --cpu" in failures()["GPU"]


def test_a_gpu_that_cannot_be_opened_fails(monkeypatch):
    def lost(device):
        raise RuntimeError("CUDA unknown error")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lost)
    assert failures()["GPU 0"] == "CUDA unknown error"


def test_a_wrong_kernel_fails(monkeypatch):
    recur = delta._recur
    monkeypatch.setattr(delta, "_recur", lambda *a: recur(*a) + (a[2].dtype == torch.float64))
    names = ("GDN decode", "recurrence", "Mamba-2 decode")
    assert failures("--cpu", kernel_names=names).keys() == {"GDN decode", "recurrence"}


def test_a_plugin_that_vllm_would_not_load_fails(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    assert failures("--cpu").keys() == {"vLLM plugin"}


def test_an_engine_that_cannot_be_imported_fails(monkeypatch):
    def broken(engine):
        raise OSError("libcudart.so.13 is missing")

    monkeypatch.setattr(Engine, "version", broken)
    assert "OSError: libcudart.so.13 is missing" in failures("--cpu")["vLLM"]


def test_split_states_are_checked_only_where_engines_use_them(monkeypatch):
    monkeypatch.setattr(kernels, "error", lambda name, device: 0.5)
    for is_hopper, status in ((True, "ok"), (False, "note")):
        monkeypatch.setattr(install, "has_warpgroup_mma", lambda index, answer=is_hopper: answer)
        assert install._check_kernel("split decode", torch.device("cuda", 0)).status == status
