"""Launches each kind of kernel in Mamba-2's prefill, for tests that watch a fresh process."""

import torch

from ebbtide import prefill_mamba
from ebbtide.checks.mamba_cases import MambaCase

PROMPTS = (1100, 17, 2, 5)  # The first is cut, and the last becomes padding.
for fields, empty in [
    ({}, 0),  # with helpers, on Hopper
    ({"dstate": 256}, 0),
    ({}, 140),  # two blocks to a warp
    ({"dstate": 256, "dtype": torch.float16, "state_dtype": torch.bfloat16}, 0),
    ({"dstate": 24, "dim": 16, "conv_width": 2}, 0),
]:
    a = MambaCase((*PROMPTS, *[0] * empty), groups=1, **fields).prefill("cuda")
    a["slots"][3] = 10**6
    offsets = torch.zeros_like(a["slots"])
    offsets[0] = 600
    checkpoints = {"checkpoint_offsets": offsets, "checkpoint_slots": torch.zeros_like(offsets)}
    assert prefill_mamba(**a | checkpoints | {"null_slot": -1}).isfinite().all()
torch.cuda.synchronize()
