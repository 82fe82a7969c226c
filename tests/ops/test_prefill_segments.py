"""Long GDN prompts with few heads, which the chunked kernel cuts into segments."""

import pytest
import torch
from op_checks import ints
from prefill_checks import Prefill

from ebbtide import prefill_delta_rule

pytestmark = pytest.mark.gpu
LONG = 2560


class InSegments(Prefill):
    def __call__(self, lengths, **fields):
        """The gates are weak, so that a segment's state still matters several segments later."""
        a = super().__call__(lengths, **fields)
        a["dt_bias"].fill_(-9), a["beta"].sub_(3)
        return a


@pytest.fixture
def segments():
    return InSegments("chunked")


@pytest.mark.parametrize(("length", "is_cut"), [(LONG, True), (512, False)])
def test_only_long_prompts_take_memory_for_segment_boundaries(length, is_cut, segments):
    a = segments((length,) * 4)
    torch.cuda.reset_peak_memory_stats()
    prefill_delta_rule(**a)
    assert (torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()) == is_cut


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_ragged_new_and_resumed_sequences(state_dtype, segments):
    lengths = (2 * LONG + 1, LONG, 0, 70, 2 * LONG - 1)
    segments.check(segments(lengths, slot_columns=2, state_dtype=state_dtype))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.gpu_smoke
def test_head_ratios(interleaved, segments):
    segments.check(segments((LONG,), key_heads=2, group=3, interleaved=interleaved))


@pytest.mark.parametrize("bias", [0, 100])
def test_stronger_gates(bias, segments):
    a = segments((LONG,))
    a["dt_bias"].fill_(bias), a["beta"].add_(3)
    segments.check(a)


def test_a_repeated_key(segments):
    a = segments((LONG,))
    a["k"][:] = a["k"][0].clone()
    a["beta"].fill_(4.6)
    segments.check(a, cancellation=4)


def test_a_state_that_nothing_writes_keeps_all_its_bits(segments):
    a = segments((LONG,))
    a["dt_bias"].fill_(-torch.inf), a["beta"].fill_(-torch.inf)
    before = a["state"][a["slots"]]
    prefill_delta_rule(**a)
    assert torch.equal(a["state"][a["slots"]], before)


@pytest.mark.parametrize(
    "offsets", [(1, 512, 513, LONG), (511, 640, 641, LONG - 1), (320, 448, 896, 0)]
)
def test_checkpoints_at_the_edges_of_segments(offsets, segments):
    a = segments((LONG,) * 4, slot_columns=2)
    segments.check(a | {"checkpoint_offsets": ints(offsets, "cuda")})


def test_the_last_state_replaces_a_checkpoint_in_the_same_slot(segments):
    a = segments((LONG,), slot_columns=2)
    segments.check(a | {"checkpoint_slots": a["slots"]})


def test_padding_stays_out(segments):
    a = segments((LONG - 9, LONG, LONG))
    a["slots"][1] = 0
    a["cu_seqlens"][3] = 3 * LONG - 100
    for name in ("q", "k", "v", "g", "beta"):
        a[name][LONG - 9 : 2 * LONG - 9] = a[name][3 * LONG - 100 :] = torch.nan
    segments.check(a)


def test_out_may_be_v(segments):
    a, b = segments((LONG,)), segments((LONG,))
    assert torch.equal(prefill_delta_rule(**a | {"out": a["v"]}), prefill_delta_rule(**b))


def test_graph_replay_follows_changed_lengths(segments):
    later = (1, 3 * LONG - 3, 2), (LONG + 1, 0, 2 * LONG - 1)
    segments.check_replays((LONG,) * 3, *later, slot_columns=2)
