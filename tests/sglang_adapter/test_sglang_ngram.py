"""SGLang's n-gram worker and its compiled corpus, whose drafts can be a tree at any breadth."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from launches import FLAG, start_scheduler
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
from sglang.srt.speculative import ngram_worker
from transformers import LlamaConfig

from checkpoints import NEMOTRON, QWEN

pytestmark = pytest.mark.slow
CORPUS = [[1, 2, 3, 4], [9, 3, 5, 6, 7], [11, 12, 13, 14, 15]]
# Matches of two lengths that disagree, a match that is too short, none at all, and a chain.
TEXTS = [[1, 2, 3], [5, 6], [20, 21], [11]]
CHAINS = np.tile(np.tri(4), (len(TEXTS), 1, 1))


def draft(model, flag=FLAG, breadth=1, backend=None):
    """Each text's tokens and mask, as the worker hands them to a verify."""
    options = ["--speculative-algorithm=NGRAM", "--speculative-num-draft-tokens=4"]
    options += [
        f"--speculative-ngram-max-bfs-breadth={breadth}",
        "--speculative-ngram-capacity=999",
    ]
    arguments = start_scheduler(*flag, *options, model=model)
    runner = SimpleNamespace(model_config=ModelConfig(str(model)), attn_backend=backend)
    worker = ngram_worker.NGRAMWorker(arguments, 0, 0, SimpleNamespace(model_runner=runner))
    with mock.patch.object(ngram_worker, "bind_eagle_runtime_hooks"):
        worker.init_attention_backends()
    worker.ngram_corpus.batch_put(CORPUS)
    requests = [
        SimpleNamespace(rid=str(n), inflight_steps=1, origin_input_ids_unpadded=x, output_ids=[])
        for n, x in enumerate(TEXTS)
    ]
    tokens, masks = worker._prepare_draft_tokens(SimpleNamespace(reqs=requests))
    assert tokens.dtype == masks.dtype == np.int64
    return tokens.reshape(-1, 4).tolist(), masks.reshape(-1, 4, 4)


@pytest.fixture
def llama(tmp_path):
    LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("model", [QWEN, NEMOTRON], ids=lambda folder: folder.name)
def test_recurrent_layers_get_each_trees_longest_path_as_a_chain(model):
    tokens, masks = draft(model)
    assert tokens == [[3, 5, 6, 4], [6, 7, 0, 0], [21, 0, 0, 0], [11, 12, 13, 14]]
    assert (masks == CHAINS).all()


def test_flash_attention_gets_chains_too(llama):
    backend = object.__new__(FlashAttentionBackend)
    assert (draft(llama, backend=backend)[1] == CHAINS).all()


@pytest.mark.parametrize("case", ["unselected", "wider", "read by attention"])
def test_other_trees_are_left_as_they_are(case, llama):
    given = {"unselected": (QWEN, []), "wider": (QWEN, FLAG, 2), "read by attention": (llama,)}
    _, masks = draft(*given[case])
    assert (masks == CHAINS).all((1, 2)).tolist() == [False, False, False, True]
