"""An fp32 checkpoint as two planes of fp16, in the kernels' layout.

`csrc/state_log/planes.cuh` describes it. A row's exponent is 0 while its checkpoint is plain.
"""

import torch
from torch import Tensor

TOP_EXPONENT = 14  # of a row's largest value, once it is scaled
LEAST_EXPONENT, MOST_EXPONENT = 15, 254
# From [plane, head, tile, half, pair, row, fragment, lane, channel] to the order in memory.
STORED_ORDER = (1, 2, 0, 6, 4, 3, 7, 5, 8)


def _planes_of(page: Tensor) -> Tensor:
    """A view of a page, `[heads, V, K]`, with the axes that STORED_ORDER starts from."""
    heads, rows, channels = page.shape
    sizes = 2, heads, rows // 16, 2, 4, 2, channels // 16, 4, 4
    stored = page.view(torch.float16).view([sizes[axis] for axis in STORED_ORDER])
    return stored.permute([STORED_ORDER.index(axis) for axis in range(len(sizes))])


def _scales(exponents: Tensor) -> Tensor:
    return ((exponents.int() - TOP_EXPONENT) << 23).view(torch.float32)[..., None]


def split(page: Tensor, exponents: Tensor, state: Tensor) -> None:
    """Writes `state` into `page` as planes, and its rows' exponents into `exponents`."""
    largest = state.abs().nan_to_num(0).amax(-1)
    exponents.copy_((largest.view(torch.int32) >> 23).clamp(LEAST_EXPONENT, MOST_EXPONENT))
    scaled = state / _scales(exponents)
    high, planes = scaled.half(), _planes_of(page)
    planes.copy_(torch.stack([high, (scaled - high).half()]).view(planes.shape))


def read(page: Tensor, exponents: Tensor | None, planes: int = 2) -> Tensor:
    """The checkpoint in a plain or split page. A step reads only one of its planes."""
    if exponents is None or not exponents.any():
        return page
    return _planes_of(page)[:planes].float().sum(0).reshape(page.shape) * _scales(exponents)
