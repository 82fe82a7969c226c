"""Makes n-gram drafts real chains, as SGLang assumes they are at a breadth of 1.

SGLang's corpus still returns a tree there: it branches where matches of two lengths disagree, and
pads with children of the root. But at that breadth the recurrent layers and FlashAttention ignore
the tree's mask, and would verify those tokens as a chain.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.selection import current_settings


def wrap_start(stock: Callable[..., None], worker: api.NGRAMWorker) -> None:
    stock(worker)
    may_branch = worker.draft_token_num > 2  # the root is one of them
    if (
        current_settings()
        and worker.topk == 1
        and may_branch
        and _ignores_the_tree(worker.model_runner)
    ):
        worker.ngram_corpus.__class__ = ChainCorpus


def _ignores_the_tree(runner: api.ModelRunner) -> bool:
    whole = runner.attn_backend  # which may have a backend for each phase
    backends = (getattr(whole, name, whole) for name in ("prefill_backend", "decode_backend"))
    return api.mambaish_config(runner.model_config) is not None or any(
        isinstance(backend, api.FlashAttentionBackend) for backend in backends
    )


class ChainCorpus(api.NgramCorpus):
    def batch_get(self, *args: object, **kwargs: object) -> tuple[api.Integers, api.Integers]:
        """Puts each tree's longest path first. Its other tokens follow, as any is a valid draft.

        A row of a mask marks a token and its ancestors, which come before it.
        """
        tokens, masks = super().batch_get(*args, **kwargs)
        size = self.draft_token_num
        tokens, masks = tokens.reshape(-1, size), masks.reshape(-1, size, size)
        requests = np.arange(len(tokens))
        on_path = masks[requests, masks.sum(2).argmax(1)]
        order = (1 - on_path).argsort(1, kind="stable")
        masks[:] = np.tri(size)
        return tokens[requests[:, None], order].ravel(), masks.ravel()
