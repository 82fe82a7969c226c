"""Turns `--attention-backend ebbtide` into a mark in the config.

vLLM never falls back from a named attention backend. So the name is taken out before vLLM acts on
it, and every attention layer gets the backend that it would have had. The mark goes in
`additional_config`, which reaches the workers and is part of the compile cache's key. It names the
build, since that decides which layers are traced.
"""

import copy
from typing import Any

from ebbtide import __version__
from ebbtide.ops.library import ARCHITECTURES
from ebbtide.settings import Settings
from ebbtide.vllm import logger

BACKEND_NAME = "EBBTIDE"
SETTINGS_KEY = "ebbtide"
MARK_KEY = "ebbtide_selected"


def translate_flag(config: Any) -> None:
    """Runs before a `VllmConfig` validates itself. Objects that the caller holds stay unchanged."""
    attention, speculative = config.attention_config, config.speculative_config
    for_drafter = getattr(speculative, "attention_backend", None)
    extra = config.additional_config
    if not any(
        map(_is_ours, [attention.backend, for_drafter, *attention.backend_per_kind.values()])
    ):
        if isinstance(extra, dict) and SETTINGS_KEY in extra and MARK_KEY not in extra:
            logger.warning("ebbtide has settings but is off; add --attention-backend ebbtide")
        return
    if not isinstance(extra, dict):
        raise ValueError(f"ebbtide: additional_config must be a dict, got {type(extra).__name__}")
    Settings.parse(extra.get(SETTINGS_KEY, {}))

    config.additional_config = extra | {MARK_KEY: " ".join([__version__, *ARCHITECTURES])}
    config.attention_config = attention = copy.copy(attention)
    if _is_ours(attention.backend):
        attention.backend = None
    kinds = attention.backend_per_kind.items()
    attention.backend_per_kind = {kind: backend for kind, backend in kinds if not _is_ours(backend)}
    if _is_ours(for_drafter):
        config.speculative_config = copy.copy(speculative)
        config.speculative_config.attention_backend = None


def names_us(engine_args: Any) -> bool:
    """Whether these `EngineArgs` will select ebbtide. Names in them may still be strings."""
    attention, speculative = engine_args.attention_config, engine_args.speculative_config or {}
    named = [engine_args.attention_backend, attention.backend, speculative.get("attention_backend")]
    return any(map(_is_ours, [*named, *attention.backend_per_kind.values()]))


def settings_of(config: Any) -> Settings | None:
    """None unless ebbtide is selected."""
    extra = config.additional_config
    if not isinstance(extra, dict) or MARK_KEY not in extra:
        return None
    return Settings.parse(extra.get(SETTINGS_KEY, {}))


def _is_ours(backend: Any) -> bool:
    return str(getattr(backend, "name", backend)).upper() == BACKEND_NAME
