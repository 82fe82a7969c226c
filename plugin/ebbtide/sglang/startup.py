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
from ebbtide.sglang import attention, contract, delta_choice, logger, mamba
from ebbtide.sglang.selection import current_settings

NOT_DEFERRED = Part(DEFERRAL_PART, "off", "only vLLM's adapter defers")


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
        yield from (NOT_DEFERRED, _part("Mamba-2 prefill", NO_KERNEL))
    elif isinstance(layer, RadixLinearAttention):
        choice = getattr(getattr(backend, "linear_attn_backend", None), delta_choice.CHOICE, None)
        if choice is None:
            yield _part("linear attention", NO_KERNEL)
            return
        yield _part(f"{choice.label} decode", choice.why_stock)
        if get_spec().speculative_algorithm:
            yield _part(f"{choice.label} verify", choice.why_stock_verify)
        yield from (NOT_DEFERRED, _part(f"{choice.label} prefill", choice.why_stock_prefill))


def _part(name: str, why_stock: str | None, detail: str = "") -> Part:
    return Part(name, "SGLang", why_stock) if why_stock else Part(name, "ebbtide", detail=detail)


def _logging_parts(wrap: Callable[..., Any], runner: Any, full_attention: Any) -> Any:
    backend = wrap(runner, full_attention)
    if (settings := current_settings()) and not runner.is_draft_worker:
        log_table(logger, parts(runner, backend, settings))
    return backend


HOOKS: dict[str, Callable[..., Any]] = {
    contract.WRAP_BACKENDS: _logging_parts,
    contract.CREATE_LINEAR_BACKEND: delta_choice.creating,
    contract.UPDATE_MAMBA_STATE: mamba.updating,
    contract.CREATE_FLASH_BACKEND: attention.creating,
}
