"""Every patch of SGLang, and the one gate that they are behind.

Two hooks on the resolution of SGLang's arguments watch for a server that selects ebbtide. Once it
has passed the gate, each process that receives those arguments is hooked to learn its role, and a
scheduler then gets the table of patches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from ebbtide.engines.common.settings import Settings, environment_settings
from ebbtide.engines.common.unselected import report_unused_settings
from ebbtide.engines.sglang import api, logger, selection
from ebbtide.engines.sglang.attention.options import wrap_choose_backend
from ebbtide.engines.sglang.versions import SGLANG

FIRST_STEP = "validate_removed_options"
ATTENTION_STEP = "handle_attention_backend_compatibility"
PUBLISH = "sglang.srt.runtime_context:publish"

_registered: set[str] = set()


class Patch(NamedTuple):
    target: str  # "module:function" or "module:Class.method", among the declared names
    hook: Callable[..., object]  # takes the target, and then the target's arguments


def table() -> list[Patch]:
    """A scheduler's patches. Their modules import SGLang's layers, which no other process needs."""
    from ebbtide.engines.sglang import (
        budget,
        ngram,
        prefill_graph,
        retraction,
        startup,
        tracking,
        wide_slots,
    )
    from ebbtide.engines.sglang.attention import choice
    from ebbtide.engines.sglang.layers import delta_choice, mamba, mamba_mixer, mamba_prefill
    from ebbtide.engines.sglang.state_log import hooks

    attention, ops = "sglang.srt.layers.attention", "sglang.kernels.ops.mamba"
    setup = "sglang.srt.model_executor.model_runner_components.attention_backend_setup"
    registry, ssu = f"{attention}.attention_registry", f"{ops}.triton_ops.ssu_dispatch"
    mamba_backend = f"{attention}.hybrid_linear_attn_backend:Mamba2AttnBackend"
    commit = f"{ops}.mamba_state_scatter_triton:scatter_mamba_states_after_mtp_verify"
    flash_backend = f"{attention}.flashattention_backend:FlashAttentionBackend"
    ngram_worker = "sglang.srt.speculative.ngram_worker:NGRAMWorker"
    runner, cache = "sglang.srt.model_executor.model_runner:ModelRunner", "sglang.srt.mem_cache"
    precompile = f"{runner}.maybe_precompile_model_kernels_after_loading"
    radix_states = f"{cache}.unified_cache.components.mamba:MambaComponent"
    pool = f"{cache}.memory_pool:MambaPool"
    results = "sglang.srt.managers.scheduler_components.batch_result_processor"
    decode_result = f"{results}:SchedulerBatchResultProcessor.process_batch_result_decode"
    update_batch = "sglang.srt.managers.scheduler:Scheduler.update_running_batch"
    return [
        Patch(f"{setup}:build_attention_backends", startup.wrap_build_backends),
        Patch(f"{registry}:attn_backend_wrapper", startup.wrap_hybrid_backend),
        Patch(f"{registry}:_create_linear_attention_backend", delta_choice.wrap_create_backend),
        Patch(f"{ssu}:TritonSSUBackend.__call__", mamba.wrap_update),
        Patch(f"{ssu}:FlashInferSSUBackend.__call__", mamba.wrap_update),
        Patch(f"{mamba_backend}.forward", mamba_mixer.wrap_forward),
        Patch(f"{mamba_backend}.init_forward_metadata", mamba_prefill.wrap_init_metadata),
        Patch(precompile, mamba_prefill.wrap_precompile),
        Patch(f"{runner}.init_kv_cache_configurator", budget.wrap_init_configurator),
        Patch(f"{runner}._maybe_execute_deferred_mamba_cow_and_clear", hooks.wrap_prepare_slots),
        Patch(f"{runner}.get_cuda_graph_layers", prefill_graph.wrap_graph_layers),
        Patch(commit, hooks.wrap_commit),
        Patch(f"{cache}.kv.state_storage:StateStorage.reset_request_rows", hooks.wrap_reset_rows),
        Patch(f"{radix_states}.prepare_for_caching_req", hooks.wrap_cache_request),
        Patch(f"{cache}.common:backup_kv_cache", hooks.wrap_back_up),
        Patch(f"{pool}.clear_slots", wide_slots.wrap_slot_operation),
        Patch(f"{pool}._copy_temporal_slots", wide_slots.wrap_slot_operation),
        Patch(update_batch, retraction.wrap_update_batch),
        Patch(decode_result, tracking.wrap_decode_result),
        Patch(f"{flash_backend}.__init__", choice.wrap_init),
        Patch(f"{ngram_worker}.init_attention_backends", ngram.wrap_start),
    ]


@cache
def register() -> None:
    """Runs in every SGLang process, selected or not."""
    api.register_resolution_hook(FIRST_STEP)(_wrap_first_step)
    api.register_resolution_hook(ATTENTION_STEP)(wrap_choose_backend)
    api.add_attention_backend_choices([selection.BACKEND_NAME])


def open_gate(settings: Settings, named_kernels: dict[str, str]) -> selection.Mark:
    if problem := SGLANG.refusal_reason(settings.allow_untested_engine):
        raise ValueError(f"ebbtide: {problem}")
    return _receive_mark(settings, named_kernels)


class _Mark(selection.Mark):
    """Unpickling it hooks that process too, even one that loads no plugins."""

    def __reduce__(self) -> tuple[Callable[..., _Mark], tuple[object, ...]]:
        return _receive_mark, (self.settings, self.named_kernels)


def _receive_mark(settings: Settings, named_kernels: dict[str, str]) -> _Mark:
    attach([Patch(PUBLISH, _wrap_publish)])
    return _Mark(settings, named_kernels)


def attach(patches: Iterable[Patch]) -> None:
    """Attaches each patch once, through SGLang's registry, which only logs one that fails."""
    registry = api.HookRegistry
    hooks = {patch.target.replace(":", "."): patch.hook for patch in patches}
    for target in sorted(hooks.keys() - _registered):
        _registered.add(target)
        # The registry skips a target that it has already patched for another plugin. So the target
        # is made to look unpatched, and that plugin's hooks are set aside while ours is applied.
        earlier = registry._hooks.pop(target, []) if target in registry._patched else []
        registry._patched.discard(target)
        source = api.HookSource("ebbtide", "ebbtide")
        registry.register(target, hooks[target], api.HookType.AROUND, source=source)
        registry.apply_hooks()
        registry._hooks[target][:0] = earlier
    if failed := sorted(hooks.keys() - registry._patched):
        raise RuntimeError(
            f"ebbtide: the hook on {', '.join(failed)} didn't apply; SGLang has logged why above"
        )


def _wrap_first_step(arguments: api.ServerArgs, stock: Callable[[api.ServerArgs], None]) -> None:
    if selection.is_asked_for(arguments):
        settings = Settings.parse(environment_settings())
        selection.mark(arguments, open_gate(settings, selection.named_kernels(arguments)))
    elif not selection.settings_of(arguments):
        report_unused_settings(logger, None)
    stock(arguments)


def _wrap_publish(
    stock: Callable[..., object], server_args: api.ServerArgs, **options: object
) -> object:
    """A process learns its role here, before it builds a model."""
    context = stock(server_args, **options)
    if options["role"] == "scheduler" and selection.settings_of(server_args):
        attach(table())
    return context
