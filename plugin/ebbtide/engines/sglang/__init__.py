"""The SGLang adapter: engine metadata in, op call out."""

import logging

logger = logging.getLogger("sglang.ebbtide")


def register() -> None:
    """The `sglang.srt.plugins` entry point. It runs in every SGLang process, selected or not."""
    from ebbtide.engines.sglang import selection

    selection.offer()
