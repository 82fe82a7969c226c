"""The options with which parity starts vLLM."""

import pytest

from checkpoints import QWEN
from ebbtide.engines.vllm.selection import settings_of
from ebbtide.parity.in_vllm import _engine_arguments
from ebbtide.parity.records import Job


@pytest.mark.slow
@pytest.mark.parametrize("selected", [False, True])
@pytest.mark.parametrize("backend", [None, "TRITON_ATTN"])
def test_parity_keeps_the_users_attention_backend(backend, selected):
    options = [f"--attention-backend={backend}"] if backend else []
    config = _engine_arguments(Job(str(QWEN), [], 1, 16, options, selected)).create_engine_config()
    assert bool(settings_of(config)) == selected
    assert getattr(config.attention_config.backend, "name", None) == backend
