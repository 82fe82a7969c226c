"""Prints our attention's speed-up over FlashAttention-4 in batches like a server's, on Hopper."""

import sys
from functools import partial
from typing import NamedTuple

from ebbtide import paged_attention
from ebbtide.bench import timing
from ebbtide.bench.layers import PEER_FP8_ERROR
from ebbtide.bench.peers.attention import flash_attention_4
from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.checks.oracle import relative_error


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    page_size: int  # A hybrid model's pages are as large as its recurrent state.


# Each group in a batch is a count of sequences, and each one's new tokens and keys.
Batch = tuple[tuple[int, int, int], ...]

LAYERS = [
    *(Layer(16, 4, 256, 1088), Layer(24, 4, 256, 1600)),
    *(Layer(40, 8, 128, 2048), Layer(32, 2, 128, 4224)),
]
BATCHES: list[Batch] = [
    *(((1, tokens, keys),) for tokens, keys in ((32, 1024), (64, 32_768), (2048, 2048))),
    ((8, 4, 2048), (1, 100, 100)),
    ((128, 1, 1024), (1, 512, 512)),
    ((128, 4, 1024), (1, 2048, 2048)),
    ((32, 4, 32_768), (1, 2048, 32_768)),
    ((8, 4, 4096),),
    ((48, 4, 2048), (16, 4, 16_384)),
]


def sequences_of(batch: Batch) -> tuple[tuple[int, int], ...]:
    return tuple((tokens, keys) for count, tokens, keys in batch for _ in range(count))


def microseconds(layer: Layer, batch: Batch) -> dict[str, float]:
    """Each gets its queries as in vLLM, and FlashAttention-4 chooses its own split of the keys."""
    a = AttentionCase(
        sequences_of(batch),
        kv_heads=layer.kv_heads,
        group=layer.heads // layer.kv_heads,
        head_size=layer.head_size,
        page_size=layer.page_size,
        poisoned=False,
    ).draw("cuda")
    ours, out = partial(paged_attention, **a), a["out"].clone()
    theirs = flash_attention_4(0, a | {"out": out})
    theirs()
    if not relative_error(ours(), out.double()) <= PEER_FP8_ERROR:
        sys.exit(f"the two outputs differ for {layer} and {batch}")
    return timing.microseconds_per_call({"ebbtide": [ours] * 2, "FA4": [theirs] * 2})


def main() -> None:
    print("| Sequences x tokens x keys |", *("{}/{}/{} |".format(*layer) for layer in LAYERS))
    print("|---" * (1 + len(LAYERS)) + "|")
    for batch in BATCHES:
        cells = [" + ".join("{} x {:,} x {:,}".format(*group) for group in batch)]
        for layer in LAYERS:
            times = microseconds(layer, batch)
            cells.append(f"{times['FA4'] / times['ebbtide']:.2f}")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
