"""Values, states and readouts far from 1, wherever the true result fits its type."""

import pytest
import torch
from op_checks import DELTA_OPS, assert_correct
from prefill_checks import Prefill

from ebbtide import prefill_delta_rule
from ebbtide.checks import oracle, prefill_oracle
from ebbtide.checks.delta_cases import DeltaCase

LENGTHS = (80, 19)
each_decay = pytest.mark.parametrize("decay", ["head", "channel", "bounded"])


def check_each_token(a, expected=prefill_oracle.expected_in_chunks):
    """Each token's output and each state is held to its own size, as well as to its tensor's.

    An output may be one dot product that all but cancels, so its size is taken over other queries.
    """
    others = [expected(a | {"q": a["q"].roll(shift, -1)})[0] for shift in (1, 2, 3)]
    exact_out, exact_states = expected(a)
    out, states = prefill_delta_rule(**a), a["state"][a["slots"]]
    for actual, exact, *alike in ((out, exact_out, *others), (states, exact_states)):
        squares = torch.stack([x.flatten(1).square().sum(1) for x in (exact, *alike)]).mean(0)
        assert (actual - exact).norm() / squares.sum().sqrt() <= prefill_oracle.TENSOR_ERROR
        errors = (actual - exact).flatten(1).norm(dim=1) / squares.sqrt()
        assert errors.square().mean().sqrt() <= prefill_oracle.TENSOR_ERROR
        assert errors.max() <= prefill_oracle.ROW_ERROR


def token_by_token(a):
    exact = oracle.expected(prefill_delta_rule, a)
    return exact["out"], exact["state"][a["slots"]]


@each_decay
@pytest.mark.parametrize("size", [1e-30, 1e-8, 1e-6, 5e-5, 1e4, 1e30])
def test_values_and_states_of_any_size(size, decay, prefill):
    a = prefill(LENGTHS, decay=decay)
    a["v"].mul_(size), a["state"].mul_(size)
    check_each_token(a)


@each_decay
@pytest.mark.parametrize("size", [7e4, 1e10, 1e30])
@pytest.mark.parametrize("channels", [slice(21, 22), slice(None)], ids=["one", "all"])
def test_a_large_value_spares_the_tokens_around_it(channels, size, decay, prefill):
    a = prefill(LENGTHS, decay=decay)
    a["v"][[40, 80], :, channels] = size
    check_each_token(a)


@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize("size", [0, 1e-8, 1e30])
def test_the_last_token_of_a_short_chunk_has_any_size(size, decay, prefill):
    """The kernel pads the chunk with that token's values."""
    a = prefill((19, 3), decay=decay)
    a["v"][[18, 21]] *= size
    check_each_token(a)


@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize(
    ("tokens", "log_decay", "place"),
    [(64, -0.25, (5, 0, 21)), (64, -0.7, (40, 0, 21)), (16, -1.2, (1, 0, 21)), (7, -2.5, 0)],
)
def test_a_large_value_within_fp16_among_small_ones(tokens, log_decay, place, decay, prefill):
    a = prefill((tokens, 3), decay=decay, raw_gates=False)
    a["state"].mul_(1e-3), a["v"].mul_(1e-3), a["g"].fill_(log_decay)
    a["v"][place] = 2e4
    check_each_token(a)


@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize(("state", "values"), [(1e6, 1), (1e30, 1), (1, 1e-20), (1, 0)])
def test_a_state_that_fades_within_a_chunk(state, values, decay, prefill):
    a = prefill((64, 40, 13), decay=decay, raw_gates=False)
    a["state"].mul_(state), a["v"].mul_(values), a["g"].fill_(-1)
    check_each_token(a)


@pytest.mark.parametrize("decay", ["head", "channel"])
def test_a_repeated_key_with_large_values(decay, prefill):
    a = prefill((300, 3), decay=decay)
    a["k"][:] = a["k"][0].clone()
    a["beta"].fill_(4.6), a["dt_bias"].fill_(-12), a["v"].mul_(1e10)
    prefill.check(a, cancellation=4)


@pytest.mark.parametrize("decay", ["head", "channel"])
def test_a_decay_above_one(decay, prefill):
    a = prefill((50, 16), decay=decay, raw_gates=False)
    a["g"].fill_(1.25)
    check_each_token(a, token_by_token)


@pytest.mark.parametrize("decay", ["head", "channel"])
def test_keys_that_amplify_the_state(decay, prefill):
    """The state grows about 30-fold a token. So does each rounding, so the prompts are short."""
    a = prefill((8, 7), decay=decay, raw_gates=False, l2_norm=False)
    a["k"][:] = 16 * a["k"][0]
    a["state"].zero_()
    prefill.check(a)


@pytest.mark.gpu
@pytest.mark.parametrize("log_decay", [-1e-4, -0.02, -0.5])
@pytest.mark.parametrize(("state", "values"), [(1e-8, 1e-8), (1e8, 1e8), (1e30, 1)])
def test_a_prompt_in_pieces(state, values, log_decay):
    a = Prefill("chunked")((2560, 2400), raw_gates=False)
    a["state"].mul_(state), a["v"].mul_(values), a["g"].fill_(log_decay)
    check_each_token(a)


@each_decay
@pytest.mark.parametrize("size", [1e6, 1e30])
def test_the_norm_of_a_large_state(size, decay, prefill):
    a = prefill(LENGTHS, "normed_prefill", decay=decay)
    a["state"].mul_(size)
    check_each_token(a)


@pytest.mark.parametrize("kind", ["step", "deferred", "layer_prefill"])
@pytest.mark.parametrize("size", [1e7, 1e30])
def test_the_norm_sees_a_readout_beyond_fp16(size, kind, device):
    a = getattr(DeltaCase((3, 2), dtype=torch.float16), kind)(device)
    a["state"].mul_(size)
    assert_correct(DELTA_OPS[kind], a)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_token_by_token_the_output_is_rounded_once(dtype, device):
    a = DeltaCase((30, 1), dtype=dtype).normed_prefill(device)
    assert_correct(prefill_delta_rule, a | {"algorithm": "recurrent"})


def test_the_conv_may_leave_fp16(device):
    a = DeltaCase((30, 2), dtype=torch.float16).layer_prefill(device)
    a["v"].fill_(6e4)
    assert_correct(prefill_delta_rule, a)


@pytest.mark.parametrize("kind", ["recurrent", "prefill"])
@pytest.mark.parametrize("name", ["q", "k"])
def test_a_length_beyond_fp32_gives_nan_and_not_zeros(name, kind, device):
    a = getattr(DeltaCase((30,)), kind)(device)
    a[name][20] *= 1e20
    assert DELTA_OPS[kind](**a)[20].isnan().all()
