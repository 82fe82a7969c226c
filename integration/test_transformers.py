"""patch_transformers, beside the same model unpatched."""

import copy
import pickle
import runpy
import sys
from contextlib import suppress
from inspect import signature
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, Qwen3_5MoeTextConfig

import checkpoints
from checkpoints import NEMOTRON, QWEN
from ebbtide import patch_transformers
from ebbtide.parity import models
from ebbtide.transformers import _patch_target

FOLDERS = {
    "qwen3_5": lambda folder: QWEN,
    "qwen3_next": checkpoints.qwen3_next,
    "nemotron_h": lambda folder: NEMOTRON,
}
STEPS = 6


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "ebbtide"
        return func(*args, **kwargs or {})


@pytest.fixture(params=FOLDERS)
def stock(request, device, tmp_path):
    return models.load(str(FOLDERS[request.param](tmp_path)), torch.float32).to(device)


def prompts(model):
    """Gives two prompts, the second padded on the left."""
    text = models.tokenise(model.name_or_path, pytest.approx.__doc__)
    ids = torch.tensor([text[:80], text[100:180]], device=model.device)
    mask = torch.ones_like(ids)
    mask[1, :9] = 0
    return {"input_ids": ids, "attention_mask": mask}


def generate(model, **options):
    options |= {"max_new_tokens": STEPS, "min_new_tokens": STEPS, "do_sample": False}
    with OurCalls() as calls:
        result = model.generate(
            **prompts(model),
            **options,
            return_dict_in_generate=True,
            output_logits=True,
            pad_token_id=0,
        )
    return result.sequences, torch.stack(result.logits), calls.count


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_is_the_same_and_only_the_patched_model_runs_our_ops(beams, stock):
    ours = patch_transformers(patch_transformers(copy.deepcopy(stock)))
    tokens, logits, calls = generate(ours, num_beams=beams)
    stock_tokens, stock_logits, stock_calls = generate(stock, num_beams=beams)
    assert torch.equal(tokens, stock_tokens)
    torch.testing.assert_close(logits, stock_logits, rtol=0, atol=2e-3)
    mamba = stock.config.model_type == "nemotron_h"
    assert (calls, stock_calls) == (4 * (STEPS - 1) if mamba else 3 * STEPS, 0)


@torch.no_grad()
@pytest.mark.parametrize("folder", [QWEN, NEMOTRON], ids=lambda folder: folder.name)
def test_in_bf16_it_is_as_close_to_fp32_as_stock_is(folder, device, fast_bf16):
    exact, stock = (
        models.load(str(folder), dtype).to(device) for dtype in (torch.float32, torch.bfloat16)
    )
    ours = patch_transformers(copy.deepcopy(stock))
    ids = torch.tensor(
        models.tokenise(str(folder), pytest.approx.__doc__)[:600], device=device
    ).view(4, -1)

    def logprobs(model):
        """Runs a prompt in two parts, and then single steps."""
        cache = DynamicCache(config=model.config)
        keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        parts = ids.split([70, 50, *[1] * 30], 1)
        logits = [model(part, use_cache=True, **{keyword: cache}).logits for part in parts]
        return torch.cat(logits, 1).float().log_softmax(2)

    exact, stock, ours = map(logprobs, (exact, stock, ours))
    for tokens in (slice(120), slice(120, None)):
        own, theirs = ((x - exact)[:, tokens].abs().mean() for x in (ours, stock))
        assert own <= 1.15 * theirs


@torch.no_grad()
def test_a_mixture_of_experts():
    sizes = {
        "hidden_size": 64,
        "vocab_size": 32,
        "num_hidden_layers": 4,
        "moe_intermediate_size": 16,
    }
    config = Qwen3_5MoeTextConfig(
        **sizes, num_experts=8, linear_num_key_heads=1, linear_num_value_heads=2
    )
    model, ids = AutoModelForCausalLM.from_config(config).eval(), torch.arange(32)[None]
    expected = model(ids).logits
    patch_transformers(model)
    with OurCalls() as calls:
        torch.testing.assert_close(model(ids).logits, expected, rtol=0, atol=1e-4)
    assert calls.count == 3


MIXER = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 64}
MAMBA_MODELS = {
    "bamba": MIXER | ATTENTION | {"attn_layer_indices": [1]},
    "falcon_h1": MIXER | ATTENTION | {"mamba_d_ssm": 128},
    "granitemoehybrid": MIXER | ATTENTION | {"layer_types": ["mamba", "attention"]},
    "mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 16},
    "zamba2": ATTENTION | {"n_mamba_heads": 8, "layers_block_type": ["mamba", "hybrid"]},
}


@torch.no_grad()
@pytest.mark.parametrize("model_type", MAMBA_MODELS)
def test_other_mamba_models_run_prompts_and_steps_on_our_ops(model_type, device, fast_bf16):
    """Each mixer is compared alone, since it adds little to an untrained model's logits."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "vocab_size": 32, "num_hidden_layers": 2}
    config = AutoConfig.for_model(model_type, **sizes, **MAMBA_MODELS[model_type])
    stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().to(device)
    ours, ids = patch_transformers(copy.deepcopy(stock)), torch.randint(32, (2, 50), device=device)

    def first_mixers_outputs(model):
        mixers, outputs = [x for x in model.modules() if hasattr(x, "A_log")], []
        mixers[0].D.zero_()
        mixers[0].register_forward_hook(lambda layer, inputs, out: outputs.append(out.float()))
        cache = DynamicCache(config=model.config)
        names = ("cache", "cache_params", "past_key_values")
        keyword = next(x for x in names if x in signature(model.forward).parameters)
        with OurCalls() as calls:
            for part in ids.split([40, 9, 1], 1):
                model(part, use_cache=True, **{keyword: cache})
        assert calls.count == (3 * len(mixers) if model is ours else 0)
        return outputs

    for own, theirs in zip(*map(first_mixers_outputs, (ours, stock)), strict=True):
        assert (own - theirs).norm() < 0.02 * theirs.norm()


def test_gradients_come_from_transformers(device):
    stock = models.load(str(QWEN), torch.float32).to(device)
    ours, ids = patch_transformers(copy.deepcopy(stock)), prompts(stock)["input_ids"]
    for model in (stock, ours):
        model(ids, labels=ids, use_cache=False).loss.backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ours, stock)))


@torch.no_grad()
def test_an_interrupted_layer_leaves_other_models_alone():
    stock = models.load(str(QWEN), torch.float32)
    ours = patch_transformers(copy.deepcopy(stock))
    ours.model.layers[0].linear_attn.in_proj_z.register_forward_hook(
        Mock(side_effect=KeyboardInterrupt)
    )
    with pytest.raises(KeyboardInterrupt):
        generate(ours)
    assert generate(stock)[2] == 0


@torch.no_grad()
def test_packed_sequences_are_left_to_transformers():
    model = patch_transformers(models.load(str(QWEN), torch.float32))
    layer, hidden = model.model.layers[0].linear_attn, torch.randn(1, 10, model.config.hidden_size)
    with OurCalls() as calls, suppress(ValueError):  # transformers may refuse packed input
        layer(hidden, cu_seq_lens_q=torch.tensor([0, 4, 10], dtype=torch.int32))
    assert calls.count == 0


@torch.no_grad()
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_patched_and_has_its_own_weights(duplicate, monkeypatch):
    model = patch_transformers(models.load(str(QWEN), torch.float32))
    layer, hidden = model.model.layers[0].linear_attn, torch.randn(1, 5, model.config.hidden_size)
    expected, other = layer(hidden), duplicate(layer)
    layer.out_proj.weight.zero_()
    place = _patch_target(type(layer), "torch_chunk_gated_delta_rule")
    monkeypatch.setattr(*place, getattr(*place).__wrapped__)  # as in a new process
    with OurCalls() as calls:
        assert torch.equal(other(hidden), expected)
    assert calls.count == 1


@torch.no_grad()
def test_a_patched_layer_still_compiles_whole():
    model = patch_transformers(models.load(str(QWEN), torch.float32))
    layer, hidden = model.model.layers[0].linear_attn, torch.randn(1, 5, model.config.hidden_size)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(hidden), layer(hidden), rtol=1e-3, atol=1e-4)


def test_what_cannot_be_served_is_refused_and_left_alone(stock, monkeypatch):
    with pytest.raises(ValueError, match="Linear has none of the layers Qwen3_5GatedDeltaNet"):
        patch_transformers(torch.nn.Linear(1, 1))
    last = [layer for layer in stock.modules() if hasattr(layer, "A_log")][-1]
    with monkeypatch.context() as patch:
        patch.setattr(last, "head_k_dim" if hasattr(last, "head_k_dim") else "ssm_state_size", 999)
        with pytest.raises(ValueError, match=r"can't be served: .*999"):
            patch_transformers(stock)
    with monkeypatch.context() as patch:
        for name in ("torch_chunk_gated_delta_rule", "mamba2_selective_state_update"):
            patch.delattr(sys.modules[type(last).__module__], name, raising=False)
        with pytest.raises(RuntimeError, match=r"has no \w+, through which \w+ is patched"):
            patch_transformers(stock)
    assert generate(stock)[2] == 0


def test_the_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example"])
    with OurCalls() as calls:
        runpy.run_path(str(Path(__file__).parents[1] / "examples/generate_with_transformers.py"))
    assert "A function definition is an executable statement" in capsys.readouterr().out
    assert calls.count > 100
