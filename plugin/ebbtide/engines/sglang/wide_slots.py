"""Has SGLang clear and copy states 16 bytes at a time.

It uses PyTorch's indexing, whose time goes by the count of elements and not by their size. The
results are the same, bit for bit.
"""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch

from ebbtide.engines.sglang import api

WIDE = torch.complex128  # PyTorch's only type of 16 bytes


def wrap_slot_operation(
    stock: Callable[..., None], pool: api.MambaPool, *args: object, **kwargs: object
) -> None:
    cache = pool.mamba_cache
    states = cache.temporal
    offsets = (states.storage_offset(), states.shape[-1], *states.stride()[:-1])
    if states.stride(-1) == 1 and all(x * states.itemsize % WIDE.itemsize == 0 for x in offsets):
        pool = copy.copy(pool)  # Other threads may be reading the pool itself.
        pool.mamba_cache = api.MambaPool.State(conv=cache.conv, temporal=states.view(WIDE))
    stock(pool, *args, **kwargs)
