"""The small Kimi-Linear in vLLM's model class, on our layers: can its parity run show a fault?"""

from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
import toy_kda
import transformers
from engine_configs import make_config, ngram
from safetensors.torch import load_file
from toy_engine import DEVICE, Row, ToyEngine
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearForgetGate
from vllm.config import set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype

import untrained
from ebbtide import commit_log
from ebbtide.engines.vllm.layers.families import choose_layers
from ebbtide.engines.vllm.layers.served import LayerLog
from ebbtide.parity import verdict
from planted_fault import faulty_commit

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(DEVICE.type != "cpu", reason="integration/ runs the whole engine"),
    pytest.mark.usefixtures("single_rank", "only_chunks"),
]
SEQUENCES, PROMPT, STEP, LENGTH = 8, 32, 4, 160


class Stepped(torch.nn.Module):
    """Gives a KDA layer whole sequences as a prompt and deferred steps, with all drafts kept."""

    def __init__(self, config, layer, commit):
        super().__init__()
        self.engine, self.commit = ToyEngine(config, layer, SEQUENCES), commit
        self.log = layer.allocate_log(layers=1, rows=SEQUENCES, capacity=16, device=DEVICE)
        self.rows = torch.arange(SEQUENCES, dtype=torch.int32)
        layer.log = LayerLog(self.log, 0, self.rows, None)

    def forward(self, hidden_states, positions):
        torch.manual_seed(0)  # an engine commits all layers at once, so they share their faults
        prompts, answers = hidden_states.view(SEQUENCES, LENGTH, -1).tensor_split([PROMPT], 1)
        outputs = [self.run(prompts, accepts=None)]
        for step in answers.split(STEP, 1):
            outputs.append(self.run(step, accepts=STEP))
            self.commit(self.log, log_rows=self.rows, num_accepted=torch.full_like(self.rows, STEP))
        return torch.cat(outputs, 1).flatten(0, 1)

    def run(self, hidden, accepts):
        rows = [Row(n, hidden.shape[1], accepts) for n in range(SEQUENCES)]
        return self.engine.run(rows, hidden=hidden.flatten(0, 1)).view_as(hidden)


def plain_attention(layer, positions, q, latent, shared_key, out, *layer_name):
    """Stands in for the MLA layer's kernels."""
    expanded = layer.kv_b_proj(latent)[0].unflatten(1, (layer.num_heads, -1))
    k, v = expanded.tensor_split([layer.qk_nope_head_dim], 2)
    k = torch.cat([k, shared_key.expand(-1, layer.num_heads, -1)], 2)
    q, k, v = (x.unflatten(0, (SEQUENCES, LENGTH)).transpose(1, 2) for x in (q, k, v))
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.scale)
    out.copy_(attended.transpose(1, 2).reshape_as(out))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return untrained.kimi_linear(tmp_path_factory.mktemp("kimi"))


@pytest.fixture(scope="module")
def text(folder):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = tokenizer.encode(topics["specialnames"], add_special_tokens=False)
    return torch.tensor(ids[: SEQUENCES * LENGTH]).view(SEQUENCES, LENGTH)


def answer_logprobs(logits, text):
    return logits.float().log_softmax(2)[:, PROMPT:-1].gather(2, text[:, PROMPT + 1 :, None])


@torch.no_grad()
def in_transformers(folder, text, dtype=torch.float32):
    model = transformers.KimiLinearForCausalLM.from_pretrained(folder, dtype=dtype)
    return answer_logprobs(model(text, use_cache=False).logits, text)


@pytest.fixture(scope="module")
def exact(folder, text):
    return in_transformers(folder, text)


@pytest.fixture(scope="module")
def rounding(folder, text, exact):
    """The mean error that bf16 causes."""
    return (in_transformers(folder, text, torch.bfloat16) - exact).abs().mean()


@pytest.fixture
def in_vllm(folder, text, as_on_a_gpu, monkeypatch):
    from vllm.models.kimi_k3.nvidia import mla, model

    monkeypatch.setenv("VLLM_KIMI_K3_GEMM_AR", "0")  # which would import CuTe's DSL
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    monkeypatch.setattr(mla.MultiHeadLatentAttention, "_attention", plain_attention)

    @torch.no_grad()
    def run(commit):
        config = make_config(
            str(folder),
            attention_backend="ebbtide",
            enable_prefix_caching=False,
            speculative_config=ngram(STEP - 1),
            compilation_config={"custom_ops": ["none"]},
        )
        as_on_a_gpu(choose_layers, config)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            kimi = model.KimiLinearForCausalLM(vllm_config=config)
        loaded = kimi.load_weights(load_file(folder / "model.safetensors").items())
        assert loaded == dict(kimi.named_parameters()).keys()
        toy_kda.ready(kimi)
        for block in kimi.model.layers[:-1]:
            block.self_attn = Stepped(config, block.self_attn, commit)
        logits = kimi.compute_logits(kimi(text.flatten(), torch.arange(text.numel())))
        return answer_logprobs(logits.unflatten(0, text.shape), text)

    return run


def test_it_agrees_with_transformers_unless_the_fault_is_planted(in_vllm, exact, rounding):
    sound, faulty = ((in_vllm(each) - exact).abs().mean() for each in (commit_log, faulty_commit))
    assert sound <= verdict.LIMITS["mean_error"] * rounding
    assert faulty > 2 * verdict.LIMITS["mean_error"] * rounding


@pytest.mark.parametrize("memory", [1, 100])
def test_the_state_matters(memory, folder, text, exact, rounding, monkeypatch):
    """It is made to forget within about `memory` tokens."""
    gate = KimiLinearForgetGate.forward
    monkeypatch.setattr(KimiLinearForgetGate, "forward", lambda *x: gate(*x).clamp(max=-1 / memory))
    assert (in_transformers(folder, text) - exact).abs().mean() > 5 * rounding
