"""Launches each kind of kernel and plan once, for tests that watch a fresh process."""

import itertools

import torch

from ebbtide import (
    commit_log,
    deferred_delta_step,
    deferred_mamba_step,
    export_states,
    flush_log,
    fused_delta_step,
    recurrent_delta_rule,
    selective_state_update,
)
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.ops.library import has_tma
from ebbtide.ops.log import fold_step

SHAPES = [
    {"key_heads": 16},  # heads split over a cluster
    {"key_heads": 4, "group": 3, "fp8": True},
    {"key_heads": 25, "state_dtype": torch.bfloat16},  # a head to each CTA
    {"key_heads": 70, "group": 3, "state_dtype": torch.bfloat16},  # several
    {"key_heads": 50, "group": 1, "decay": "bounded"},
    {"key_heads": 1, "group": 11, "key_dim": 32, "value_dim": 16},  # in rounds
    {"group": 5, "key_dim": 16, "value_dim": 64, "dtype": torch.float16, "conv_width": 2},
    {"key_heads": 30, "group": 1, "key_dim": 96, "value_dim": 192, "state_dtype": torch.bfloat16},
    {"group": 1, "key_dim": 96, "value_dim": 192},  # a wide head split over a cluster
    {"key_dim": 256, "value_dim": 256},
    {"key_dim": 96, "value_dim": 256, "decay": "channel", "state_dtype": torch.float16},
]
ROUTINGS = [{"lengths": (1, 1, 1)}, {"lengths": (4, 2), "slot_columns": 4}]


def with_conv_scratch(case):
    a = case.deferred("cuda")
    shape = len(a["log"].cursors), case.conv_width - 2 + max(case.lengths), case.channels
    return a | {"num_accepted": None, "conv_scratch": a["conv_state"].new_empty(shape).mT}


for shape, routing in itertools.product(SHAPES, ROUTINGS):
    case = DeltaCase(**shape, **routing, page_padding=0)
    for op, arguments in (
        (fused_delta_step, case.step("cuda")),
        (recurrent_delta_rule, case.recurrent("cuda")),
        *[(recurrent_delta_rule, case.recurrent_with_terms("cuda"))] * (not case.channel_decay),
    ):
        assert op(**arguments).float().isfinite().all()
        arguments["slots"][-1] = 10**6
        op(**arguments)
    arguments = case.deferred("cuda")
    log, rows, slots, pools = (
        *map(arguments.get, ("log", "log_rows", "slots")),
        [arguments["state"]],
    )
    assert deferred_delta_step(**arguments).float().isfinite().all()
    commit_log(log, log_rows=rows)
    slots[-1] = 10**6
    deferred_delta_step(**arguments)
    commit_log(log, log_rows=rows)
    export_states(log, pools, torch.zeros_like(slots[:1]), log_rows=rows[:1], slots=slots[:1])
    flush_log(log, pools, log_rows=rows, slots=slots)
for op, case in (
    (deferred_delta_step, DeltaCase((4, 4))),
    (deferred_mamba_step, MambaCase((4, 4))),
):
    arguments = with_conv_scratch(case)
    log, slots = arguments["log"], arguments["slots"]
    log.cursors.zero_()
    op(**arguments | {"log_rows": torch.arange(2).to(slots)})
    fold_step(
        log, [arguments["state"]], slots, slots + 10**6, (slots.new_tensor([0, 10**6]), slots)
    )
deferred_delta_step(**DeltaCase(lengths=(16, 0, 9), slot_columns=16).deferred("cuda"))
deferred_delta_step(**DeltaCase((8, 0, 5), slot_columns=8, decay="channel").deferred("cuda"))
fused_delta_step(**DeltaCase(lengths=(16, 0, 9), slot_columns=16).step("cuda"))
recurrent_delta_rule(**DeltaCase(lengths=(40, 0, 17), decay="channel").recurrent("cuda"))
long_keys = DeltaCase(lengths=(16, 0, 9), slot_columns=16, key_dim=256, value_dim=192)
deferred_delta_step(**long_keys.deferred("cuda"))
fused_delta_step(**long_keys.step("cuda"))
recurrent_delta_rule(**long_keys.recurrent("cuda"))

MAMBA_SHAPES = [
    {"group": 3},  # a group shared by several CTAs
    {"groups": 30, "group": 7, "state_dtype": torch.float16},  # several heads to a CTA
    {"dim": 128, "dstate": 256, "state_dtype": torch.bfloat16},
    {"groups": 70, "dim": 80, "dstate": 256},  # a buffer takes several tiles of two blocks
    {"groups": 70, "dim": 80, "dstate": 96},
    {"dim": 48, "dstate": 96, "dtype": torch.float16},
]
ALGORITHMS = ["simple", *(["vertical", "horizontal"] if has_tma(0) else [])]
for shape, routing in itertools.product(MAMBA_SHAPES, [*ROUTINGS, {"lengths": (6, 0, 1)}]):
    case = MambaCase(**shape, **routing, page_padding=0)
    for algorithm in ALGORITHMS:
        arguments = case.update("cuda") | {"algorithm": algorithm}
        arguments["state_batch_indices"][-1] = 10**6
        assert selective_state_update(**arguments).float().isfinite().all()
    assert deferred_mamba_step(**case.deferred("cuda")).float().isfinite().all()
torch.cuda.synchronize()
