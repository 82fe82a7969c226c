"""In a scheduler: what is hooked, and the table of what serves each part."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.runtime_context import get_spec

from ebbtide.adapters.table import DEFERRAL_PART, NO_KERNEL, Part, log_table
from ebbtide.settings import Settings
from ebbtide.sglang import (
    attention,
    contract,
    delta_choice,
    logger,
    mamba,
    mamba_verify,
    verify_log,
)
from ebbtide.sglang.selection import current_settings

WHY_NO_LOG = "ebbtide_why_no_log"  # the attribute of a backend with Mamba-2 layers


def parts(runner: Any, backend: Any, settings: Settings) -> Counter[Part]:
    """What serves each part of the runner's model, and in how many layers."""
    layers = runner.model.modules()
    return Counter(part for layer in layers for part in _parts_of(layer, runner, backend, settings))


def _parts_of(layer: Any, runner: Any, backend: Any, settings: Settings) -> Iterator[Part]:
    if isinstance(layer, RadixAttention):
        full = getattr(backend, "full_attn_backend", backend)
        yield _part("attention", *attention.describe(full, layer, settings))
    elif isinstance(layer, MambaMixer2):
        why_stock = mamba.why_stock(layer.ssm_state_size, runner.device, settings)
        yield _part("Mamba-2 decode and verify", why_stock, mamba.DETAIL)
        yield _log_part(getattr(backend, WHY_NO_LOG))
        yield _part("Mamba-2 prefill", NO_KERNEL)
    elif isinstance(layer, RadixLinearAttention):
        choice = getattr(getattr(backend, "linear_attn_backend", None), delta_choice.CHOICE, None)
        if choice is None:
            yield _part("linear attention", NO_KERNEL)
            return
        yield _part(f"{choice.label} decode", choice.why_stock)
        if get_spec().speculative_algorithm:
            yield _part(f"{choice.label} verify", choice.why_stock_verify)
        yield _log_part(choice.why_stock or choice.why_no_log)
        yield _part(f"{choice.label} prefill", choice.why_stock_prefill)


def _part(name: str, why_stock: str | None, detail: str = "") -> Part:
    return Part(name, "SGLang", why_stock) if why_stock else Part(name, "ebbtide", detail=detail)


def _log_part(why_off: str | None) -> Part:
    if why_off:
        return Part(DEFERRAL_PART, "off", why_off)
    return Part(DEFERRAL_PART, "ebbtide", detail="until each verify's commit, with no snapshots")


def _wrapping(wrap: Callable[..., Any], runner: Any, full_attention: Any) -> Any:
    backend = wrap(runner, full_attention)
    if (settings := current_settings()) and not runner.is_draft_worker:
        if any(isinstance(module, MambaMixer2) for module in runner.model.modules()):
            linear = getattr(backend, "linear_attn_backend", None)
            setattr(backend, WHY_NO_LOG, mamba_verify.adopt(runner, linear, settings))
        log_table(logger, parts(runner, backend, settings))
    return backend


HOOKS: dict[str, Callable[..., Any]] = {
    contract.WRAP_BACKENDS: _wrapping,
    contract.CREATE_LINEAR_BACKEND: delta_choice.creating,
    contract.UPDATE_MAMBA_STATE: mamba.updating,
    contract.RUN_MAMBA_LAYER: mamba_verify.forwarding,
    contract.COMMIT_DRAFTS: verify_log.committing,
    contract.CREATE_FLASH_BACKEND: attention.creating,
}
