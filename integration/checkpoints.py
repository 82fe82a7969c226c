"""The small models, rewritten into the other forms that operators load."""

import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

QWEN = Path(__file__).parent / "models" / "qwen3_5"
NEMOTRON = QWEN.with_name("nemotron_h")
KIMI = QWEN.with_name("kimi_linear")  # only a config
FP8_MAX = 448


def _read():
    return json.loads((QWEN / "config.json").read_text()), load_file(QWEN / "model.safetensors")


def _write(folder, config, weights):
    for tokenizer_file in QWEN.glob("tokenizer*"):
        shutil.copyfile(tokenizer_file, folder / tokenizer_file.name)
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: value.clone().contiguous() for name, value in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _prefixes(weights, suffix):
    return [name.removesuffix(suffix) for name in weights if name.endswith(suffix)]


def qwen3_next(folder):
    """Projections interleaved by key head, and each MLP as identical experts."""
    config, weights = _read()
    key_heads, experts = config["linear_num_key_heads"], 8

    def interleave(*parts):
        return torch.cat([part.unflatten(0, (key_heads, -1)) for part in parts], 1).flatten(0, 1)

    keys = key_heads * config["linear_key_head_dim"]
    for layer in _prefixes(weights, "qkv.weight"):
        qkv, z, b, a = (weights.pop(f"{layer}{name}.weight") for name in ("qkv", "z", "b", "a"))
        weights[f"{layer}qkvz.weight"] = interleave(*qkv.tensor_split((keys, 2 * keys)), z)
        weights[f"{layer}ba.weight"] = interleave(b, a)

    generator = torch.Generator().manual_seed(0)
    for mlp in _prefixes(weights, "down_proj.weight"):
        # The routed experts give half, and the shared one, whose gate is sigmoid(0), the rest.
        router = torch.randn(experts, config["hidden_size"], generator=generator).bfloat16()
        weights[f"{mlp}gate.weight"] = router / 16
        weights[f"{mlp}shared_expert_gate.weight"] = torch.zeros_like(router[:1])
        for name in ("gate_proj", "up_proj", "down_proj"):
            weight = weights[f"{mlp}shared_expert.{name}.weight"] = weights.pop(
                f"{mlp}{name}.weight"
            )
            for expert in range(experts):
                weights[f"{mlp}experts.{expert}.{name}.weight"] = weight / (
                    1 + (name == "down_proj")
                )

    del config["mamba_ssm_dtype"]  # Qwen3-Next's state is bf16
    config |= {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": config["intermediate_size"],
        "shared_expert_intermediate_size": config["intermediate_size"],
    }
    return _write(folder, config, weights)


def conditional_generation(folder):
    """The class of the released checkpoints, with an untrained vision tower."""
    text, weights = _read()
    text["rope_parameters"] |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    del text["architectures"]
    vision = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text,
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        architectures=["Qwen3_5ForConditionalGeneration"],
        dtype="bfloat16",
    )
    weights = {re.sub(r"^model\.", "model.language_model.", k): v for k, v in weights.items()}
    tower = transformers.Qwen3_5VisionModel(config.vision_config).bfloat16()
    weights |= tower.state_dict(prefix="model.visual.")
    return _write(folder, json.loads(config.to_json_string()), weights)


def static_fp8(folder):
    """GDN's large projections in FP8, with one calibrated scale for each weight and input."""
    config, weights = _read()
    model = transformers.AutoModelForCausalLM.from_pretrained(QWEN, dtype=torch.float32)
    ignored = _prefixes(weights, ".weight")

    def quantise(name, module):
        def hook(_, inputs):
            scale = module.weight.abs().max() / FP8_MAX
            weights[f"{name}.weight"] = (module.weight / scale).to(torch.float8_e4m3fn)
            weights[f"{name}.weight_scale"] = scale
            weights[f"{name}.input_scale"] = 2 * inputs[0].abs().max() / FP8_MAX

        ignored.remove(name)
        module.register_forward_pre_hook(hook)

    for name, module in model.named_modules():
        if re.search(r"linear_attn\.(in_proj_qkv|in_proj_z|out_proj)$", name):
            quantise(name, module)
    tokenizer = transformers.AutoTokenizer.from_pretrained(QWEN)
    with torch.no_grad():
        model(torch.tensor([tokenizer.encode(json.__doc__)]), use_cache=False)
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "ignored_layers": ignored,
    }
    return _write(folder, config, weights)


def lora(folder, rank=8):
    """A random adapter on every projection of the GDN layers, and the model that it amounts to."""
    config, weights = _read()
    adapter, merged, factors = folder / "adapter", folder / "merged", {}
    targets = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
    generator = torch.Generator().manual_seed(0)
    for name in _prefixes(weights, ".weight"):
        if name.rpartition(".")[2] in targets:
            weight = weights[f"{name}.weight"].float()
            down = torch.randn(rank, weight.shape[1], generator=generator) / rank**0.5
            up = torch.randn(len(weight), rank, generator=generator) * weight.std() / 4
            down, up = down.bfloat16(), up.bfloat16()
            weights[f"{name}.weight"] = weight + up.float() @ down.float()
            factors[f"base_model.model.{name}.lora_A.weight"] = down
            factors[f"base_model.model.{name}.lora_B.weight"] = up
    adapter.mkdir(), merged.mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    return adapter, _write(merged, config, weights)


def disturbed(model, folder):
    """A model of the same shape, in which every weight differs."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    weights = {name: 0.8 * x + 0.01 for name, x in load_file(model / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
