"""The attention shapes that are timed."""

from dataclasses import dataclass
from typing import Literal

from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.ops.attention import MAX_DECODE_TOKENS

PAGE_SIZE = 64
# Query heads, KV heads and head size.
NEMOTRON_H, NEMOTRON_3, QWEN_27B, QWEN_NEXT = (32, 8, 128), (32, 2, 128), (24, 4, 256), (16, 2, 256)
GRANITE = (32, 8, 64)


@dataclass(frozen=True)
class Shape:
    batch: int
    tokens: int
    context: int
    heads: int
    kv_heads: int
    head_size: int
    mixed: bool = False  # one sequence has `context` keys, and the others 512 to 4,096

    @property
    def work(self) -> Literal["decode", "verify", "prefill"]:
        if self.tokens > MAX_DECODE_TOKENS:
            return "prefill"
        return "verify" if self.tokens > 1 else "decode"

    @property
    def contexts(self) -> list[int]:
        short = [512 * (1 + index % 8) for index in range(self.batch - 1)]
        return [self.context, *short] if self.mixed else [self.context] * self.batch

    @property
    def cache_bytes(self) -> int:
        return sum(self.contexts) * self.kv_heads * 2 * self.head_size

    @property
    def operations(self) -> int:
        """Of both products, for the keys that the causal mask leaves."""
        hidden = self.tokens * (self.tokens - 1) // 2
        pairs = sum(self.tokens * context - hidden for context in self.contexts)
        return 4 * pairs * self.heads * self.head_size

    def case(self, seed: int) -> AttentionCase:
        return AttentionCase(
            tuple((self.tokens, context) for context in self.contexts),
            kv_heads=self.kv_heads,
            group=self.heads // self.kv_heads,
            head_size=self.head_size,
            page_size=PAGE_SIZE,
            poisoned=False,
            seed=seed,
        )


_MODELS = (NEMOTRON_H, NEMOTRON_3, QWEN_27B, QWEN_NEXT)
_TWO_MODELS = (NEMOTRON_H, QWEN_27B)
_SMALL_LOADS = [(1, 1, 512), (128, 1, 256), (1, 32, 1024), (1, 512, 512), (8, 1024, 1024)]
_SMALL_LOADS += [(1, 64, 32_768)]
TARGETED = [
    *(Shape(64, 1, 8192, *model) for model in _MODELS),
    Shape(64, 1, 131_072, *QWEN_NEXT, mixed=True),
    *(Shape(1, 1, 32_768, *model) for model in _MODELS),
    *(Shape(64, 4, 8192, *model) for model in _TWO_MODELS),
    *(Shape(1, 8192, 8192, *model) for model in _TWO_MODELS),
    *(Shape(1, 2048, 32_768, *model) for model in _TWO_MODELS),
]
REPORTED = [
    *(Shape(*load, *model) for load in _SMALL_LOADS for model in _TWO_MODELS),
    *(Shape(64, 4, 8192, *model) for model in (NEMOTRON_3, QWEN_NEXT)),
    Shape(64, 1, 8192, *GRANITE),
    Shape(1, 8192, 8192, *GRANITE),
]
