"""`ebbtide bench kda-prefill`: a prompt's KDA layer beside vLLM's for GLM-5.3-Flash and Kimi-K3."""

from dataclasses import replace

from ebbtide.bench.suites import prefill
from ebbtide.bench.suites.kda import ALL_GLM_HEADS, GLM_HEADS, KIMI_HEADS
from ebbtide.bench.targets import Target

_LOADS = ((1, 512), (1, 8192), (8, 1024))
_SHAPES = [
    prefill.Shape(prefill.KDA_LAYER, *load, heads, heads)
    for heads in (GLM_HEADS, KIMI_HEADS, ALL_GLM_HEADS)
    for load in _LOADS
]
SUITE = replace(
    prefill.SUITE,
    shapes=_SHAPES,
    quick_shapes=[shape for shape in _SHAPES if shape.key_heads != ALL_GLM_HEADS],
    targets=lambda outcome: [Target("FlashKDA")],
)
