"""Notices an engine that was given our settings, but was never told to use ebbtide."""

import logging
from collections.abc import Mapping

from ebbtide.engines.common.settings import (
    SWITCH_VARIABLE,
    environment_settings,
    environment_switch,
)

REMEDY = f"add --attention-backend ebbtide, or set {SWITCH_VARIABLE}=1"


def report_unused_settings(logger: logging.Logger, in_config: Mapping[str, object] | None) -> None:
    """Warns, or refuses if they require a part. `EBBTIDE=0` says that it is off on purpose."""
    if environment_switch() is False:
        return
    try:
        given = environment_settings() | dict(in_config or {})
    except ValueError as error:
        logger.warning("%s", error)
        given = dict(in_config or {})
    if given.get("require"):
        raise ValueError(
            f"ebbtide: its settings require {given['require']}, but it is off; {REMEDY}. "
            f"To start without it, set {SWITCH_VARIABLE}=0"
        )
    if given or in_config is not None:
        logger.warning("ebbtide has settings but is off; %s", REMEDY)
