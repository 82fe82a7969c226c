"""`auto` on a batch that is short on average, but has long prompts in it."""

import pytest
import torch
from prefill_checks import Prefill

from ebbtide import prefill_delta_rule

pytestmark = pytest.mark.gpu
LONG_PROMPT = 128
BATCHES = {
    "among-empty": (*[0] * 90, 700, *[0] * 90),
    "among-decodes": (*[1] * 100, 300, 127, 128, *[2] * 30, 129),
    "on-multiples": (128, 256, *[0] * 99, 127, 1, 128),
    "none-long": (4,) * 40 + (3,),
}


@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize("kind", ["prefill", "convolved_prefill"])
@pytest.mark.parametrize("lengths", BATCHES.values(), ids=BATCHES)
def test_each_sequence_gets_the_kernel_for_its_length(lengths, kind, decay):
    results = {}
    for algorithm in ("auto", "chunked", "recurrent"):
        a = Prefill("chunked")(lengths, kind, decay=decay, slot_columns=2)
        out = prefill_delta_rule(**a | {"algorithm": algorithm}).split(lengths)
        states = (a["state"][a[name]].nan_to_num() for name in ("slots", "checkpoint_slots"))
        results[algorithm] = list(zip(out, *states, strict=True))
    for n, length in enumerate(lengths):
        wanted = results["chunked" if length >= LONG_PROMPT else "recurrent"][n]
        assert all(map(torch.equal, results["auto"][n], wanted)), f"sequence {n}"


@pytest.mark.parametrize("decay", ["head", "channel"])
def test_padding_and_the_norm(decay):
    prefill = Prefill("chunked")
    a = prefill(BATCHES["among-decodes"], "normed_prefill", decay=decay, slot_columns=2)
    a["slots"][[3, 102]] = 0
    prefill.check(a | {"algorithm": "auto"})


def test_graph_replay_follows_changed_lengths():
    prefill = Prefill("chunked")
    prefill.algorithm = "auto"
    prefill.check_replays((4,) * 99 + (5,), (0,) * 99 + (401,), (200, *[0] * 98, 201))
