"""Attaches to vLLM at a few points, each of which does nothing unless the flag was given."""

from typing import Any

from vllm.config import VllmConfig
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ebbtide.vllm import contract, deferral, rounding, selection, startup
from ebbtide.vllm.wrapping import precede, surround


def install() -> None:
    if selection.BACKEND_NAME in AttentionBackendEnum.__members__:
        return
    # No layer looks this path up, since the config hook takes the name out again.
    register_backend(selection.BACKEND_NAME, "ebbtide.vllm.NoAttentionBackend")
    _backend().__reduce_ex__ = lambda protocol: (_unpickle_backend, ())

    precede(VllmConfig, "__post_init__", selection.translate_flag)
    precede(WorkerWrapperBase, "init_device", lambda w: startup.choose_layers(w.vllm_config))
    precede(WorkerWrapperBase, "initialize_from_config", startup.finish)
    if not contract.VLLM.why_missing(contract.SCHEDULER_NAMES):
        from ebbtide.vllm import short_prompts

        precede(short_prompts.Scheduler, "add_request", short_prompts.note)
    if contract.VLLM.why_missing(contract.PLANNING_NAMES):
        return
    from vllm.v1.engine.core import EngineCore

    surround(EngineCore, "_initialize_kv_caches", deferral.planning)
    if contract.VLLM.why_missing(contract.ROUNDING_NAMES):
        return
    from vllm.engine.arg_utils import EngineArgs

    surround(EngineArgs, "create_engine_config", rounding.postponing_check)
    precede(EngineCore, "_initialize_kv_caches", rounding.check)


def _backend() -> Any:
    return AttentionBackendEnum[selection.BACKEND_NAME]


def _unpickle_backend() -> Any:
    """A spawned process unpickles its arguments before it loads plugins."""
    load_general_plugins()
    return _backend()
