"""The vLLM adapter: engine metadata in, op call out."""

import logging

from ebbtide.vllm import contract

logger = logging.getLogger("vllm.ebbtide")


def register() -> None:
    """The `vllm.general_plugins` entry point. It runs in every vLLM process, selected or not."""
    if problem := contract.VLLM.why_missing(contract.HOOK_NAMES):
        logger.warning("--attention-backend ebbtide is unavailable: %s", problem)
        return

    from ebbtide.vllm import hooks

    hooks.install()
