"""Decides, as a GDN or KDA layer is built, whether ebbtide serves its prefill."""

from typing import Any

from ebbtide.adapters.rules import why_no_chunks
from ebbtide.settings import Settings
from ebbtide.vllm.selection import settings_of


def why_stock(config: Any, switch: str, key_dim: int, value_dim: int) -> str | None:
    """`switch` is a field of `Settings`, and with `_backend` it is also an option of vLLM's."""
    if problem := (settings_of(config) or Settings()).why_off(switch):
        return problem
    option, extra = f"{switch}_backend", config.additional_config
    if isinstance(extra, dict) and (named := extra.get(option, "auto")) != "auto":
        return f"--{option.replace('_', '-')} is {named}"
    return why_no_chunks(config.model_config.dtype, key_dim, value_dim)
