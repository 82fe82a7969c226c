"""Times each op at a usual size and at ten times that, and fails if time outgrows the work."""

import json
import sys
from collections.abc import Callable
from functools import partial

import torch

import ebbtide
from ebbtide.bench import timing
from ebbtide.bench.timing import Call
from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.mamba_cases import MambaCase

FACTOR, MOST_GROWTH = 10, 11


def gdn(batch: int, tokens: int = 1) -> DeltaCase:
    return DeltaCase((tokens,) * batch, key_heads=16)


def mamba(batch: int) -> MambaCase:
    return MambaCase((1,) * batch, groups=8, group=8, dim=64)


def attention(batch: int, tokens: int, keys: int) -> Call:
    case = AttentionCase(((tokens, keys),) * batch, kv_heads=4, head_size=256, poisoned=False)
    return partial(ebbtide.paged_attention, **case.draw("cuda"))


def kda_prompt(tokens: int) -> Call:
    case = DeltaCase((tokens,), key_heads=32, group=1, decay="bounded")
    return partial(ebbtide.prefill_delta_rule, **case.layer_prefill("cuda"))


# Each entry names what is scaled, and gives its usual size and the call at any size.
WORK: dict[str, tuple[int, Callable[[int], Call]]] = {
    "GDN step, requests": (128, lambda n: partial(ebbtide.fused_delta_step, **gdn(n).step("cuda"))),
    "GDN deferred step, requests": (
        128,
        lambda n: partial(ebbtide.deferred_delta_step, **gdn(n).deferred("cuda")),
    ),
    "Mamba-2 update, requests": (
        128,
        lambda n: partial(ebbtide.selective_state_update, **mamba(n).update("cuda")),
    ),
    "Mamba-2 deferred step, requests": (
        128,
        lambda n: partial(ebbtide.deferred_mamba_step, **mamba(n).deferred("cuda")),
    ),
    "GDN prefill, tokens": (
        8192,
        lambda n: partial(ebbtide.prefill_delta_rule, **gdn(1, n).layer_prefill("cuda")),
    ),
    "KDA prefill, tokens": (8192, kda_prompt),
    "Attention decode, requests": (128, lambda n: attention(n, 1, 1024)),
    "Attention decode, keys": (32_768, lambda n: attention(4, 1, n)),
    "Attention prefill of 2,048 tokens, keys": (32_768, lambda n: attention(1, 2048, n)),
}


def measure(usual: int, build: Callable[[int], Call]) -> dict[str, float]:
    times = timing.microseconds_per_call({str(n): [build(n)] for n in (usual, FACTOR * usual)})
    small, large = times.values()
    return {"usual": usual, "microseconds": round(small, 1), "growth": round(large / small, 2)}


if __name__ == "__main__":
    rows = {name: measure(*work) for name, work in WORK.items()}
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "rows": rows}, indent=1))
    sys.exit(any(row["growth"] > MOST_GROWTH for row in rows.values()))
