"""Launches each of prefill's kernels once, for tests that watch a fresh process."""

import itertools

import torch

from ebbtide import prefill_delta_rule
from ebbtide.checks.delta_cases import DeltaCase

GATES = [{}, {"decay": "bounded"}, {"decay": "channel"}, {"decay": "channel", "raw_gates": False}]

# Without and with enough empty sequences for a CTA to take a whole head.
for gates, empty in itertools.product([*GATES, {"key_dim": 96, "value_dim": 192}], (0, 70)):
    case = DeltaCase((1200, 17, 70, *[0] * empty), key_heads=1, slot_columns=2, **gates)
    for arguments in (case.prefill("cuda"), case.normed_prefill("cuda")):
        if gates == {"decay": "channel"}:
            arguments["dt_bias"][:, ::64] = 100
        assert prefill_delta_rule(**arguments).isfinite().all()
        arguments["slots"][1] = arguments["checkpoint_slots"][2] = 10**6
        prefill_delta_rule(**arguments)
# Long enough for GDN's sequences to be cut into pieces.
case = DeltaCase((5000, 70), key_heads=1, slot_columns=2, fp8=True)
prefill_delta_rule(**case.prefill("cuda"))
prefill_delta_rule(**case.normed_prefill("cuda"))
torch.cuda.synchronize()
