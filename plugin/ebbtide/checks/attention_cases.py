"""Random arguments for paged attention."""

import itertools
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from ebbtide.checks.draw import Arguments

FLOAT8 = torch.float8_e4m3fn
FLOAT8_NAN = 0x7F
# vLLM keeps K beside V, with a page's slots or its heads outermost. SGLang keeps two pools.
Layout = Literal["token-major", "head-major", "separate"]


@dataclass(frozen=True)
class AttentionCase:
    """A batch for `paged_attention`. Queries are exact in e4m3, and page 0 is never used."""

    sequences: tuple[tuple[int, int], ...] = ((1, 100), (1, 17))  # each as (new tokens, all keys)
    _: KW_ONLY
    kv_heads: int = 2
    group: int = 4
    head_size: int = 128
    page_size: int = 16
    layout: Layout = "token-major"
    query_dtype: torch.dtype = torch.bfloat16
    poisoned: bool = True  # every byte of the cache that holds no key is NaN
    seed: int = 0

    def draw(self, device: torch.device | str) -> Arguments:
        generator = torch.Generator(device).manual_seed(self.seed)
        tokens, lengths = zip(*self.sequences, strict=True)
        seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
        counts = -(-seq_lens // self.page_size)
        used = torch.arange(int(counts.max()), device=device) < counts[:, None]
        pages = int(counts.sum()) + 1
        table = torch.zeros_like(used, dtype=torch.int32)
        table[used] = torch.randperm(pages - 1, generator=generator, device=device).int() + 1

        def normal(*shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
            return values.to(FLOAT8)

        slots, heads, size = self.page_size, self.kv_heads, self.head_size
        if self.layout == "separate":
            k_cache, v_cache = normal(2, pages, slots, heads, size)
        elif self.layout == "head-major":
            k_cache, v_cache = normal(pages, heads, slots, 2 * size).transpose(1, 2).chunk(2, -1)
        else:
            k_cache, v_cache = normal(pages, slots, heads, 2 * size).chunk(2, -1)
        if self.poisoned:
            filled = seq_lens.new_zeros(pages)
            firsts = torch.arange(used.shape[1], device=device, dtype=torch.int32) * slots
            filled[table[used]] = (seq_lens[:, None] - firsts)[used]
            empty = torch.arange(slots, device=device) >= filled[:, None]
            for cache in (k_cache, v_cache):
                cache.view(torch.uint8)[empty] = FLOAT8_NAN

        q = normal(sum(tokens), heads * self.group, size).to(self.query_dtype)
        out_dtype = torch.float16 if self.query_dtype == torch.float16 else torch.bfloat16
        return {
            "q": q,
            "k_cache": k_cache,
            "v_cache": v_cache,
            "block_table": table,
            "seq_lens": seq_lens,
            "cu_seqlens": seq_lens.new_tensor([0, *itertools.accumulate(tokens)]),
            "max_query_len": max(tokens),
            "out": torch.full_like(q, torch.nan, dtype=out_dtype),
        }
