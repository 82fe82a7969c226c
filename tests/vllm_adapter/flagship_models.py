"""The newest hybrids in vLLM's own model classes, and their first layers in transformers."""

import pkgutil
from unittest import mock

import torch
import toy_kda
import transformers
from engine_configs import make_config, ngram
from safetensors.torch import load_file
from toy_engine import DEVICE
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextLinearAttention
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

import flagships
from ebbtide.engines.vllm.layers.families import recurrent_layers

CLASSES = {
    "glm": "vllm.models.glm5next.common.model:Glm5NextForCausalLM",
    "kimi_k3": "vllm.models.kimi_k3.nvidia.model:KimiLinearForCausalLM",
    "ling": "vllm.model_executor.models.bailing_moe_v3:BailingMoeV3ForCausalLM",
    "olmo": "vllm.model_executor.models.olmo_hybrid:OlmoHybridForCausalLM",
    "qwen4_exp": "vllm.models.qwen4_exp.nvidia.model:Qwen4ExpForCausalLM",
}


def stored_weights(folder):
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    return torch.load(folder / "pytorch_model.bin")


def configure(name, folder, drafts=0, **options):
    defaults = {
        "attention_backend": "ebbtide",
        "enable_prefix_caching": False,
        "speculative_config": ngram(drafts) if drafts else None,
        "compilation_config": {"custom_ops": ["none"]},
        "hf_overrides": flagships.LING_OVERRIDES if name == "ling" else {},
    }
    config = make_config(str(folder), **defaults | options)
    if name == "qwen4_exp":
        config.engram_config = None  # Its n-gram embedding would go to pinned memory.
    return config


def load_first_layer(name, folder, config):
    """Builds the whole model, and loads it with vLLM's code."""
    build = pkgutil.resolve_name(CLASSES[name])
    as_on_a_cpu = DEVICE.type == "cpu" and name != "olmo"  # There, vLLM refuses a beta above 1.
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        mock.patch.object(torch.cuda, "Stream"),
        mock.patch.object(current_platform, "is_cpu", return_value=as_on_a_cpu),
        DEVICE,
    ):
        model = build(vllm_config=config)
    assert (
        model.load_weights(stored_weights(folder).items()) >= dict(model.named_parameters()).keys()
    )
    return toy_kda.ready(next(iter(recurrent_layers(config).values())))


def in_transformers(name, folder):
    """The first layer, as a function of `[1, tokens, hidden]`."""
    if name in ("glm", "kimi_k3"):
        return _glms_layer(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    block = model.model.layers[0]
    return block.self_attn if name == "ling" else block.linear_attn


def _glms_layer(folder):
    """transformers lacks Kimi-K3's layer, which is GLM's with the identity in its output gate."""
    prefix, stored = "model.layers.0.self_attn.", stored_weights(folder)
    weights = {key.removeprefix(prefix): x for key, x in stored.items() if key.startswith(prefix)}
    if "g_proj.weight" in weights:
        weights |= {
            "g_a_proj.weight": torch.eye(128),
            "g_b_proj.weight": weights.pop("g_proj.weight"),
        }
    weights["conv1d.weight"] = torch.cat([weights.pop(f"{x}_conv1d.weight") for x in "qkv"])
    weights["A_log"] = weights["A_log"].flatten()
    for key in ("f_a_proj.weight", "f_b_proj.weight", "A_log", "dt_bias"):
        weights[f"forget_gate.{key}"] = weights.pop(key)
    heads = len(weights["forget_gate.A_log"])
    config = transformers.Glm5NextTextConfig(hidden_size=128, linear_num_heads=heads)
    layer = Glm5NextTextLinearAttention(config, 0)
    layer.load_state_dict(weights)
    return layer
