"""One call for a Mamba-2 layer's batch leaves the bytes that the public ops leave."""

from dataclasses import replace

import pytest
import torch
from op_checks import assert_passes_torchs_checks, assert_same_bytes, snapshot
from test_delta_batch import PROMPTS, rows_of

from ebbtide import deferred_mamba_step, prefill_mamba
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.ops.batch import NO_PROMPTS, NO_STEPS, Pools
from ebbtide.ops.mamba_batch import Weights, mamba_batch

DECODE = MambaCase((1, 1, 1, *PROMPTS))
VERIFY = MambaCase((4, 2, 4, *PROMPTS), slot_columns=4)
LAYERS = {
    "nemotron": {},
    "one group": {"groups": 1, "dim": 64, "conv_bias": False},
    "channels first": {"conv_channels_first": True, "dtype": torch.float16, "dstate": 64},
}
TOKENS = ("x", "B", "C", "dt", "out")


class Batch:
    def __init__(self, case, device):
        self.case, self.a = case, replace(case, lengths=(*case.lengths, 0)).deferred(device)
        self.steps, self.prompts = rows_of(case, self.a)

    def written(self):
        return {name: self.a[name] for name in ("out", "state", "conv_state", "log")}

    def by_the_public_ops(self, steps, prompts):
        def part(first, rows, *left_out):
            own = {name: self.a[name][first : first + rows.tokens] for name in TOKENS}
            given = self.a | own | rows._asdict()
            return {name: x for name, x in given.items() if name not in ("tokens", *left_out)}

        if steps.slots is not None:
            rows = self.a["log_rows"][: len(steps.slots)]
            deferred_mamba_step(**part(0, steps) | {"log_rows": rows})
        if prompts.slots is not None:
            left_out = "num_accepted", "log", "log_rows", "arrivals"
            prefill_mamba(**part(steps.tokens, prompts, *left_out))

    def arguments(self, has_z=True):
        a, columns_first = self.a, not self.case.conv_channels_first
        parts = [a[name].flatten(1) for name in TOKENS[:4]]
        z = [torch.full_like(parts[0], torch.nan)] if has_z else []
        conv_state = a["conv_state"].mT if columns_first else a["conv_state"]
        return {
            "out": a["out"].flatten(1),
            "projected": torch.cat(z + parts, 1),
            "pools": Pools(a["state"], conv_state, columns_first, a["null_slot"]),
            "weights": Weights(self.case.groups, *(a[name] for name in Weights._fields[1:])),
            "steps": self.steps,
            "prompts": self.prompts,
            **{name: a[name] for name in ("log", "log_rows", "arrivals")},
        }


@pytest.mark.parametrize("has_z", [True, False], ids=["z", "no z"])
@pytest.mark.parametrize("case", [DECODE, VERIFY], ids=["decode", "verify"])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.gpu_smoke
def test_a_mixed_batch(layer, case, has_z, device):
    ours, theirs = (Batch(replace(case, **LAYERS[layer]), device) for _ in range(2))
    mamba_batch(**ours.arguments(has_z))
    theirs.by_the_public_ops(theirs.steps, theirs.prompts)
    assert ours.a["out"].isfinite().all()
    assert_same_bytes(ours.written(), snapshot(theirs.written()))


@pytest.mark.parametrize("absent", ["steps", "prompts", "the steps' slots"])
def test_other_tokens_are_left_alone(absent, device):
    ours, theirs = (Batch(VERIFY, device) for _ in range(2))
    steps = {"steps": NO_STEPS, "prompts": ours.steps}.get(absent, ours.steps._replace(slots=None))
    prompts = NO_PROMPTS if absent == "prompts" else ours.prompts
    mamba_batch(**ours.arguments() | {"steps": steps, "prompts": prompts})
    theirs.by_the_public_ops(steps, prompts)
    assert ours.a["out"][0].isnan().all() != ours.a["out"][-1].isnan().all()
    assert_same_bytes(ours.written(), snapshot(theirs.written()))


def test_it_passes_torchs_checks(device):
    assert_passes_torchs_checks(mamba_batch, Batch(VERIFY, device).arguments())


BAD = {
    r"projected must have \d+ columns, or \d+ more for z": ("projected", lambda x: x[:, 1:]),
    r"projected must have shape \[89, \*\]": ("projected", lambda x: x[1:]),
    "out must have shape": ("out", lambda x: x[:, 1:]),
    "conv_state must have shape": ("pools", lambda x: x._replace(columns_first=False)),
    "a positive multiple of B's 0 groups": ("weights", lambda x: x._replace(groups=0)),
    "counts of tokens can't be negative": ("steps", lambda x: x._replace(tokens=-1)),
    "steps need all of a log's tensors": ("arrivals", lambda x: None),
    r"log_rows must have shape \[3\], got \[2\]": ("log_rows", lambda x: x[:2]),
    # Nothing is wrong with the steps, which are launched before the prompts.
    "checkpoint_slots need each other": ("prompts", lambda x: x._replace(checkpoint_slots=None)),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_argument_is_named_before_anything_is_written(message, device):
    batch, (name, change) = Batch(VERIFY, device), BAD[message]
    arguments, before = batch.arguments(), snapshot(batch.written())
    with pytest.raises(RuntimeError, match=message):
        mamba_batch(**arguments | {name: change(arguments[name])})
    assert_same_bytes(batch.written(), before)
