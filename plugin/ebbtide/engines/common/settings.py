"""The plugin's settings, as users write them in an engine's configuration or its environment."""

import json
import os
from configparser import ConfigParser
from dataclasses import dataclass, fields

SWITCH_VARIABLE, SETTINGS_VARIABLE = "EBBTIDE", "EBBTIDE_SETTINGS"
SWITCHED_OFF = "switched off by "
# The settings that switch a part of a model, and so the names that `require` takes.
PARTS = (
    *("gdn_decode", "gdn_prefill", "kda_decode", "kda_prefill", "mamba_decode", "mamba_prefill"),
    *("deferred_state", "fp8_attention"),
)


@dataclass(frozen=True)
class Settings:
    gdn_decode: bool = True  # and verify
    allow_untested_engine: bool = False
    deferred_state: bool = True
    mamba_decode: bool = True  # and verify
    fp8_attention: bool = True
    short_prefill_attention: bool = False  # serve short windows too, though vLLM's kernel is faster
    gdn_prefill: bool = True
    kda_decode: bool = True  # and verify
    kda_prefill: bool = True
    mamba_prefill: bool = True
    split_state: bool = True  # with deferred_state, steps read half of an fp32 state
    require: tuple[str, ...] = ()  # the parts without which the engine must not start

    def fallback_reason(self, switch: str) -> str | None:
        return None if getattr(self, switch) else SWITCHED_OFF + switch

    @classmethod
    def parse(cls, given: object) -> "Settings":
        switches = dict(as_object(given, "settings"))
        required = _required_parts(switches.pop("require", ()))
        for key, value in switches.items():
            if key not in NAMES:
                raise ValueError(
                    f"ebbtide: unknown setting {key!r}; the known ones are {', '.join(NAMES)}"
                )
            if not isinstance(value, bool):
                raise ValueError(f"ebbtide: setting {key!r} must be true or false, got {value!r}")
            if not value and key in required:
                raise ValueError(f"ebbtide: {key} is both required and switched off")
        return cls(**{key: bool(value) for key, value in switches.items()}, require=required)


NAMES = tuple(field.name for field in fields(Settings))


def as_object(given: object, origin: str) -> dict[str, object]:
    if not isinstance(given, dict):
        raise ValueError(
            f'ebbtide: {origin} must be an object, such as {{"gdn_decode": false}}, got {given!r}'
        )
    return given


def _required_parts(given: object) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or any(name not in PARTS for name in names):
        raise ValueError(
            f"ebbtide: setting 'require' must be a list of parts among {', '.join(PARTS)}, "
            f"got {given!r}"
        )
    return tuple(names)


def environment_switch() -> bool | None:
    """What `EBBTIDE` says, or None if it is unset or empty."""
    text = os.environ.get(SWITCH_VARIABLE, "").strip().lower()
    if text and text not in ConfigParser.BOOLEAN_STATES:
        raise ValueError(
            f"ebbtide: {SWITCH_VARIABLE} must be 1 or 0, got {os.environ[SWITCH_VARIABLE]!r}. "
            f"Settings go in {SETTINGS_VARIABLE}"
        )
    return ConfigParser.BOOLEAN_STATES.get(text)


def environment_settings() -> dict[str, object]:
    try:
        given = json.loads(os.environ.get(SETTINGS_VARIABLE, "").strip() or "{}")
    except json.JSONDecodeError as error:
        raise ValueError(f"ebbtide: {SETTINGS_VARIABLE} isn't JSON: {error}") from None
    return as_object(given, SETTINGS_VARIABLE)
