"""Makes n-gram drafts the chains that SGLang takes them for at a breadth of 1.

Its corpus still branches where matches of two lengths disagree, and pads with children of the
root. But at that breadth neither the recurrent layers nor FlashAttention read the tree.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
from sglang.srt.speculative.cpp_ngram.ngram_corpus import NgramCorpus

from ebbtide.engines.sglang.selection import current_settings

Integers = npt.NDArray[np.int64]


def starting(start: Callable[[Any], None], worker: Any) -> None:
    start(worker)
    may_branch = worker.draft_token_num > 2  # the root is one of them
    if (
        current_settings()
        and worker.topk == 1
        and may_branch
        and _reads_no_tree(worker.model_runner)
    ):
        worker.ngram_corpus.__class__ = ChainCorpus


def _reads_no_tree(runner: Any) -> bool:
    whole = runner.attn_backend  # which may have a backend for each phase
    backends = (getattr(whole, name, whole) for name in ("prefill_backend", "decode_backend"))
    return mambaish_config(runner.model_config) is not None or any(
        isinstance(backend, FlashAttentionBackend) for backend in backends
    )


class ChainCorpus(NgramCorpus):
    def batch_get(self, *args: Any, **kwargs: Any) -> tuple[Integers, Integers]:
        """Each tree's longest path comes first. Its other tokens follow, since any is a valid
        draft. A row of a mask marks a token and its ancestors, which come before it."""
        tokens, masks = super().batch_get(*args, **kwargs)
        size = self.draft_token_num
        tokens, masks = tokens.reshape(-1, size), masks.reshape(-1, size, size)
        requests = np.arange(len(tokens))
        on_path = masks[requests, masks.sum(2).argmax(1)]
        order = (1 - on_path).argsort(1, kind="stable")
        masks[:] = np.tri(size)
        return tokens[requests[:, None], order].ravel(), masks.ravel()
