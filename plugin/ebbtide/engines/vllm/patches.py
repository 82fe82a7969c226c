"""Every patch of vLLM, and the one gate that they are behind.

Two patches watch for an engine that selects ebbtide. All the others are attached only once such an
engine has passed the gate, in the process that made its config and in each that receives it.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from ebbtide.engines.common.settings import Settings, environment_switch
from ebbtide.engines.vllm import (
    api,
    logger,
    metrics,
    rounding,
    row_order,
    selection,
    short_prompts,
    startup,
    streaming,
    versions,
)
from ebbtide.engines.vllm.attention import choice, splits
from ebbtide.engines.vllm.layers import families
from ebbtide.engines.vllm.state_log import connectors, deferral, sharing, steps


class Patch(NamedTuple):
    target: str  # "module:function" or "module:Class.method", among the declared names
    hook: Callable[..., object]  # takes the target, and then the target's arguments
    always: bool = False  # attached in every vLLM process, to notice when ebbtide is selected
    # For a patch of the runner, which only workers import: whether a worker needs it.
    in_worker: Callable[[api.VllmConfig], object] | None = None


def table(release: versions.Release) -> list[Patch]:
    """A hook passes the call on unchanged for an engine that hasn't selected ebbtide."""
    core, scheduler = "vllm.v1.engine.core", "vllm.v1.core.sched.scheduler:Scheduler"
    runner = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
    return [
        Patch(
            "vllm.engine.arg_utils:EngineArgs.create_engine_config",
            _wrap_create_config,
            always=True,
        ),
        Patch("vllm.config.vllm:VllmConfig.__post_init__", _wrap_validate_config, always=True),
        Patch("vllm.config.vllm:VllmConfig.compile_factors", startup.wrap_compile_factors),
        Patch("vllm.config.mamba:MambaConfig.__post_init__", rounding.wrap_validate),
        Patch("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", _wrap_init_device),
        Patch(
            "vllm.model_executor.layers.attention.attention:Attention.__init__", choice.wrap_init
        ),
        Patch("vllm.model_executor.custom_op:PluggableLayer.__new__", families.wrap_new_layer),
        Patch(f"{core}:EngineCore._initialize_kv_caches", _wrap_initialize_caches),
        Patch(f"{core}:{release.planner}", deferral.wrap_plan_cache),
        Patch(
            "vllm.v1.engine.core_client:AsyncMPClient.get_supported_tasks_async",
            metrics.wrap_supported_tasks,
        ),
        Patch(f"{scheduler}.__init__", _wrap_new_scheduler),
        Patch(f"{scheduler}.add_request", short_prompts.wrap_add_request),
        Patch(f"{scheduler}.add_request", connectors.wrap_add_request),
        Patch(f"{scheduler}.schedule", short_prompts.wrap_schedule),
        Patch(f"{scheduler}._handle_stopped_request", streaming.wrap_stop),
        Patch(f"{scheduler}._update_request_as_session", streaming.wrap_next_input),
        Patch(f"{scheduler}.should_schedule", steps.wrap_should_schedule),
        Patch(
            f"{runner}.gather_batch_req_state",
            row_order.wrap_gather_batch,
            in_worker=versions.verified_drafts,
        ),
        Patch(
            "vllm.v1.attention.backends.short_conv_attn:"
            "PleShortConvAttentionMetadataBuilder.__init__",
            sharing.wrap_one_block_builder,
            in_worker=versions.verified_drafts,
        ),
        Patch(
            "vllm.v1.attention.backends.flash_attn:FlashAttentionMetadataBuilder.build",
            splits.wrap_build,
            in_worker=selection.is_selected,
        ),
        Patch(f"{runner}.sample", steps.wrap_sample, in_worker=selection.is_selected),
        Patch(f"{runner}.execute_model", steps.wrap_execute, in_worker=_has_pipeline),
    ]


def _has_pipeline(config: api.VllmConfig) -> bool:
    return config.parallel_config.pipeline_parallel_size > 1


def register() -> None:
    """Runs in every vLLM process, selected or not."""
    try:
        for patch in table(versions.installed()):
            if patch.always:
                _attach(patch)
        _offer_backend_name()
    except (ImportError, AttributeError) as error:
        problem = versions.VLLM.refusal_reason() or error
        if environment_switch():
            raise RuntimeError(f"ebbtide: {problem}") from error
        logger.warning("--attention-backend ebbtide is unavailable: %s", problem)


def open_gate(settings: Settings) -> None:
    if problem := versions.VLLM.refusal_reason(settings.allow_untested_engine):
        raise ValueError(f"ebbtide: {problem}")
    _attach_all()


class _Mark(selection.Mark):
    """Only a config that has passed the gate has one. Unpickling it patches that process too."""

    def __reduce__(self) -> tuple[Callable[[str], _Mark], tuple[str]]:
        return _receive_mark, (str(self),)


def _receive_mark(text: str) -> _Mark:
    _attach_all()
    return _Mark(text)


def _attach_all() -> None:
    for patch in table(versions.installed()):
        if not patch.in_worker:
            _attach(patch)


@functools.cache  # so that a patch is attached once
def _attach(patch: Patch) -> None:
    module, _, path = patch.target.partition(":")
    owner_name, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_name}")
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def patched(*args: object, **kwargs: object) -> object:
        return patch.hook(stock, *args, **kwargs)

    setattr(owner, name, patched)


def _wrap_create_config(
    stock: Callable[..., api.VllmConfig], arguments: api.EngineArgs, *args: object, **kwargs: object
) -> api.VllmConfig:
    """The gate comes first here, so that a refusal doesn't wait for a model's download."""
    if not selection.is_asked_for(arguments):
        selection.report_unselected(arguments)
        return stock(arguments, *args, **kwargs)
    open_gate(selection.read_settings(arguments.additional_config))
    with rounding.check_postponed():
        return stock(arguments, *args, **kwargs)


def _wrap_validate_config(stock: Callable[..., None], config: api.VllmConfig) -> None:
    if selection.needs_mark(config):
        settings = selection.read_settings(config.additional_config)
        open_gate(settings)
        selection.mark(config, settings, _Mark(selection.BUILD))
    stock(config)


def _wrap_init_device(stock: Callable[..., None], worker: api.WorkerWrapperBase) -> None:
    config = worker.vllm_config
    families.choose_layers(config)
    stock(worker)
    for patch in table(versions.installed()) if selection.is_selected(config) else ():
        if patch.in_worker and patch.in_worker(config):
            _attach(patch)


def _wrap_initialize_caches(
    stock: Callable[..., object], engine: api.EngineCore, config: api.VllmConfig
) -> object:
    if not selection.is_selected(config):
        return stock(engine, config)
    rounding.check(engine, config)
    if _has_pipeline(config):
        engine.model_executor.collective_rpc(startup.allow_a_stage_without_states)
    with deferral.planning(engine):
        return stock(engine, config)


def _wrap_new_scheduler(
    stock: Callable[..., None], scheduler: api.Scheduler, *args: object, **kwargs: object
) -> None:
    stock(scheduler, *args, **kwargs)
    if scheduler.has_mamba_layers and selection.is_selected(scheduler.vllm_config):
        from ebbtide.engines.vllm.cache_manager import SkippingCacheManager

        SkippingCacheManager.adopt(scheduler.kv_cache_manager)


def _offer_backend_name() -> None:
    backends = api.AttentionBackendEnum
    if selection.BACKEND_NAME not in backends.__members__:
        # No layer looks this path up, since the name is taken out of the config again.
        api.register_backend(selection.BACKEND_NAME, f"{__name__}.NoAttentionBackend")
        vars(backends[selection.BACKEND_NAME])["__reduce_ex__"] = lambda _: (_receive_backend, ())


def _receive_backend() -> object:
    """A spawned process unpickles its arguments before it loads plugins."""
    api.load_general_plugins()
    return api.AttentionBackendEnum[selection.BACKEND_NAME]
