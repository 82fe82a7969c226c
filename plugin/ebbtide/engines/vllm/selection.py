"""Turns `--attention-backend ebbtide`, or `EBBTIDE=1`, into a mark in the config.

vLLM never falls back from a named attention backend. So our name is taken out before vLLM acts on
it, and every attention layer gets the backend that it would have had. The mark and the settings go
in `additional_config`, which reaches the workers and is part of the compile cache's key.
"""

from __future__ import annotations

import copy
import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from enum import Enum

from ebbtide import __version__
from ebbtide.engines.common import settings as known
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.common.unselected import report_unused_settings
from ebbtide.engines.vllm import api, logger
from ebbtide.ops.library import ARCHITECTURES

BACKEND_NAME = "EBBTIDE"
SETTINGS_KEY = "ebbtide"
MARK_KEY = "ebbtide_selected"
BUILD = " ".join([__version__, *ARCHITECTURES])
LEAST_LIKENESS = 0.8  # of a key to ours, for it to count as a misspelling


class Mark(str):
    """Proves that a config passed the version gate. Equal text, pasted from a log, doesn't."""


def is_asked_for(arguments: api.EngineArgs) -> bool:
    def named_backends() -> Iterator[object]:
        yield arguments.attention_backend
        yield from _named_in(arguments.attention_config)
        yield (arguments.speculative_config or {}).get("attention_backend")

    return bool(known.environment_switch()) or _names_us(named_backends())


def needs_mark(config: api.VllmConfig) -> bool:
    """vLLM also validates copies of a marked config, and configs with no model. Those need none."""

    def named_backends() -> Iterator[object]:
        yield from _named_in(config.attention_config)
        yield config.speculative_config and config.speculative_config.attention_backend

    if _names_us(named_backends()):
        return True
    return bool(known.environment_switch() and config.model_config) and not is_selected(config)


def mark(config: api.VllmConfig, settings: Settings, text: Mark) -> None:
    """Runs before the config validates itself. Objects that the caller holds stay unchanged."""
    extra = _as_dict(config.additional_config)
    config.additional_config = extra | {SETTINGS_KEY: asdict(settings), MARK_KEY: text}
    config.attention_config = attention = copy.copy(config.attention_config)
    if _is_ours(attention.backend):
        attention.backend = None
    kinds = attention.backend_per_kind.items()
    attention.backend_per_kind = {kind: backend for kind, backend in kinds if not _is_ours(backend)}
    if (speculative := config.speculative_config) and _is_ours(speculative.attention_backend):
        config.speculative_config = speculative = copy.copy(speculative)
        speculative.attention_backend = None


def read_settings(additional_config: object) -> Settings:
    """What the user gave. A setting in the config overrides the same one in the environment."""
    extra = _as_dict(additional_config)
    if problem := _misplaced_key_problem(extra):
        raise ValueError(f"ebbtide: {problem}")
    in_config = known.as_object(extra.get(SETTINGS_KEY, {}), "settings")
    return Settings.parse(known.environment_settings() | in_config)


def report_unselected(arguments: api.EngineArgs) -> None:
    with suppress(AttributeError):  # an unsupported vLLM must still start without us
        extra = arguments.additional_config if isinstance(arguments.additional_config, dict) else {}
        if not _is_marked(extra):
            if problem := _misplaced_key_problem(extra):
                logger.warning("ebbtide is off, and %s", problem)
            given = extra.get(SETTINGS_KEY)
            report_unused_settings(logger, given if isinstance(given, dict) else None)


def is_selected(config: api.VllmConfig) -> bool:
    return _is_marked(config.additional_config)


def settings_of(config: api.VllmConfig) -> Settings | None:
    """None unless ebbtide is selected."""
    if not is_selected(config):
        return None
    return Settings.parse(_as_dict(config.additional_config)[SETTINGS_KEY])


def fallback_reason(settings: Settings, switch: str) -> str | None:
    """Why the part with this setting stays with vLLM in every layer."""
    if problem := settings.fallback_reason(switch):
        return problem
    if not api.current_platform.is_cuda():
        return "the kernels need an NVIDIA GPU"
    # Our kernels choose their launch by the batch's size, which can change a request's bits.
    return "VLLM_BATCH_INVARIANT is set" if api.envs.VLLM_BATCH_INVARIANT else None


def _is_marked(extra: object) -> bool:
    return isinstance(extra, dict) and isinstance(extra.get(MARK_KEY), Mark)


def _misplaced_key_problem(extra: dict[str, object]) -> str | None:
    """vLLM takes any key in `additional_config`, so a misspelt one would go unnoticed."""
    for key in extra.keys() - {SETTINGS_KEY, MARK_KEY}:
        text = str(key).strip().lower()
        spellings = [text, re.split(r"[\W_]", text)[0]]  # the whole key, and its first word
        is_like_ours = difflib.get_close_matches(SETTINGS_KEY, spellings, cutoff=LEAST_LIKENESS)
        if is_like_ours or text in known.NAMES:
            return (
                f"the key {key!r} in additional_config has no effect. Settings go in an object "
                f'under "{SETTINGS_KEY}", as in {{"{SETTINGS_KEY}": {{"gdn_decode": false}}}}'
            )
    return None


def _as_dict(additional_config: object) -> dict[str, object]:
    if not isinstance(additional_config, dict):
        kind = type(additional_config).__name__
        raise ValueError(f"ebbtide: additional_config must be a dict, got {kind}")
    return additional_config


def _named_in(attention: api.AttentionConfig) -> Iterator[object]:
    yield attention.backend
    yield from attention.backend_per_kind.values()


def _names_us(backends: Iterable[object]) -> bool:
    with suppress(AttributeError):  # an unsupported vLLM must still start without us
        return any(map(_is_ours, backends))
    return False


def _is_ours(backend: object) -> bool:
    """In the engine's arguments, a backend may still be a string."""
    return str(backend.name if isinstance(backend, Enum) else backend).upper() == BACKEND_NAME
