"""Turns `--attention-backend ebbtide`, or `EBBTIDE=1`, into a mark on SGLang's arguments.

SGLang decides much by a backend's name, so it never sees ours and resolves as if none were given.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.arg_groups.model_override_base import (
    model_config_of,
    resolved_view,
    use_mla_backend,
)
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.runtime_context import get_context, get_platform

from ebbtide.engines.common.settings import Settings, environment_settings, environment_switch
from ebbtide.engines.common.unselected import report_idle_settings
from ebbtide.engines.sglang import contract, hooks, logger
from ebbtide.ops.attention import PREFILL_PAGE_MULTIPLE

NAME = "ebbtide"
FIRST_STEP = "validate_removed_options"
ATTENTION_STEP = "handle_attention_backend_compatibility"
PHASE_FIELDS = ("prefill_attention_backend", "decode_attention_backend")
PREFILL_ONLY_KERNEL = "flashkda"
MARK = "_ebbtide_selection"


@dataclass(frozen=True)
class Selection:
    settings: Settings
    named_kernels: dict[str, str]  # the user's options for GDN's and KDA's steps, by phase

    def __reduce__(self) -> tuple[Callable[..., "Selection"], tuple[object, ...]]:
        """So that a process that receives it is hooked, even if it loads no plugins."""
        return select, (self.settings, self.named_kernels)


def select(settings: Settings, named_kernels: dict[str, str]) -> Selection:
    hooks.attach({contract.PUBLISH: _publishing})
    return Selection(settings, named_kernels)


def settings_of(server_args: Any) -> Settings | None:
    """None if ebbtide isn't selected."""
    selection = getattr(server_args, MARK, None)
    return selection and selection.settings


@cache
def offer() -> None:
    register_resolution_hook(FIRST_STEP)(_take_the_flag)
    register_resolution_hook(ATTENTION_STEP)(_keep_flash_attention)
    add_attention_backend_choices([NAME])


def _take_the_flag(server_args: Any, first_step: Callable[[Any], None]) -> None:
    for field in PHASE_FIELDS:
        if getattr(server_args, field) == NAME:
            raise ValueError(f"ebbtide: select it with --attention-backend, not {_option(field)}")
    has_flag = server_args.attention_backend == NAME
    if environment_switch() or has_flag:
        settings = Settings.parse(environment_settings())
        if problem := contract.SGLANG.why_unusable(settings.allow_untested_engine):
            raise ValueError(f"ebbtide: {problem}")
        setattr(server_args, MARK, select(settings, _named_kernels(server_args)))
    elif not settings_of(server_args):
        report_idle_settings(logger, None)
    if has_flag:
        declare_resolution(server_args, NAME, attention_backend=None)
    first_step(server_args)


def _named_kernels(server_args: Any) -> dict[str, str]:
    """Read before SGLang resolves them, after which its own choices look like the user's."""
    decode = (
        "linear_attn_decode_backend"
        if server_args.linear_attn_decode_backend
        else "linear_attn_backend"
    )
    fields = {"decode": decode, "verify": "linear_attn_verify_backend"}
    if not server_args.linear_attn_verify_backend and getattr(server_args, decode) == "flashinfer":
        fields["verify"] = decode
    return {
        phase: f"{_option(field)} {name}"
        for phase, field in fields.items()
        if (name := getattr(server_args, field)) not in (None, "triton", PREFILL_ONLY_KERNEL)
    }


def _option(field: str) -> str:
    return "--" + field.replace("_", "-")


def _keep_flash_attention(server_args: Any, choose: Callable[[Any], None]) -> None:
    """With drafts and pages above 1, SGLang passes over the backend that our attention needs."""
    settings, given = settings_of(server_args), resolved_view(server_args)
    if (
        settings
        and settings.fp8_attention
        and given.kv_cache_dtype == "fp8_e4m3"
        and given.speculative_eagle_topk == 1
        and (given.speculative_algorithm or "").upper() != "NGRAM"  # whose breadth is set later
        and not given.enable_mis
        and (given.page_size or 1) % PREFILL_PAGE_MULTIPLE == 0
        and not any(getattr(given, field) for field in ("attention_backend", *PHASE_FIELDS))
        and get_platform().is_hopper_with_cuda_12_3
        and model_config_of(server_args).dtype == torch.bfloat16
        and not use_mla_backend(server_args)
    ):
        declare_resolution(server_args, NAME, attention_backend="fa3")
    choose(server_args)


def _publishing(publish: Callable[..., Any], server_args: Any, **options: Any) -> Any:
    """A process learns its role here, before it builds a model."""
    context = publish(server_args, **options)
    if options["role"] == "scheduler" and settings_of(server_args):
        from ebbtide.engines.sglang import startup

        hooks.attach(startup.HOOKS)
    return context


def current_settings() -> Settings | None:
    return settings_of(get_context().server_args)


def current_named_kernels() -> dict[str, str]:
    selection: Selection = getattr(get_context().server_args, MARK)
    return selection.named_kernels
