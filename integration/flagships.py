"""Small models of the newest hybrids, with their released head sizes and random weights.

Each function writes a checkpoint with the released names, and gives its folder. GLM has neither its
sparse attention nor its hyper-connections, whose kernels come from outside the engine.
"""

import json

import torch
import transformers
from safetensors.torch import load_file

from checkpoints import KIMI
from untrained import SIZES, draw_weights, kda_checkpoint, save_weights, with_tokenizer

SMALL = SIZES | {"pad_token_id": 0, "num_hidden_layers": 4, "dtype": "bfloat16"}
DENSE = SMALL | {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
LING = {"model_type": "bailing_hybrid", "architectures": ["BailingMoeV3ForCausalLM"]}
LING |= {"layer_group_size": 4, "first_k_dense_replace": 4, "num_nextn_predict_layers": 0}
LING |= {"short_conv_kernel_size": 4, "no_kda_lora": True, "use_bias": False}
LING |= {"kda_safe_gate": True, "kda_lower_bound": -5.0, "rope_theta": 6e6}
LING |= {"kv_lora_rank": 512, "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
LING |= {"v_head_dim": 128, "gated_attention_proj_granularity_type": "head_wise"}
# transformers overwrites Ling's head_dim with its MLA's, where vLLM expects that of the KDA layers.
LING_OVERRIDES = {"head_dim": 128}
# The names under which transformers saves OLMo's norms, and those that vLLM loads.
OLMO_NORMS = {
    "attention_layer_norm": "input_layernorm",
    "feedforward_layer_norm": "post_attention_layernorm",
}


def glm(folder, heads=4):
    config = transformers.Glm5NextTextConfig(
        **DENSE,
        architectures=["Glm5NextForCausalLM"],
        layer_types=["linear_attention"] * 4,
        mlp_layer_types=["dense"] * 4,
        linear_num_heads=heads,
        mhc=False,
        mla_use_nope=True,
    )
    torch.manual_seed(0)
    weights = transformers.Glm5NextTextModel(config).state_dict()
    weights = {f"model.{name}": x for name, x in weights.items() if "_hc." not in name}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    config.save_pretrained(folder)
    return save_weights(kda_checkpoint(draw_weights(weights, bounded=True)), folder)


def kimi_k3(folder, heads=4):
    """Its text model, which is Kimi-Linear with a bounded decay and a full-rank output gate."""
    config = json.loads((KIMI / "config.json").read_text())
    gates = {"use_full_rank_gate": True, "gate_lower_bound": -5.0}
    config["linear_attn_config"] |= gates | {"num_heads": heads}
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = transformers.KimiLinearForCausalLM(transformers.KimiLinearConfig(**config))
    weights = draw_weights(model.state_dict(), bounded=True)
    for name in [name for name in weights if name.endswith("g_a_proj.weight")]:
        first, second = weights.pop(name), weights.pop(name.replace("g_a_", "g_b_"))
        weights[name.replace("g_a_", "g_")] = second @ first
    # `parity` would hold a safetensors file to the weights of transformers' Kimi-Linear.
    torch.save(kda_checkpoint(weights), folder / "pytorch_model.bin")
    return with_tokenizer(folder)


def ling(folder, heads=4):
    """Written from its shapes, since the transformers that SGLang pins lacks this model."""
    config = DENSE | LING | LING_OVERRIDES
    config |= {"num_attention_heads": heads, "num_key_value_heads": heads}
    (folder / "config.json").write_text(json.dumps(config))

    hidden, inner, width = config["hidden_size"], config["intermediate_size"], 128 * heads
    kda = {f"{part}_proj.weight": (width, hidden) for part in "qkvfg"}
    kda |= {f"{part}_conv1d.weight": (width, 1, 4) for part in "qkv"}
    kda |= {"b_proj.weight": (heads, hidden), "A_log": heads, "dt_bias": width}
    kda |= {"o_norm.weight": 128, "o_proj.weight": (hidden, width)}
    mla = {"q_proj.weight": (192 * heads, hidden), "kv_a_proj_with_mqa.weight": (576, hidden)}
    mla |= {"kv_a_layernorm.weight": 512, "kv_b_proj.weight": (2 * width, 512)}
    mla |= {"g_proj.weight": (heads, hidden), "dense.weight": (hidden, width)}
    rest = {f"mlp.{part}_proj.weight": (inner, hidden) for part in ("gate", "up")}
    rest |= {"mlp.down_proj.weight": (hidden, inner), "input_layernorm.weight": hidden}
    rest |= {"post_attention_layernorm.weight": hidden}

    embeddings = ("lm_head.weight", "model.word_embeddings.weight")
    shapes = dict.fromkeys(embeddings, (config["vocab_size"], hidden))
    shapes["model.norm.weight"] = hidden
    for layer, attention in enumerate((kda, kda, kda, mla)):
        own = rest | {f"attention.{name}": shape for name, shape in attention.items()}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    torch.manual_seed(0)
    weights = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    return save_weights(draw_weights(weights, bounded=True), folder)


def olmo(folder, heads=2):
    sizes = {"linear_key_head_dim": 96, "linear_value_head_dim": 192}
    sizes |= {"linear_num_key_heads": heads, "linear_num_value_heads": heads}
    attention = {"num_attention_heads": 1, "num_key_value_heads": 1}
    weights = _saved(transformers.OlmoHybridConfig(**DENSE | attention, **sizes), folder)
    for layer in range(3):  # transformers cuts the conv into equal parts
        names = [f"model.layers.{layer}.linear_attn.{part}_conv1d.weight" for part in "qkv"]
        conv = torch.cat([weights[name] for name in names]).tensor_split([96 * heads, 192 * heads])
        weights |= {name: part.clone() for name, part in zip(names, conv, strict=True)}
    for saved, wanted in OLMO_NORMS.items():
        weights = {name.replace(saved, wanted): weight for name, weight in weights.items()}
    return save_weights(weights, folder)


def qwen4_exp(folder, heads=2):
    """Its second layer has an n-gram embedding, whose conv keeps a history."""
    config = transformers.Qwen4ExpTextConfig(
        **SMALL,
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_num_key_heads=heads,
        linear_num_value_heads=2 * heads,
        num_experts=4,
        num_experts_per_tok=4,  # A choice among experts would turn rounding into large errors.
        moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
        output_gate_type="sigmoid",
        hc_lowrank=64,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        ple_layer_ids=[2],
        ngram_vocab_size_base=500,
        split_ngram_parts=2,
        indexer_n_heads=4,
        indexer_kv_heads=1,
        indexer_head_dim=128,
        indexer_budget=2048,  # So would a choice among keys.
        indexer_compress_ratio=4,
    )
    return save_weights(_saved(config, folder), folder)


def _saved(config, folder):
    """Draws a model and saves it. Gives the weights as they are stored."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    draw_weights({name: weight.data for name, weight in model.named_parameters()})
    model.bfloat16().save_pretrained(folder)
    return {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
