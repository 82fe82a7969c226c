"""Small models of the families that have no trained one here, with random weights."""

import shutil

import torch
import transformers
from safetensors.torch import save_file

from checkpoints import KIMI, NEMOTRON

SIZES = {"vocab_size": 1024, "hidden_size": 128, "bos_token_id": 0, "eos_token_id": 0}
HYBRID = SIZES | {"num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 256}
# With fewer heads, a Mamba-2 projection's width is no multiple of 8. Inductor then sometimes pads
# it, which the next piece of vLLM's graph refuses.
MAMBA_HEADS = 8
HYBRID |= {"mamba_n_heads": MAMBA_HEADS, "mamba_expand": 4}
HYBRID |= {"mamba_d_head": 64, "mamba_n_groups": 1, "mamba_chunk_size": 128}
TRANSFORMER = SIZES | {"num_hidden_layers": 2, "intermediate_size": 256, "head_dim": 64}
TRANSFORMER |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def _write(folder, config, sharp=False):
    """With `sharp`, attention is far from uniform and matters to the output."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for mixer in (module for module in model.modules() if hasattr(module, "A_log")):
        # Outputs then come mostly from a state with a long memory.
        torch.nn.init.uniform_(mixer.A_log, -3, 0)
        torch.nn.init.uniform_(mixer.dt_bias, -3, -1)
        torch.nn.init.normal_(mixer.conv1d.weight, std=0.5)
        for weight in (mixer.in_proj.weight, mixer.out_proj.weight):
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    for attention in (module for module in model.modules() if sharp and hasattr(module, "q_proj")):
        for weight in attention.parameters():
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    model.bfloat16().save_pretrained(folder)
    return with_tokenizer(folder)


def with_tokenizer(folder):
    for tokenizer_file in NEMOTRON.glob("tokenizer*"):
        shutil.copyfile(tokenizer_file, folder / tokenizer_file.name)
    return folder


def mamba2(folder):
    """This model has no attention layer."""
    heads = {"num_heads": MAMBA_HEADS, "expand": 4, "head_dim": 64, "state_size": 128}
    heads |= {"n_groups": 1, "chunk_size": 128}
    return _write(folder, transformers.Mamba2Config(num_hidden_layers=2, **heads, **SIZES))


def falcon_h1(folder):
    """Each layer has attention beside its mixer, whose state size is the largest."""
    mixer = {"mamba_d_ssm": 512, "mamba_d_state": 256, "head_dim": 128, "lm_head_multiplier": 2.0}
    return _write(folder, transformers.FalconH1Config(num_hidden_layers=2, **mixer, **HYBRID))


def granite(folder):
    config = transformers.GraniteMoeHybridConfig(
        num_hidden_layers=3,
        layer_types=["mamba", "attention", "mamba"],
        num_local_experts=0,
        shared_intermediate_size=256,
        position_embedding_type="nope",
        attention_multiplier=0.1,
        logits_scaling=0.5,
        mamba_d_state=128,
        **HYBRID,
    )
    return _write(folder, config)


def draw_weights(weights, bounded=False):
    """Draws a delta-rule model's weights in place, and gives them back.

    Each projection keeps its input's scale, so most of the output has been through a state. Its
    channels remember for one token to several thousand, whether or not the gate is `bounded`.
    """
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight.uniform_(*(0, 0.3) if bounded else (-3, 0))
        elif name.endswith("dt_bias"):
            weight.uniform_(*(-9, -2) if bounded else (-6, 1))
        elif weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    return weights


def kda_checkpoint(weights):
    """From transformers' names to those of the released checkpoints."""
    stored = {}
    for name, weight in weights.items():
        name = name.replace("forget_gate.", "")
        parts = {name: weight}
        if "conv1d" in name:
            names = [name.replace("conv1d", f"{part}_conv1d") for part in "qkv"]
            parts = dict(zip(names, weight.chunk(3), strict=True))
        stored |= {key: part.bfloat16() for key, part in parts.items()}
    return stored


def save_weights(weights, folder):
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return with_tokenizer(folder)


def kimi_linear(folder):
    """Writes the released checkpoint's format, with no experts."""
    torch.manual_seed(0)
    model = transformers.KimiLinearForCausalLM(transformers.KimiLinearConfig.from_pretrained(KIMI))
    shutil.copyfile(KIMI / "config.json", folder / "config.json")
    return save_weights(kda_checkpoint(draw_weights(model.state_dict())), folder)


def llama(folder):
    return _write(folder, transformers.LlamaConfig(**TRANSFORMER), sharp=True)


def gemma2(folder):
    """A window in every other layer. The softcap is loose, as transformers' SDPA leaves it out."""
    config = transformers.Gemma2Config(
        sliding_window=100,
        query_pre_attn_scalar=64,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=None,
        **TRANSFORMER,
    )
    return _write(folder, config, sharp=True)


def dflash(folder):
    """The config alone, of a drafter for the small Qwen."""
    config = transformers.Qwen3Config(
        **TRANSFORMER | {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 256},
        architectures=["DFlashDraftModel"],
        dtype="bfloat16",
        block_size=8,
        num_target_layers=4,
        dflash_config={"mask_token_id": 1, "target_layer_ids": [0, 2]},
    )
    config.save_pretrained(folder)
    return folder
