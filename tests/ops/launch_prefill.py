"""Launches each of prefill's kernels once, for tests that watch a fresh process."""

import torch

from ebbtide import prefill_delta_rule
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.ops.library import has_warpgroup_mma

GATES = [{}, {"decay": "bounded"}, {"decay": "channel"}, {"decay": "channel", "raw_gates": False}]
PROMPTS = (420, 17, 70)  # The longest goes more than once round each ring buffer.


def launch(gates, empty, kind):
    lengths = (*PROMPTS, *[0] * empty)
    case = DeltaCase(lengths, key_heads=1, group=1, slot_columns=2, **gates)
    arguments = getattr(case, kind)("cuda") | {"algorithm": "chunked"}
    if gates == {"decay": "channel"}:
        arguments["dt_bias"][:, ::64] = 100
    assert prefill_delta_rule(**arguments).isfinite().all()
    arguments["slots"][0] = arguments["checkpoint_slots"][2] = 10**6
    prefill_delta_rule(**arguments)


# Empty sequences make the CTAs take whole heads.
WHOLE_HEADS = torch.cuda.get_device_properties().multi_processor_count
if has_warpgroup_mma(0):
    for gates in GATES:
        launch(gates, 0, "prefill")
        launch(gates, WHOLE_HEADS, "prefill")
    for empty in (0, WHOLE_HEADS):  # the norm in the chunked kernel, and apart
        launch({}, empty, "layer_prefill")
    prefill_delta_rule(**DeltaCase((2100,), key_heads=1, group=1).prefill("cuda"))  # in segments
for fields in ({"fp8": True}, {"key_dim": 96, "value_dim": 192}, {"dtype": torch.float32}):
    arguments = DeltaCase((70, 1, 3), key_heads=1, slot_columns=2, **fields).layer_prefill("cuda")
    arguments["slots"][1] = 10**6
    prefill_delta_rule(**arguments, algorithm="recurrent")
torch.cuda.synchronize()
