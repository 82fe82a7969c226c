"""One call for a layer's batch leaves the bytes that the public ops leave."""

from dataclasses import replace

import pytest
import torch
from op_checks import assert_passes_torchs_checks, assert_same_bytes, snapshot

from ebbtide import deferred_delta_step, fused_delta_step, prefill_delta_rule
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.ops.batch import NO_PROMPTS, NO_STEPS, Pools, PromptRows, StepRows
from ebbtide.ops.delta_batch import Packed, Weights, delta_batch

PROMPTS = (70, 9)
DECODE = DeltaCase((1, 1, 1, *PROMPTS))
VERIFY = DeltaCase((4, 2, 4, *PROMPTS), slot_columns=4)
LAYERS = {
    "qwen3_5": {},
    "qwen3_next": {"interleaved": True, "group": 3},
    "kda": {"decay": "bounded", "group": 1, "gate": "sigmoid"},
    "olmo": {"key_dim": 96, "value_dim": 192, "group": 1},
    "beta apart": {"key_heads": 1},
    "fp8": {"fp8": True},
    "unusual": {"key_dim": 32, "value_dim": 64, "dtype": torch.float32, "conv_bias": True},
    "unusual interleaved": {"key_dim": 64, "value_dim": 16, "interleaved": True, "conv_width": 2},
    "channels first": {"conv_channels_first": True, "dtype": torch.float16},
}
TOKENS = ("q", "k", "v", "g", "beta", "z", "out")
WRITTEN = ("out", "state", "conv_state", "log")


def rows_of(case, a):
    """A case's last two sequences are prompts. The first leaves a checkpoint, in a spare slot."""
    count, starts = len(case.lengths) - len(PROMPTS), a["cu_seqlens"]
    tokens = sum(case.lengths[:count])
    steps = StepRows(tokens, a["slots"][:count])
    if case.slot_columns:
        steps = StepRows(tokens, steps.slots, starts[: count + 1], a["num_accepted"][:count])
    slots = a["slots"].reshape(len(starts) - 1, -1)[count:, 0]
    return steps, PromptRows(
        *(sum(PROMPTS), slots[:2], starts[count:-1] - tokens),
        has_initial_state=torch.tensor([True, False], device=starts.device),
        checkpoint_offsets=starts.new_tensor([64, 0]),
        checkpoint_slots=slots[2:].expand(2),
    )


class Batch:
    def __init__(self, case, deferred, device):
        spare = replace(case, lengths=(*case.lengths, 0))
        self.case, self.a = case, (spare.deferred if deferred else spare.step)(device)
        self.steps, self.prompts = rows_of(case, self.a)

    def written(self):
        return {name: x for name, x in self.a.items() if name in WRITTEN}

    def by_the_public_ops(self, steps, prompts):
        def part(first, rows, *left_out):
            own = {name: self.a[name][first : first + rows.tokens] for name in TOKENS}
            given = self.a | own | rows._asdict()
            return {name: x for name, x in given.items() if name not in ("tokens", *left_out)}

        if steps.slots is not None and "log" in self.a:
            rows = self.a["log_rows"][: len(steps.slots)]
            deferred_delta_step(**part(0, steps) | {"log_rows": rows})
        elif steps.slots is not None:
            fused_delta_step(**part(0, steps))
        if prompts.slots is not None:
            prefill_delta_rule(**part(steps.tokens, prompts, "num_accepted", "log", "log_rows"))

    def pack(self, *names):
        """The packed tensor has padding between its rows."""
        packs = self.case.key_heads if self.case.interleaved else 1
        parts = [self.a[name].reshape(len(self.a[name]), packs, -1) for name in names]
        rows = torch.cat(parts, 2).flatten(1)
        return torch.nn.functional.pad(rows, (0, 8), value=torch.nan)[:, :-8]

    def inputs(self):
        a, case = self.a, self.case
        if case.channel_decay:
            return Packed(self.pack("q", "k", "v"), a["g"], a["beta"], a["z"])
        qkvz = self.pack("q", "k", "v", "z")
        if case.key_heads == 1:
            return Packed(qkvz, a["g"], a["beta"])
        return Packed(qkvz, self.pack("beta", "g"), interleaved=case.interleaved)

    def arguments(self):
        a, case = self.a, self.case
        columns_first = not case.conv_channels_first
        conv_state = a["conv_state"].mT if columns_first else a["conv_state"]
        return {
            "out": a["out"].view(-1, case.value_heads, case.value_dim),
            "inputs": self.inputs(),
            "pools": Pools(a["state"], conv_state, columns_first, a["null_slot"]),
            "weights": Weights(
                *(case.key_heads, a["conv_weight"][:, None], a["conv_bias"]),
                *(a["A_log"], a["dt_bias"], a["lower_bound"], 1.0),
                *(a["norm_weight"], 1e-6, case.gate == "sigmoid", a.get("out_scale")),
            ),
            "steps": self.steps,
            "prompts": self.prompts,
            "log": a.get("log"),
            "log_rows": a.get("log_rows"),
        }


@pytest.mark.parametrize("deferred", [True, False], ids=["deferred", "fused"])
@pytest.mark.parametrize("case", [DECODE, VERIFY], ids=["decode", "verify"])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.gpu_smoke
def test_a_mixed_batch(layer, case, deferred, device):
    ours, theirs = (Batch(replace(case, **LAYERS[layer]), deferred, device) for _ in range(2))
    delta_batch(**ours.arguments())
    theirs.by_the_public_ops(theirs.steps, theirs.prompts)
    assert ours.a["out"].float().isfinite().all()
    assert_same_bytes(ours.written(), snapshot(theirs.written()))


@pytest.mark.parametrize(
    "absent", [{"steps": NO_STEPS}, {"prompts": NO_PROMPTS}], ids=["prompts", "steps"]
)
def test_one_kind_of_row_leaves_the_later_tokens_alone(absent, device):
    ours, theirs = (Batch(VERIFY, True, device) for _ in range(2))
    delta_batch(**ours.arguments() | absent)
    theirs.by_the_public_ops(**{"steps": theirs.steps, "prompts": theirs.prompts} | absent)
    assert ours.a["out"][0].isfinite().all()
    assert ours.a["out"][-1].isnan().all()
    assert_same_bytes(ours.written(), snapshot(theirs.written()))


def test_counts_stop_at_the_last_token(device):
    ours, theirs = (Batch(VERIFY, True, device) for _ in range(2))
    starts = ours.prompts.cu_seqlens.clone()
    starts[-1] += 50
    too_many = ours.prompts._replace(tokens=1 << 40, cu_seqlens=starts)
    delta_batch(**ours.arguments() | {"prompts": too_many})
    theirs.by_the_public_ops(theirs.steps, theirs.prompts)
    assert_same_bytes(ours.written(), snapshot(theirs.written()))


def test_it_passes_torchs_checks(device):
    assert_passes_torchs_checks(delta_batch, Batch(VERIFY, True, device).arguments())


BAD = {
    r"qkv must have shape \[89, 1536\], got \[89, 1535\]": ("inputs", "qkv", lambda x: x[:, 1:]),
    r"qkv must have shape \[89, 1536\], got \[88, 1536\]": ("inputs", "qkv", lambda x: x[1:]),
    r"qkv must have shape \[89, 1536\], got \[\]": ("inputs", "qkv", lambda x: x[0, 0]),
    r"gates must have shape \[89, 8\]": ("inputs", "gates", lambda x: x[:, :4]),
    "state must have shape": ("pools", "state", lambda x: x[0]),
    "conv_state must have shape": ("pools", "columns_first", lambda x: not x),
    "conv_state can have at most 16 dimensions": ("pools", "conv_state", lambda x: x[(None,) * 14]),
    "4 heads must be a multiple of key_heads, which is 3": ("weights", "key_heads", lambda x: 3),
    "key_heads, which is 0": ("weights", "key_heads", lambda x: 0),
    r"conv_weight must have shape \[\*, 1, \*\]": ("weights", "conv_weight", lambda x: x[:, 0]),
    "counts of tokens can't be negative": ("steps", "tokens", lambda x: -1),
    "a log needs all of its tensors": ("log", "cursors", lambda x: None),
    # Nothing is wrong with the steps, which are launched before the prompts.
    "has_initial_state must be bool": ("prompts", "has_initial_state", torch.Tensor.int),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_argument_is_named_before_anything_is_written(message, device):
    batch, (group, name, change) = Batch(VERIFY, True, device), BAD[message]
    arguments, before = batch.arguments(), snapshot(batch.written())
    arguments[group] = arguments[group]._replace(**{name: change(getattr(arguments[group], name))})
    with pytest.raises(RuntimeError, match=message):
        delta_batch(**arguments)
    assert_same_bytes(batch.written(), before)


def test_there_is_a_log_row_for_every_step(device):
    arguments = Batch(VERIFY, True, device).arguments()
    with pytest.raises(RuntimeError, match=r"log_rows must have shape \[3\], got \[2\]"):
        delta_batch(**arguments | {"log_rows": arguments["log_rows"][:2]})
