"""Turns `--attention-backend ebbtide`, or `EBBTIDE=1`, into a mark on SGLang's arguments.

SGLang derives many defaults from the backend's name. So our name is taken out again, and SGLang
resolves its arguments as if none had been given.
"""

from __future__ import annotations

from dataclasses import dataclass

from ebbtide.engines.common.settings import Settings, environment_switch
from ebbtide.engines.sglang import api

BACKEND_NAME = "ebbtide"
PHASE_FIELDS = ("prefill_attention_backend", "decode_attention_backend")
PREFILL_ONLY_KERNEL = "flashkda"
MARK = "_ebbtide_selection"  # the attribute of arguments that select ebbtide


@dataclass(frozen=True)
class Mark:
    settings: Settings
    named_kernels: dict[str, str]  # the user's options for GDN's and KDA's steps, by phase


def is_asked_for(arguments: api.ServerArgs) -> bool:
    for field in PHASE_FIELDS:
        if getattr(arguments, field) == BACKEND_NAME:
            raise ValueError(f"ebbtide: select it with --attention-backend, not {_option(field)}")
    return bool(environment_switch()) or arguments.attention_backend == BACKEND_NAME


def mark(arguments: api.ServerArgs, selected: Mark) -> None:
    setattr(arguments, MARK, selected)
    if arguments.attention_backend == BACKEND_NAME:
        api.declare_resolution(arguments, BACKEND_NAME, attention_backend=None)


def settings_of(arguments: api.ServerArgs) -> Settings | None:
    """None unless ebbtide is selected."""
    selected: Mark | None = getattr(arguments, MARK, None)
    return selected.settings if selected else None


def current_settings() -> Settings | None:
    return settings_of(api.get_context().server_args)


def current_named_kernels() -> dict[str, str]:
    selected: Mark = getattr(api.get_context().server_args, MARK)
    return selected.named_kernels


def named_kernels(arguments: api.ServerArgs) -> dict[str, str]:
    """Must be read before resolution, after which SGLang's own choices look like the user's."""
    decode = (
        "linear_attn_decode_backend"
        if arguments.linear_attn_decode_backend
        else "linear_attn_backend"
    )
    fields = {"decode": decode, "verify": "linear_attn_verify_backend"}
    if not arguments.linear_attn_verify_backend and getattr(arguments, decode) == "flashinfer":
        fields["verify"] = decode
    return {
        phase: f"{_option(field)} {name}"
        for phase, field in fields.items()
        if (name := getattr(arguments, field)) not in (None, "triton", PREFILL_ONLY_KERNEL)
    }


def _option(field: str) -> str:
    return "--" + field.replace("_", "-")
