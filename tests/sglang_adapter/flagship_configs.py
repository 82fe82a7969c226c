"""Four layers of each flagship hybrid, with its released recurrent heads."""

import json

COMMON = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 4}
COMMON |= {"vocab_size": 1024, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
COMMON |= {"max_position_embeddings": 4096, "dtype": "bfloat16"}
MLA = COMMON | {"kv_lora_rank": 512, "first_k_dense_replace": 4, "num_nextn_predict_layers": 1}

GLM = MLA | {"gate_lower_bound": -5.0, "index_head_dim": 128, "index_n_heads": 32}
GLM |= {"index_topk": 2048, "num_key_value_heads": 64}

KIMI_K3 = MLA | {"num_attention_heads": 96, "num_key_value_heads": 96, "mla_use_nope": True}
KIMI_K3 |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
KIMI_K3["linear_attn_config"] = {
    "kda_layers": [1, 2, 3],
    "full_attn_layers": [4],
    "num_heads": 96,
    "head_dim": 128,
    "short_conv_kernel_size": 4,
    "gate_lower_bound": -5.0,
    "use_full_rank_gate": True,
}

LING = MLA | {"num_attention_heads": 32, "layer_group_size": 4, "short_conv_kernel_size": 4}
LING |= {"no_kda_lora": True, "kda_safe_gate": True, "kda_lower_bound": -5.0}

QWEN4_EXP = COMMON | {"num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 256}
QWEN4_EXP |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "num_experts": 16}
QWEN4_EXP |= {"full_attention_interval": 4}
QWEN4_EXP |= {"ple_layer_ids": [2], "ngram_vocab_size_base": 1000, "output_gate_type": "sigmoid"}
QWEN4_EXP |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
QWEN4_EXP |= {"indexer_budget": 2048, "indexer_compress_ratio": 4, "partial_rotary_factor": 0.25}

CONFIGS = {  # by model type, with the architecture
    "glm5_next": (
        "Glm5NextForConditionalGeneration",
        {"text_config": GLM, "vision_config": {"swiglu_limit": 10.0, "depth": 1}},
    ),
    "kimi_k3": ("KimiK3ForConditionalGeneration", {"text_config": KIMI_K3}),
    "bailing_hybrid": ("BailingMoeV3ForCausalLM", LING),
    "qwen4_exp": ("Qwen4ExpForConditionalGeneration", {"text_config": QWEN4_EXP}),
}


def write(model_type, folder):
    architecture, config = CONFIGS[model_type]
    header = {"model_type": model_type, "architectures": [architecture], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(header | config))
    return folder
