"""Our attention's error against float64, beside that of vLLM's FlashAttention-3 and -4."""

import json
import os
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

from ebbtide import paged_attention
from ebbtide.bench.peers.attention import flash_attention_3, flash_attention_4
from ebbtide.checks import attention_oracle as oracle
from ebbtide.checks.attention_cases import FLOAT8, AttentionCase
from ebbtide.checks.oracle import relative_error
from ebbtide.ops.attention import TWO_PART_ROWS
from ebbtide.ops.library import has_warpgroup_mma

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 5, 11, 17, 23, 29)
KEYS = (1024, 8192, 32_768, 131_072)
TOKENS = {"decode": 1, "verify": 4, "wide": 8, "widest": 16, "follow-up": 21, "prefill": 1024}
PAGE_SIZE = 64

pytestmark = [
    *(pytest.mark.gpu, pytest.mark.slow),
    pytest.mark.parametrize("tokens", TOKENS.values(), ids=TOKENS),
]


@pytest.fixture
def compare(request):
    """With EBBTIDE_REPORTS set, adds each pair of errors to a file in that folder."""
    if not has_warpgroup_mma(torch.cuda.current_device()):
        pytest.skip("FlashAttention-3 needs Hopper")

    def run(a, **labels):
        exact, _ = oracle.expected(a)
        ours = relative_error(paged_attention(**a), exact)
        flash_attention_3(0, a)()
        theirs = {"FA3": relative_error(a["out"], exact)}
        # FlashAttention-4 takes no scales, so they go into its softmax's and onto its output.
        q_scale, k_scale, v_scale = (float(a.get(f"{name}_scale", 1)) for name in "qkv")
        flash_attention_4(0, a)(softmax_scale=q_scale * k_scale * a["q"].shape[-1] ** -0.5)
        theirs["FA4"] = relative_error(a["out"].double() * v_scale, exact)
        if folder := os.environ.get("EBBTIDE_REPORTS"):
            record = {"test": request.node.name, "ebbtide": ours, **theirs, **labels}
            with Path(folder, "attention_accuracy.jsonl").open("a") as file:
                print(json.dumps(record), file=file)
        rows = a["max_query_len"] * a["q"].shape[1] // a["k_cache"].shape[2]
        ratio = 1 if rows <= TWO_PART_ROWS else oracle.PEER_ERROR_RATIO
        assert all(ours <= ratio * error < 0.1 for error in theirs.values())

    return run


@pytest.fixture(scope="module")
def activations():
    """Each chosen layer's q, k and v. Text past the model's context comes in separate windows."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    captured = {layer: [] for layer in LAYERS}

    def capture(module, q, k, v, *args, **kwargs):
        if module.layer_idx in captured:
            captured[module.layer_idx].append([x[0].transpose(0, 1) for x in (q, k, v)])
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register("capture", capture)
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModel.from_pretrained(
            MODEL, dtype=torch.bfloat16, attn_implementation="capture"
        )
    except OSError as error:
        pytest.skip(str(error).splitlines()[0])
    text = torch.tensor(tokenizer("\n".join(topics.values())).input_ids, device="cuda")
    text = text.repeat(1 + max(KEYS) // len(text))[: max(KEYS)]
    with torch.no_grad():
        for window in text.split(model.config.max_position_embeddings):
            model.cuda()(window[None], use_cache=False)
    return {
        layer: list(map(torch.cat, zip(*each, strict=True))) for layer, each in captured.items()
    }


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize(("batch", "keys"), [*((2, keys) for keys in KEYS), (64, KEYS[0])])
def test_random_inputs(head_size, tokens, batch, keys, compare):
    case = AttentionCase(
        ((tokens, keys),) * batch, group=8, head_size=head_size, page_size=PAGE_SIZE, poisoned=False
    )
    a = case.draw("cuda")
    compare(a | {"q": a["q"].to(FLOAT8)})


@pytest.mark.parametrize("keys", KEYS)
def test_a_models_activations(tokens, keys, activations, compare):
    ends = range(keys, keys - 16, -1) if tokens <= 16 else [keys]
    for layer, (q, k, v) in activations.items():
        q = torch.cat([q[end - tokens : end] for end in ends])
        a = {"out": torch.empty_like(q), "max_query_len": tokens}
        for name, values in (("q", q), ("k", k[:keys]), ("v", v[:keys])):
            least = values.abs().max().float() / torch.finfo(FLOAT8).max
            # With a power of two, an output rounds alike before and after its scale.
            a[f"{name}_scale"] = scale = 2 ** least.log2().ceil()
            a[name] = (values.float() / scale).to(FLOAT8)
        for name in "kv":
            a[f"{name}_cache"] = a.pop(name).unflatten(0, (-1, PAGE_SIZE))
        whole = {"dtype": torch.int32, "device": "cuda"}
        a["block_table"] = torch.arange(keys // PAGE_SIZE, **whole).repeat(len(ends), 1)
        a["seq_lens"] = torch.tensor(ends, **whole)
        a["cu_seqlens"] = torch.arange(len(ends) + 1, **whole) * tokens
        compare(a, layer=layer)
