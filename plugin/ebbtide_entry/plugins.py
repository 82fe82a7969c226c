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
    refusal = None
    try:
        from ebbtide.engines.sglang.patches import register
        from ebbtide.engines.sglang.versions import SGLANG

        try:
            register()
        except Exception:  # An SGLang without our hooks never reaches the adapter's own gate.
            refusal = SGLANG.refusal_reason(allow_untested=True)
            raise
    except Exception as error:
        _report(error, "sglang", SystemExit, refusal)  # SGLang would catch any Exception.


def _report(
    error: Exception, engine: str, stop: type[BaseException], refusal: str | None = None
) -> None:
    """Checks only EBBTIDE, since an engine itself refuses an unregistered --attention-backend."""
    problem = f"ebbtide can't load: {type(error).__name__}: {error}. Run `ebbtide doctor`"
    message = f"{problem}, or start without EBBTIDE"
    if refusal:
        problem = message = f"ebbtide can't load: {refusal}"
    switch = os.environ.get("EBBTIDE", "").strip().lower() or "0"
    if ConfigParser.BOOLEAN_STATES.get(switch, True):
        raise stop(message) from error
    logging.getLogger(f"{engine}.ebbtide").warning(
        "%s. Until then, --attention-backend ebbtide is unavailable", problem
    )
