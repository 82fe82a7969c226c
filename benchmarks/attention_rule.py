"""Checks the rule that divides attention between ebbtide and FlashAttention-4, on a Hopper GPU.

It prints our speed-up for each batch and layer, with a star where the rule gives the batch to us,
and fails if we are slower in one of those.
"""

import sys
from functools import partial
from typing import NamedTuple

import numpy as np

from ebbtide import paged_attention
from ebbtide.bench import timing
from ebbtide.bench.layers import PEER_FP8_ERROR
from ebbtide.bench.peers.attention import flash_attention_4
from ebbtide.checks.attention_cases import FLOAT8, AttentionCase
from ebbtide.checks.oracle import relative_error
from ebbtide.engines.vllm.attention.batches import LONG_PREFILL_RULES


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    page_size: int  # A hybrid model's pages are as large as its recurrent state.


# Each group in a batch is a count of sequences, and each one's new tokens and keys.
Batch = tuple[tuple[int, int, int], ...]

LAYERS = [
    *(Layer(16, 4, 256, 1088), Layer(24, 4, 256, 1600), Layer(16, 2, 256, 2112)),
    *(Layer(6, 1, 256, 1600), Layer(8, 4, 256, 64)),
    *(Layer(32, 8, 128, 64), Layer(40, 8, 128, 2048), Layer(32, 2, 128, 4224)),
    Layer(32, 8, 64, 64),
]
BATCHES: list[Batch] = [
    *(((1, tokens, tokens),) for tokens in (1024, 2048, 4096, 8192, 16_384)),
    *(((1, tokens, 32_768),) for tokens in (256, 512, 1024, 2048, 8192)),
    *(((1, tokens, 8192),) for tokens in (1024, 2048)),
    *(((16_384 // tokens, tokens, tokens),) for tokens in (1024, 2048, 4096)),
    *(((32, tokens, 2048), (1, 2048, 8192)) for tokens in (1, 4)),
    *(((32, tokens, 8192), (1, 8192, 8192)) for tokens in (1, 4, 8)),
    *(((32, tokens, 32_768), (1, 2048, 32_768)) for tokens in (1, 4)),
    ((128, 4, 1024), (1, 8192, 8192)),
    ((16, 256, 256), (1, 4096, 4096)),
    ((8, 64, 16_384), (1, 4096, 16_384)),
]


def sequences_of(batch: Batch) -> tuple[tuple[int, int], ...]:
    return tuple((tokens, keys) for count, tokens, keys in batch for _ in range(count))


def is_ours(layer: Layer, batch: Batch) -> bool:
    queries, keys = np.array(sequences_of(batch)).T
    rule = LONG_PREFILL_RULES[layer.head_size]
    return rule.favours_us(queries, keys, layer.heads, layer.kv_heads)


def microseconds(layer: Layer, batch: Batch) -> dict[str, float]:
    """Both get e4m3 queries, and FlashAttention-4 chooses its own split of the keys."""
    a = AttentionCase(
        sequences_of(batch),
        kv_heads=layer.kv_heads,
        group=layer.heads // layer.kv_heads,
        head_size=layer.head_size,
        page_size=layer.page_size,
        query_dtype=FLOAT8,
        poisoned=False,
    ).draw("cuda")
    ours, out = partial(paged_attention, **a), a["out"].clone()
    theirs = flash_attention_4(0, a | {"out": out})
    theirs()
    if not relative_error(ours(), out.double()) <= PEER_FP8_ERROR:
        sys.exit(f"the two outputs differ for {layer} and {batch}")
    return timing.microseconds_per_call({"ebbtide": [ours] * 2, "FA4": [theirs] * 2})


def main() -> int:
    print("| Sequences x tokens x keys |", *("{}/{}/{} |".format(*layer) for layer in LAYERS))
    print("|---" * (1 + len(LAYERS)) + "|")
    losses = 0
    for batch in BATCHES:
        cells = [" + ".join("{} x {:,} x {:,}".format(*group) for group in batch)]
        for layer in LAYERS:
            times, chosen = microseconds(layer, batch), is_ours(layer, batch)
            cells.append(f"{times['FA4'] / times['ebbtide']:.2f}" + "*" * chosen)
            losses += chosen and times["ebbtide"] > times["FA4"]
        print("|", " | ".join(cells), "|", flush=True)
    return 1 if losses else 0


if __name__ == "__main__":
    sys.exit(main())
