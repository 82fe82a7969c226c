"""The SGLang adapter: engine metadata in, op call out."""

import logging

logger = logging.getLogger("sglang.ebbtide")


def register() -> None:
    """Runs in every SGLang process, selected or not."""
    from ebbtide.engines.sglang import selection

    selection.offer()
