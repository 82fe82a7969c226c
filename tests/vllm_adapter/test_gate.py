"""Which versions of vLLM start with ebbtide, and what the others are told."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import vllm
from engine_configs import FLAG, make_config
from vllm.config import AttentionConfig, VllmConfig

from ebbtide.engines.common import engine
from ebbtide.engines.vllm import patches, versions
from ebbtide.engines.vllm.selection import settings_of
from ebbtide.engines.vllm.versions import VLLM

pytestmark = pytest.mark.slow  # each version is checked against all of vLLM's source

ROOT = Path(__file__).parents[2]
ALLOWED = {"additional_config": {"ebbtide": {"allow_untested_engine": True}}}
REMEDY = re.escape(f"Run `pip install vllm=={VLLM.tested[-1]}`, or start without ebbtide")


@pytest.fixture
def pose_as(monkeypatch):
    """Gives this vLLM another version, and perhaps a source in which a name was changed."""
    make_config()
    release, read = versions.installed(), Path.read_bytes
    monkeypatch.setattr(versions, "release_of", lambda version: release)

    def pose(version, renamed=None):
        monkeypatch.setattr(vllm, "__version__", version)
        if renamed:
            word = re.compile(rf"\b{renamed}\b".encode())
            monkeypatch.setattr(Path, "read_bytes", lambda file: word.sub(b"other", read(file)))

    yield pose
    engine._missing_names.cache_clear()


def test_the_installed_vllm_passes():
    assert VLLM.refusal_reason() is None


def test_the_extra_the_makefile_and_the_adapter_agree_on_the_two_releases():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [f"vllm{VLLM.supported}"]
    previous, newest = versions.RELEASES
    assert [version.rpartition(".")[0] for version in VLLM.tested] == [previous, newest]
    assert all(map(VLLM.supports, VLLM.tested))
    assert f'"vllm=={previous}.*"' in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("version", ["0.35.2", "0.36.1", "0.36.0+cu130", "0.36.0.post1"])
def test_a_patch_release_starts_where_the_contract_holds(version, pose_as):
    pose_as(version)
    assert settings_of(make_config(**FLAG))


@pytest.mark.parametrize("version", ["0.34.0", "0.37.0", "0.37.0rc1", "0.36.1rc1.dev9+g12", "dev"])
def test_any_other_version_is_refused_unless_allowed(version, pose_as, monkeypatch):
    pose_as(version)
    refusal = f"vLLM {re.escape(version)} is untested.*{REMEDY}.*set allow_untested_engine"
    with pytest.raises(ValueError, match=refusal):
        make_config(**FLAG)
    with pytest.raises(ValueError, match=refusal):
        VllmConfig(attention_config=AttentionConfig(backend="ebbtide"))
    assert settings_of(make_config()) is None
    assert settings_of(make_config(**FLAG, **ALLOWED))
    monkeypatch.setenv("EBBTIDE", "1")
    with pytest.raises(ValueError, match=refusal):
        make_config()


@pytest.mark.parametrize("version", ["0.36.7", "0.37.0"])
@pytest.mark.parametrize(
    "name", ["dynamic_sd_lookup", "MambaBase", "_forward_core", "replayssm", "NULL_BLOCK_ID"]
)
def test_a_renamed_name_is_refused_whatever_is_allowed(name, version, pose_as):
    pose_as(version, renamed=name)
    with pytest.raises(ValueError, match=rf"lacks vllm\S*\b{name}\b.*{REMEDY}$"):
        make_config(**FLAG, **ALLOWED)
    assert settings_of(make_config()) is None


def test_a_vllm_that_cannot_be_watched_starts_only_without_ebbtide(pose_as, monkeypatch, log):
    pose_as("0.99.0", renamed="create_engine_config")
    monkeypatch.delattr("vllm.engine.arg_utils.EngineArgs.create_engine_config")
    monkeypatch.setattr(patches, "_attach", patches._attach.__wrapped__)
    patches.register()
    assert re.search(f"unavailable: .*EngineArgs.create_engine_config.*{REMEDY}", log[-1])
    monkeypatch.setenv("EBBTIDE", "1")
    with pytest.raises(RuntimeError, match=REMEDY):
        patches.register()


def test_a_copy_of_the_marks_text_opens_no_gate(pose_as, log):
    copied = json.loads(json.dumps(make_config(**FLAG).additional_config))
    pose_as("0.99.0")
    assert settings_of(make_config(additional_config=copied)) is None
    assert "ebbtide has settings but is off" in log[-1]
