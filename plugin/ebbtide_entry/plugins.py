"""The engines' entry points. An engine only logs a plugin that it can't import, and then serves."""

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
        from ebbtide.engines.sglang import register

        register()
    except Exception as error:
        _report(error, "sglang", SystemExit)  # SGLang catches every Exception of a plugin's


def _report(error: Exception, engine: str, stop: type[BaseException]) -> None:
    """The flag needs no check, since an engine refuses a backend that nobody has registered."""
    problem = f"ebbtide can't load: {type(error).__name__}: {error}. Run `ebbtide doctor`"
    switch = os.environ.get("EBBTIDE", "").strip().lower() or "0"
    if ConfigParser.BOOLEAN_STATES.get(switch, True):
        raise stop(f"{problem}, or start without EBBTIDE") from error
    logging.getLogger(f"{engine}.ebbtide").warning(
        "%s. Until then, --attention-backend ebbtide is unavailable", problem
    )
