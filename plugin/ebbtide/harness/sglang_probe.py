"""Reads the start-up tables of SGLang's schedulers, to learn which kernels they should launch."""

import os
import pickle
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sglang.srt.managers.scheduler import run_scheduler_process
from sglang.srt.runtime_context import get_parallel, get_spec

from ebbtide.engines.common.table import Part
from ebbtide.engines.sglang import patches
from ebbtide.harness import expectations
from ebbtide.ops.attention import max_decode_tokens

BUILD_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler.__init__"


def run_scheduler(folder: Path, *args: Any, **kwargs: Any) -> None:
    """Runs a scheduler that writes its table to `folder`, since SGLang has no call to fetch it."""
    patches.attach([patches.Patch(BUILD_SCHEDULER, partial(_record_table, folder))])
    run_scheduler_process(*args, **kwargs)


def read_tables(folder: Path) -> tuple[list[expectations.Expectation], list[str]]:
    """The kernels that all the schedulers should launch, and why other parts stay SGLang's."""
    expected, notes = [], []
    for file in folder.iterdir():
        own, parts = pickle.loads(file.read_bytes())
        expected += own
        notes += [f"{part.name}: {part.fallback_reason}" for part in parts if part.fallback_reason]
    return expected, list(dict.fromkeys(notes))


def _record_table(
    folder: Path, build: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any
) -> None:
    from ebbtide.engines.sglang import startup

    tables, make_table = [], startup.parts

    def keep_table(runner: Any, backend: Any, settings: Any) -> Any:
        tables.append((make_table(runner, backend, settings), runner, backend))
        return tables[-1][0]

    startup.parts = keep_table
    try:
        build(scheduler, *args, **kwargs)
    finally:
        startup.parts = make_table
    for parts, runner, backend in tables[:1]:
        unreached = _unreached_reasons(parts, runner, backend, scheduler.max_running_requests)
        record = expectations.from_table(parts, unreached), list(parts)
        (folder / str(os.getpid())).write_bytes(pickle.dumps(record))


def _unreached_reasons(
    parts: Collection[Part], runner: Any, backend: Any, running: int
) -> dict[str, str]:
    """Maps a part's name or setting to why parity's batches may never reach its kernel."""
    from sglang.srt.layers.radix_attention import RadixAttention

    from ebbtide.engines.sglang.layers import mamba

    ours, reasons = [part for part in parts if not part.fallback_reason], {}
    has_drafts = bool(get_spec().speculative_algorithm)
    linear, decodes = getattr(backend, "linear_attn_backend", backend), ("GDN decode", "KDA decode")
    is_split = get_parallel().pp_size > 1 or get_parallel().num_dp_ranks > 1
    # Requests keep finishing, so a batch is sure to reach a threshold only at twice its size.
    sure_batch = 0 if is_split else running // 2
    if has_drafts:
        reasons = dict.fromkeys(decodes, "with drafts, every step is a verify")
    elif sure_batch < (least := getattr(linear, "least_decodes", 0)):
        reason = f"decodes of under {least} requests stay on FlashInfer"
        reasons = dict.fromkeys((*decodes, "deferred_state"), reason)
    elif any(part.switch == "mamba_decode" and mamba.DETAIL in part.detail for part in ours):
        states = linear.state_pool.mamba_cache.temporal
        if states.dtype != torch.float32 or sure_batch < mamba.LEAST_DECODES:
            reasons["mamba_decode"] = mamba.DETAIL

    if any(part.switch == "fp8_attention" and part.detail for part in ours):
        layers = (x for x in runner.model.modules() if isinstance(x, RadixAttention))
        group = max(layer.tp_q_head_num // layer.tp_k_head_num for layer in layers)
        step = get_spec().speculative_num_draft_tokens if has_drafts else 1
        if step > max_decode_tokens(group):
            reasons["fp8_attention"] = f"with small pages, a step of {step} tokens stays on SGLang"
    return reasons
