"""GLM-5.3-Flash, Kimi-K3, Ling and Qwen4-Exp in SGLang, with the stock engine as the reference."""

import json

import pytest

import flagships
import test_sglang
from test_parity import (
    AGAINST_STOCK,
    CHUNK_KERNEL,
    check_against_stock,
    check_fault_is_caught_untrained,
    kernels,
    on_hopper,
)
from test_sglang import NGRAM, SMALL, STOCK_DELTA_KERNELS

pytestmark = test_sglang.pytestmark
OPTIONS = ["--engine=sglang", "--longest-prompt=500", *SMALL, AGAINST_STOCK]
TRITON = ["--attention-backend=triton"]  # which fails on a model with no attention, as this GLM is
EAGER_PREFILL = "--disable-prefill-cuda-graph"


def with_config(folder, rewrite):
    file = folder / "config.json"
    file.write_text(json.dumps(rewrite(json.loads(file.read_text()))))
    return folder


def text_part_of(model_type, architecture, folder, **fields):
    """SGLang has these models only as the text part of one that also takes images."""
    header = {"model_type": model_type, "architectures": [architecture], "dtype": "bfloat16"}
    header["language_model_only"] = True

    def nest(text):
        del text["architectures"]
        return header | fields | {"text_config": text}

    return with_config(folder, nest)


def glm(folder):
    """It has the heads of one of 8 ranks, for which SGLang has a fused decode."""

    def dense(text):
        kept = {name: value for name, value in text.items() if not name.startswith("index")}
        return kept | {"first_k_dense_replace": text["num_hidden_layers"]}

    with_config(flagships.glm(folder, heads=8), dense)
    unused = {"vision_config": {"swiglu_limit": 10.0, "depth": 1}}
    return text_part_of("glm5_next", "Glm5NextForConditionalGeneration", folder, **unused)


def kimi_k3(folder):
    """It has the heads of one of 8 ranks, as `glm` has."""
    fields = {"architectures": ["KimiK3LinearForCausalLM"]}
    fields["num_experts"] = 8  # SGLang wants a count, though every layer here is dense.
    return with_config(flagships.kimi_k3(folder, heads=12), lambda config: config | fields)


def ling(folder):
    """Its config brings its own class, for a transformers that lacks one."""
    code = "import transformers\nclass Config(transformers.PreTrainedConfig): pass\n"
    (folder / "ling.py").write_text(code)
    own_class = {"auto_map": {"AutoConfig": "ling.Config"}}
    return with_config(flagships.ling(folder), lambda config: config | own_class)


def qwen4_exp(folder):
    with_config(flagships.qwen4_exp(folder), lambda text: text | {"full_attention_interval": 4})
    architecture = "Qwen4ExpForConditionalGeneration"
    return text_part_of("qwen4_exp", architecture, folder)


def check(report, serves_prefill=True):
    check_against_stock(report, trained=False)
    ours, has_chunks = report["ebbtide"], serves_prefill and on_hopper()
    assert ours["cached_prompt_tokens"] > 0
    assert kernels(ours, "ebbtide::delta::deferred_kernel")
    assert kernels(ours, "ebbtide::log::.*write_out_kernel")
    assert bool(kernels(ours, CHUNK_KERNEL)) == has_chunks
    assert not kernels(ours, STOCK_DELTA_KERNELS if has_chunks else "sigmoid_gating")
    assert not kernels(ours, "kda_.*decode")


each_kda_model = pytest.mark.parametrize(
    ("make", "backend"),
    [(glm, []), (kimi_k3, TRITON), (ling, [*TRITON, "--trust-remote-code"])],
    ids=["glm", "kimi_k3", "ling"],
)


@pytest.mark.parametrize("drafts", [[], NGRAM], ids=["plain", "drafts"])
@each_kda_model
def test_sglang_kda_models(make, backend, drafts, parity, tmp_path):
    check(parity(make(tmp_path), *OPTIONS, *backend, EAGER_PREFILL, *drafts))


@each_kda_model
def test_sglang_catches_a_planted_fault(make, backend, parity, tmp_path, sglang_with_a_fault):
    report = parity(make(tmp_path), *OPTIONS, *backend, EAGER_PREFILL, *NGRAM)
    check_fault_is_caught_untrained(report)


def test_sglang_glm_beside_its_prefill_graph(parity, tmp_path):
    graph = "--cuda-graph-backend-prefill=breakable"
    check(parity(glm(tmp_path), *OPTIONS, graph), serves_prefill=False)


def test_sglang_qwen4_exp(parity, tmp_path):
    """The checkpoint has no MTP layer, and SGLang refuses this model n-gram drafts."""
    check(parity(qwen4_exp(tmp_path), *OPTIONS))
