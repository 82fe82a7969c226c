"""Decides, as a GDN or KDA layer is built, whether ebbtide serves its prefill."""

from typing import Any

import torch

from ebbtide.ops.library import has_warpgroup_mma
from ebbtide.settings import Settings
from ebbtide.vllm.selection import settings_of

HEAD_SIZE = 128


def why_stock(config: Any, switch: str, key_dim: int, value_dim: int) -> str | None:
    """`switch` is a field of `Settings`, and with `_backend` it is also an option of vLLM's."""
    if not getattr(settings_of(config) or Settings(), switch):
        return f"switched off by {switch}"
    option, extra = f"{switch}_backend", config.additional_config
    if isinstance(extra, dict) and (named := extra.get(option, "auto")) != "auto":
        return f"--{option.replace('_', '-')} is {named}"
    return why_no_chunks(config.model_config.dtype, key_dim, value_dim)


def why_no_chunks(dtype: torch.dtype, key_dim: int, value_dim: int) -> str | None:
    """Without its chunked kernel the op goes token by token, which is slow for long prompts."""
    if key_dim != HEAD_SIZE or value_dim != HEAD_SIZE:
        return f"head sizes {key_dim} and {value_dim} aren't both {HEAD_SIZE}"
    if dtype != torch.bfloat16:
        return "needs --dtype bfloat16"
    if torch.cuda.is_available() and not has_warpgroup_mma(torch.cuda.current_device()):
        return "needs a Hopper GPU, and a build for 9.0a"
    return None
