"""The checkpoints that parity refuses, and the reference that it chooses for the others."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import checkpoints
import untrained
from checkpoints import KIMI, NEMOTRON, QWEN
from ebbtide.bench.engine import model_shapes
from ebbtide.harness.reports import CommandError
from ebbtide.parity import memory, models, reference, weights
from ebbtide.parity.text import read_text
from ebbtide_entry.command import app

GIB = 2**30
MLP = "model.layers.1.mlp.down_proj"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(QWEN, tmp_path / "model")


def configure(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def rename(folder, new_name):
    """Drops a weight whose new name is None."""
    stored = load_file(folder / "model.safetensors")
    renamed = {new_name(key): value.clone() for key, value in stored.items() if new_name(key)}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})


def refusal(*options):
    line = ["parity", "--engine=transformers", *map(str, options)]
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 2
    return result.stderr


def check(folder):
    return weights.check(str(folder), models.read_config(str(folder)))


def choose(against, folder, original=None):
    config = models.read_config(str(folder))
    return reference.choose(against, str(folder), config, original and str(original))


@pytest.mark.parametrize("against", ["fp32", "stock"])
def test_weights_under_other_names(against, folder):
    rename(folder, "_orig_mod.{}".format)
    message = refusal("--model", folder, "--against", against)
    assert "lacks 56 of its weights" in message
    assert "It has _orig_mod.lm_head.weight instead" in message


def test_a_reference_that_lacks_one_weight(folder):
    rename(folder, lambda key: None if key.startswith(MLP) else key)
    assert f"such as {MLP}.weight" in refusal("--model", QWEN, "--reference", folder)
    with pytest.raises(CommandError, match="lacks 1 of its weights"):
        models.load(str(folder), torch.float32)


def test_a_quantised_checkpoint_has_its_own_names_but_needs_every_layer(folder):
    configure(folder, quantization_config={"quant_method": "gptq", "bits": 4})
    rename(folder, lambda key: key.replace("_proj.weight", "_proj.qweight"))
    assert check(folder)
    rename(folder, lambda key: None if key.startswith(MLP) else key)
    with pytest.raises(CommandError, match=f"lacks 1 of its weights.*{MLP}"):
        check(folder)


def test_every_shard_is_read(tmp_path):
    models.load(str(QWEN), torch.bfloat16).save_pretrained(tmp_path, max_shard_size="1MB")
    assert check(tmp_path)
    lost = max(tmp_path.glob("model-*.safetensors"))
    lost.unlink()
    with pytest.raises(CommandError, match=lost.name):
        check(tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: NEMOTRON,
        *(checkpoints.qwen3_next, checkpoints.conditional_generation, checkpoints.static_fp8),
        *(untrained.mamba2, untrained.falcon_h1, untrained.granite, untrained.kimi_linear),
        *(untrained.llama, untrained.gemma2),
    ],
)
def test_sound_checkpoints_pass(make, tmp_path, monkeypatch):
    # Other tests leave vLLM's own config classes registered, which parity's process never has.
    monkeypatch.setattr(transformers.CONFIG_MAPPING, "_extra_content", {})
    assert check(make(tmp_path))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"intermediate_size": 7}, "don't fit its config.json: model.layers.0.mlp.down_proj"),
        ({"hidden_size": "256"}, "hidden_size"),
        ({"hidden_size": -1}, "can't load the model in"),
        ({"vocab_size": 100}, "has a vocabulary of 100"),
        ({"vocab_size": 0}, "its vocab_size is 0"),
        ({"num_attention_heads": 0}, "can't load the model in"),
        ({"hidden_act": "none"}, "can't load the model in"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"quantization_config": {"quant_method": "fp8"}}, "--reference, or use --against stock"),
    ],
    ids=str,
)
def test_a_wrong_config(fields, message, folder):
    configure(folder, **fields)
    assert message in refusal("--model", folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b"{}", "can't load the tokenizer in"),
        ("tokenizer.json", b"[", "can't load the tokenizer in"),
        ("tokenizer_config.json", b"[]", "can't load the tokenizer in"),
        ("config.json", b"[]", "can't load the model in"),
        ("model.safetensors", (QWEN / "model.safetensors").read_bytes()[:100_000], "can't load"),
    ],
    ids=range(5),
)
def test_a_damaged_file(name, content, message, folder):
    (folder / name).write_bytes(content)
    assert message in refusal("--model", folder)


def test_no_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    assert "no usable tokenizer" in refusal("--model", folder)
    with pytest.raises(CommandError, match=r"tokenizer from one of: \(1\)"):
        models.tokenise(str(KIMI), "text")


def test_a_null_quantisation_is_none(folder):
    configure(folder, quantization_config=None)
    assert choose("auto", folder).against == "fp32"
    assert models.load(str(folder), torch.float32).dtype == torch.float32


def test_a_reference_with_another_vocabulary(folder):
    configure(folder, vocab_size=2048)
    assert "can't be the original" in refusal("--model", QWEN, "--reference", folder)


@pytest.mark.parametrize("piece", [read_text(None)[:50_000], " " * 999 + "a"], ids=len)
def test_only_the_start_of_a_long_text_is_tokenised(piece, monkeypatch):
    text, lengths = piece * (8_000_000 // len(piece)), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(QWEN)

    def encode(text, **options):
        lengths.append(len(text))
        return tokenizer.encode(text, **options)

    spy = SimpleNamespace(encode=encode)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: spy)
    expected = tokenizer.encode(text[:200_000], add_special_tokens=False)[:1000]
    assert models.tokenise(str(QWEN), text, most=1000) == expected
    assert sum(lengths) < len(text) / 20


def test_stock_is_the_reference_where_fp32_cannot_fit(tmp_path, monkeypatch):
    large = model_shapes.write_config("qwen3.5-27b", tmp_path)  # 100 GiB in fp32
    monkeypatch.setattr(memory, "available_bytes", lambda: 200 * GIB)
    assert choose("auto", large) == ("fp32", "")
    assert choose("stock", large) == ("stock", "")
    monkeypatch.setattr(memory, "available_bytes", lambda: 100 * GIB)
    for original in (None, large):
        against, note = choose("auto", large, original)
        assert against == "stock"
        assert "100.0 GiB is available" in note
    with pytest.raises(CommandError, match="GiB is available; use --against stock"):
        choose("fp32", large)


def test_stock_is_the_reference_for_a_model_that_only_the_engine_knows(folder):
    code = "from transformers import PreTrainedConfig\nclass Own(PreTrainedConfig): pass\n"
    (folder / "own.py").write_text(code)
    configure(folder, model_type="own", auto_map={"AutoConfig": "own.Own"})
    with pytest.raises(CommandError, match="custom code"):
        models.read_config(str(folder))
    config = models.read_config(str(folder), trusted=True)
    assert reference.choose("auto", str(folder), config, None).against == "stock"
    assert not weights.check(str(folder), config)
