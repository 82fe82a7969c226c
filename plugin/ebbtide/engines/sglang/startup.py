"""In a scheduler: what is hooked, and the table of what serves each part."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sglang.srt.layers.attention.hybrid_linear_attn_backend import Mamba2AttnBackend
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.runtime_context import get_parallel, get_spec

from ebbtide.engines.common.settings import Settings
from ebbtide.engines.common.table import (
    NO_KERNEL,
    REPLACES,
    Part,
    deferral_part,
    log_table,
    part_of,
    require,
)
from ebbtide.engines.sglang import (
    attention,
    contract,
    delta_choice,
    logger,
    mamba,
    mamba_verify,
    ngram,
    verify_log,
)
from ebbtide.engines.sglang.selection import current_named_kernels, current_settings

WHY_NO_LOG = "ebbtide_why_no_log"  # the attribute of a backend with Mamba-2 layers
_part = partial(part_of, "SGLang")


def parts(runner: Any, backend: Any, settings: Settings) -> Counter[Part]:
    """What serves each part of the runner's model, and in how many layers."""
    layers = runner.model.modules()
    return Counter(part for layer in layers for part in _parts_of(layer, runner, backend, settings))


def _parts_of(layer: Any, runner: Any, backend: Any, settings: Settings) -> Iterator[Part]:
    if isinstance(layer, RadixAttention):
        full = getattr(backend, "full_attn_backend", backend)
        yield _part("attention", "fp8_attention", *attention.describe(full, layer, settings))
    elif isinstance(layer, MambaMixer2):
        why_stock = mamba.why_stock(layer.ssm_state_size, runner.device, settings)
        yield _part("Mamba-2 decode and verify", "mamba_decode", why_stock, mamba.describe())
        yield _log_part(getattr(backend, WHY_NO_LOG), settings)
        yield _part("Mamba-2 prefill", None, NO_KERNEL)
    elif isinstance(layer, RadixLinearAttention):
        choice = getattr(getattr(backend, "linear_attn_backend", None), delta_choice.CHOICE, None)
        if choice is None:
            yield _part("linear attention", None, NO_KERNEL)
            yield _log_part("the linear attention runs on SGLang's kernels", settings)
            return
        label, family = choice.label, choice.label.lower()
        yield _part(f"{label} decode", f"{family}_decode", choice.why_stock, _replaced("decode"))
        if get_spec().speculative_algorithm:
            why_stock = choice.why_stock_verify
            yield _part(f"{label} verify", f"{family}_decode", why_stock, _replaced("verify"))
        yield _log_part(choice.why_stock or choice.why_no_log, settings)
        yield _part(f"{label} prefill", f"{family}_prefill", choice.why_stock_prefill)


def _replaced(phase: str) -> str:
    option = current_named_kernels().get(phase)
    return REPLACES.format(option) if option else ""


def _log_part(why_off: str | None, settings: Settings) -> Part:
    why_off = settings.why_off("deferred_state") or why_off
    return deferral_part(why_off, "until each verify's commit, with no snapshots")


def report(table: Counter[Part], settings: Settings) -> None:
    log_table(logger, table)
    required = settings.require
    if get_parallel().pp_size > 1:  # a part that this stage lacks may be another's
        required = tuple(x for x in required if any(part.switch == x for part in table))
    require(required, table)


def _wrapping(wrap: Callable[..., Any], runner: Any, full_attention: Any) -> Any:
    backend = wrap(runner, full_attention)
    if (settings := current_settings()) and not runner.is_draft_worker:
        if any(isinstance(module, MambaMixer2) for module in runner.model.modules()):
            linear = getattr(backend, "linear_attn_backend", None)
            setattr(backend, WHY_NO_LOG, mamba_verify.adopt(runner, linear, settings))
        report(parts(runner, backend, settings), settings)
    return backend


def _building(build: Callable[..., Any], *, model_runner: Any) -> Any:
    """A model of Mamba-2 layers alone has no attention backend to wrap."""
    backends, settings = build(model_runner=model_runner), current_settings()
    backend = backends.attn_backend
    if settings and not model_runner.is_draft_worker and isinstance(backend, Mamba2AttnBackend):
        setattr(backend, WHY_NO_LOG, "the model has no attention layers")
        report(parts(model_runner, backend, settings), settings)
    return backends


HOOKS: dict[str, Callable[..., Any]] = {
    contract.BUILD_BACKENDS: _building,
    contract.WRAP_BACKENDS: _wrapping,
    contract.CREATE_LINEAR_BACKEND: delta_choice.creating,
    contract.UPDATE_MAMBA_STATE: mamba.updating,
    contract.UPDATE_MAMBA_STATE_IN_FLASHINFER: mamba.updating,
    contract.RUN_MAMBA_LAYER: mamba_verify.forwarding,
    contract.COMMIT_DRAFTS: verify_log.committing,
    contract.CREATE_FLASH_BACKEND: attention.creating,
    contract.START_NGRAM_WORKER: ngram.starting,
}
