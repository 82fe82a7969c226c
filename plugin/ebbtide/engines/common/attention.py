"""Which attention layers our kernels can take."""

import torch

from ebbtide.engines.common.rules import NEEDS_HOPPER
from ebbtide.ops.attention import HEAD_SIZES
from ebbtide.ops.library import has_warpgroup_mma, unsupported_device_reason


def head_size_limit(key_size: int, value_size: int) -> str | None:
    if key_size not in HEAD_SIZES or value_size != key_size:
        return f"the head size isn't {', '.join(map(str, HEAD_SIZES[:-1]))} or {HEAD_SIZES[-1]}"
    return None


def gpu_limit() -> str | None:
    if problem := unsupported_device_reason(torch.device("cuda")):
        return problem
    return None if has_warpgroup_mma(torch.cuda.current_device()) else NEEDS_HOPPER
