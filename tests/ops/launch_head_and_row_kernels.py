"""Launches the deferred kernels of 16-bit and split states, for tests that watch a process."""

import itertools
from dataclasses import replace

import torch
from op_checks import draw

from ebbtide import commit_log, export_states, flush_log
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.ops.library import has_warpgroup_mma

CASES = [
    DeltaCase(key_heads=1),  # in two teams
    DeltaCase(key_heads=60, group=3),  # in one
    DeltaCase(key_heads=1, decay="bounded"),
    DeltaCase(key_heads=180, group=1, decay="channel"),
    MambaCase(groups=30, group=3),  # a group's last CTA has one head
    MambaCase(groups=1, group=3, dim=48),  # a warp has one tile, and others none
]
STATES = [{"state_dtype": torch.float16}]
if has_warpgroup_mma(0):
    STATES += [{"split": True}]
for case, state, tokens in itertools.product(CASES, STATES, (1, 4, 8, 16)):
    if tokens == 16 and case.channels > 2048:
        continue  # The longest steps have one kernel.
    lengths = {"lengths": (tokens, tokens // 2 + 1, tokens), "slot_columns": tokens}
    op, a = draw("deferred", replace(case, **state, **lengths, page_padding=0, seed=2), "cuda")
    log, rows, slots, pools = a["log"], a["log_rows"], a["slots"], [a["state"]]
    for _ in range(2):
        assert op(**a).float().isfinite().all()
        commit_log(log, log_rows=rows)
        slots[0] = 10**6
    export_states(log, pools, torch.zeros_like(slots[-1:]), log_rows=rows[-1:], slots=slots[-1:])
    flush_log(log, pools, log_rows=rows, slots=slots)
torch.cuda.synchronize()
