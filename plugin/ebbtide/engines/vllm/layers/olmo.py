"""OLMo Hybrid's GDN layer, on our kernels."""

from ebbtide.engines.vllm.api import OlmoHybridGatedDeltaNetAttention
from ebbtide.engines.vllm.layers.gdn import EbbtideGatedDeltaNet


class EbbtideOlmoGatedDeltaNet(EbbtideGatedDeltaNet, OlmoHybridGatedDeltaNetAttention):
    """vLLM's layer is Qwen's, with projections of its own and all of it inside one op."""
