"""The shapes of released models, for running an engine on random weights."""

import json
from pathlib import Path
from typing import Any

DEFAULT = "qwen3.5-9b"

# This is the language model alone, with one MTP layer.
_QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_LAYER_PATTERN = ["linear_attention"] * 3 + ["full_attention"]

_QWEN3_5_SIZES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "qwen3.5-9b": {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": False,
    },
    "qwen3.5-27b": {
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        "tie_word_embeddings": False,
    },
}

# M is a Mamba-2 layer, - an MLP and * attention. The MTP layer is our addition.
_NEMOTRON_3_NANO_4B = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "dtype": "bfloat16",
    "mamba_ssm_cache_dtype": "float32",
    "hybrid_override_pattern": "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
    "num_nextn_predict_layers": 1,
    "mtp_hybrid_override_pattern": "*",
    "vocab_size": 131_072,
    "max_position_embeddings": 65_536,
    "hidden_size": 3136,
    "intermediate_size": 12_544,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 96,
    "mamba_head_dim": 80,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
}


def _qwen3_5(sizes: dict[str, Any]) -> dict[str, Any]:
    layers = _LAYER_PATTERN * (sizes["num_hidden_layers"] // len(_LAYER_PATTERN))
    interval = len(_LAYER_PATTERN)  # SGLang reads this in place of the list.
    return _QWEN3_5 | sizes | {"layer_types": layers, "full_attention_interval": interval}


SHAPES = {name: _qwen3_5(sizes) for name, sizes in _QWEN3_5_SIZES.items()}
SHAPES["nemotron-3-nano-4b"] = _NEMOTRON_3_NANO_4B
NAMES = ", ".join(SHAPES)


def write_config(shape: str, folder: Path) -> Path:
    """Makes `folder` a model for an engine's `load_format="dummy"` and `skip_tokenizer_init`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[shape], indent=1))
    return folder
