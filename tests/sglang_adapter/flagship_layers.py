"""SGLang's layers of GLM-5.3-Flash, Kimi-K3, Ling and Qwen4-Exp, in each form of projections."""

from functools import partial
from unittest import mock

import torch
from sglang.srt.configs.bailing_hybrid import BailingHybridConfig
from sglang.srt.configs.glm5_next import Glm5NextTextConfig
from sglang.srt.configs.kimi_linear import KimiLinearConfig
from sglang.srt.configs.qwen4_exp import Qwen4ExpTextConfig
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.models.bailing_moe_v3 import BailingKDA
from sglang.srt.models.glm5_next import Glm5NextLinearAttention
from sglang.srt.models.kimi_k3 import KimiK3DeltaAttention
from sglang.srt.models.qwen3_5 import Qwen3_5GatedDeltaNet
from toy_runner import HIDDEN

LOWER_BOUND = -5.0


def quantisation(name):
    """It changes which projections a layer fuses, and leaves their weights as they are."""
    config = mock.Mock(spec=["get_name", "get_quant_method", "is_linear_unquantized"])
    config.get_name.return_value = name
    config.get_quant_method = lambda layer, prefix: UnquantizedLinearMethod()
    config.is_linear_unquantized = lambda prefix: not prefix.endswith(".qkv_proj")
    return config


def glm(heads=2, quantised=None):
    config = Glm5NextTextConfig(linear_num_heads=heads, gate_lower_bound=LOWER_BOUND)
    return Glm5NextLinearAttention(0, HIDDEN, config, quantised and quantisation(quantised))


def kimi_k3(heads=2, quantised=None, full_rank_gate=True):
    linear = {"head_dim": 128, "num_heads": heads, "short_conv_kernel_size": 4}
    linear |= {"gate_lower_bound": LOWER_BOUND, "use_full_rank_gate": full_rank_gate}
    linear |= {"kda_layers": [1], "full_attn_layers": []}
    config = KimiLinearConfig(linear_attn_config=linear, dtype=torch.get_default_dtype())
    layer = KimiK3DeltaAttention(0, HIDDEN, config, quantised and quantisation(quantised))
    layer._merge_bfa_weights()  # as its loader does
    return layer


def ling(heads=2, quantised=None, no_kda_lora=True, kda_safe_gate=True):
    config = BailingHybridConfig(
        num_attention_heads=heads,
        short_conv_kernel_size=4,
        no_kda_lora=no_kda_lora,
        kda_safe_gate=kda_safe_gate,
        kda_lower_bound=LOWER_BOUND,
    )
    quant_config = quantised and quantisation(quantised)
    return BailingKDA(0, HIDDEN, config, quant_config, reduce_results=False)


def qwen4_exp(key_heads=1):
    """It has three value heads to a key head, and gates its norm with a sigmoid."""
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": 3 * key_heads}
    config = Qwen4ExpTextConfig(
        hidden_size=HIDDEN, output_gate_type="sigmoid", dtype=torch.float32, **heads
    )
    return Qwen3_5GatedDeltaNet(config, 0)


USUAL = {"glm": glm, "kimi_k3": kimi_k3, "ling": ling, "qwen4_exp": qwen4_exp}
OTHERS = {
    "glm-fused-gates": partial(glm, quantised="fp8"),
    "glm-unfused": partial(glm, quantised="awq"),
    "kimi_k3-quantised": partial(kimi_k3, quantised="mxfp4"),
    "kimi_k3-low-rank": partial(kimi_k3, full_rank_gate=False),
    "kimi_k3-unfused": partial(kimi_k3, quantised="mxfp4", full_rank_gate=False),
    "ling-beta-apart": partial(ling, quantised="fp8"),
    "ling-low-rank-unbounded": partial(ling, no_kda_lora=False, kda_safe_gate=False),
}
RELEASED = {  # with each one's value heads on one of 8 ranks
    "glm": (partial(glm, 64), 8),
    "kimi_k3": (partial(kimi_k3, 96), 12),
    "ling": (partial(ling, 32), 4),
    "qwen4_exp": (partial(qwen4_exp, 16), 6),
}
