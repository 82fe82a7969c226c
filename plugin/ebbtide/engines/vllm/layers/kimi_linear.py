"""Kimi-Linear's KDA layer, on our kernels."""

from ebbtide.engines.vllm.api import KimiGatedDeltaNetAttention
from ebbtide.engines.vllm.layers.kimi import KimiLayer


class EbbtideKimiDeltaAttention(KimiLayer, KimiGatedDeltaNetAttention):
    """vLLM's prefill for it takes GDN's metadata as it is."""
