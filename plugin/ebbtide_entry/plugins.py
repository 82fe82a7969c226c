"""The engines' plugin entry points.

An engine logs a plugin that it can't import, and serves without it. So these import ebbtide
themselves, and stop the engine if that fails while EBBTIDE selects it.
"""

import logging
import os
from configparser import ConfigParser


def register_in_vllm() -> None:
    try:
        from ebbtide.engines.vllm.patches import register
    except Exception as error:
        _report(error, "vllm", RuntimeError)
    else:
        register()


def register_in_sglang() -> None:
    try:
        from ebbtide.engines.sglang.patches import register

        register()
    except Exception as error:
        _report(error, "sglang", SystemExit)  # SGLang would catch any Exception.


def _report(error: Exception, engine: str, stop: type[BaseException]) -> None:
    """Checks only EBBTIDE, since an engine itself refuses an unregistered --attention-backend."""
    problem = f"ebbtide can't load: {type(error).__name__}: {error}. Run `ebbtide doctor`"
    switch = os.environ.get("EBBTIDE", "").strip().lower() or "0"
    if ConfigParser.BOOLEAN_STATES.get(switch, True):
        raise stop(f"{problem}, or start without EBBTIDE") from error
    logging.getLogger(f"{engine}.ebbtide").warning(
        "%s. Until then, --attention-backend ebbtide is unavailable", problem
    )
