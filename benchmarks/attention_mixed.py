"""Prints our attention's speed-up over FlashAttention-4 in batches like a server's, on Hopper."""

import sys
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from ebbtide import AttentionPlan, paged_attention
from ebbtide.bench import timing
from ebbtide.bench.layers import PEER_FP8_ERROR, sharing
from ebbtide.bench.peers.attention import flash_attention_4
from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.checks.oracle import relative_error
from ebbtide.ops.attention import MAX_DECODE_TOKENS


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    page_size: int  # A hybrid model's pages are as large as its recurrent state.


class Group(NamedTuple):
    """Sequences whose keys are spread evenly from a quarter of `keys` to 1.75 times as many."""

    sequences: int
    tokens: int
    keys: int

    def __str__(self) -> str:
        return "{} x {:,} x {:,}".format(*self)

    def lengths(self) -> list[tuple[int, int]]:
        shares = (
            0.25 + 1.5 * ((0.5 + index * GOLDEN_RATIO) % 1) for index in range(self.sequences)
        )
        return [(self.tokens, round(self.keys * share)) for share in shares]


GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples spread evenly, and in no order.
LONGEST = 131_072  # the model's limit
LAYERS_IN_A_PASS = 6
LAYERS = [
    *(Layer(16, 4, 256, 1088), Layer(24, 4, 256, 1600)),
    *(Layer(40, 8, 128, 2048), Layer(32, 2, 128, 4224)),
]
BATCHES = [
    *(
        [Group(count, tokens, keys)]
        for tokens in (1, 4)
        for count in (1, 16, 128)
        for keys in (1024, 8192)
    ),
    [Group(48, 4, 2048), Group(4, 4, 32_768)],
    *([Group(1, tokens, keys)] for tokens, keys in ((32, 1024), (64, 32_768), (2048, 2048))),
    [Group(8, 4, 2048), Group(1, 100, 100)],
    [Group(128, 1, 1024), Group(1, 512, 512)],
    [Group(128, 4, 1024), Group(1, 2048, 2048)],
    [Group(32, 4, 32_768), Group(1, 2048, 32_768)],
]


def microseconds(layer: Layer, batch: list[Group]) -> dict[str, float]:
    """Each is called as in vLLM, where a step's CUDA graph is captured for the longest context."""
    case = AttentionCase(
        tuple(lengths for group in batch for lengths in group.lengths()),
        kv_heads=layer.kv_heads,
        group=layer.heads // layer.kv_heads,
        head_size=layer.head_size,
        page_size=layer.page_size,
        poisoned=False,
    )
    layers = [replace(case, seed=seed).draw("cuda") for seed in range(LAYERS_IN_A_PASS)]
    layers, longest = sharing(layers, ("seq_lens", "cu_seqlens")), {}
    if layers[0]["max_query_len"] <= MAX_DECODE_TOKENS:
        longest = {"max_seqlen_k": LONGEST}
        for a in layers:
            unused = LONGEST // layer.page_size + 1 - a["block_table"].shape[1]
            a["block_table"] = pad(a["block_table"], (0, unused))
    theirs = [partial(flash_attention_4(0, a), **longest) for a in layers]
    theirs[0]()
    expected = layers[0]["out"].double()
    layers[0]["out"].zero_()
    if not relative_error(paged_attention(**layers[0]), expected) <= PEER_FP8_ERROR:
        sys.exit(f"the two outputs differ for {layer} and {batch}")
    plan = AttentionPlan()
    ours = [partial(paged_attention, **a, plan=plan) for a in layers]
    return timing.microseconds_per_call({"ebbtide": ours, "FA4": theirs})


def main() -> None:
    print(
        f"| Sequences x tokens x keys, on an {torch.cuda.get_device_name()} |",
        *("{}/{}/{} |".format(*layer) for layer in LAYERS),
    )
    print("|---" * (1 + len(LAYERS)) + "|")
    for batch in BATCHES:
        cells = [" + ".join(map(str, batch))]
        for layer in LAYERS:
            times = microseconds(layer, batch)
            cells.append(f"{times['ebbtide']:,.1f} µs ({times['FA4'] / times['ebbtide']:.2f}x)")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
