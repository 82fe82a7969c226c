"""The reference, which is the other tests' oracle, against independent statements of the maths."""

import math

import pytest
import torch
import torch.nn.functional as F

from ebbtide import fused_delta_step, recurrent_delta_rule
from ebbtide.checks import oracle
from ebbtide.checks.delta_cases import DeltaCase

SMALL = {"key_dim": 16, "value_dim": 32, "dtype": torch.float32}


def matrix_form(a, tokens, slot, head, group):
    """S = S diag(decay) (I - beta k k') + beta v k', and o = S q."""
    state = a["state"][slot, head].double()
    rate = math.exp(a["A_log"][head])
    for t in tokens:
        q, k = (a[name][t, head // group].double() for name in "qk")
        q, k = (x / math.sqrt(x @ x + 1e-6) for x in (q, k))
        x = a["g"][t, head].double() + a["dt_bias"][head]
        log_decay = -rate * torch.log1p(x.exp())
        if a["lower_bound"]:
            log_decay = a["lower_bound"] / (1 + (-rate * x).exp())
        beta = 1 / (1 + math.exp(-a["beta"][t, head]))
        decay = torch.diag(log_decay.exp().expand(len(k)))
        state = state @ decay @ (torch.eye(len(k)) - beta * k.outer(k))
        state = state + beta * a["v"][t, head].double().outer(k)
        yield t, state, state @ q / math.sqrt(len(k))


@pytest.mark.parametrize("decay", ["head", "channel", "bounded"])
def test_verify_matches_the_matrix_form(decay):
    case = DeltaCase(lengths=(3, 1, 4), slot_columns=4, decay=decay, **SMALL)
    a = case.recurrent("cpu")
    exact = oracle.expected(recurrent_delta_rule, a)
    for n, slots in enumerate(a["slots"]):
        tokens = range(*a["cu_seqlens"][n : n + 2])
        for head in range(case.value_heads):
            steps = matrix_form(a, tokens, slots[a["num_accepted"][n] - 1], head, case.group)
            for slot, (t, state, out) in zip(slots, steps, strict=False):
                torch.testing.assert_close(exact["state"][slot, head], state)
                torch.testing.assert_close(exact["out"][t, head], out)


@pytest.mark.parametrize("width", [2, 3, 4])
def test_step_is_conv1d_then_recurrence_then_norm(width):
    case = DeltaCase(lengths=(5,), conv_width=width, conv_bias=True, **SMALL)
    a = case.step("cpu")
    exact = oracle.expected(fused_delta_step, a)

    new = torch.cat([a[name].flatten(1) for name in "qkv"], 1)
    inputs = torch.cat([a["conv_state"][1], new.T], 1)
    mixed = F.conv1d(inputs, a["conv_weight"][:, None], a["conv_bias"], groups=case.channels)
    plain = case.recurrent("cpu")
    for name, part in zip("qkv", F.silu(mixed).T.split([32, 32, 128], 1), strict=True):
        plain[name] = part.reshape(a[name].shape)
    out = F.rms_norm(recurrent_delta_rule(**plain), (32,), a["norm_weight"], 1e-6) * F.silu(a["z"])

    torch.testing.assert_close(exact["out"].float(), out)
    torch.testing.assert_close(exact["state"][1].float(), plain["state"][1])
    assert torch.equal(exact["conv_state"][1].float(), inputs[:, 1 - width :])


def test_verify_with_rejections_equals_decoding_the_accepted_tokens(device):
    verify = DeltaCase(lengths=(4,), slot_columns=4, **SMALL).step(device)
    slots = verify["slots"][0].long()
    verify["num_accepted"][0] = 1
    decode = verify | {"slots": verify["slots"][:, 0], "cu_seqlens": None, "num_accepted": None}
    decode |= {name: verify[name].clone() for name in ("state", "conv_state")}

    per_token = ("q", "k", "v", "g", "beta", "z")
    for seed, accepted in enumerate([2, 4, 1, 3, 3]):
        drafts = DeltaCase(lengths=(4,), seed=seed, **SMALL).step(device)
        out = fused_delta_step(**verify | {name: drafts[name] for name in per_token})
        verify["num_accepted"][0] = accepted
        for t in range(accepted):
            token = {name: drafts[name][t : t + 1] for name in per_token}
            torch.testing.assert_close(
                fused_delta_step(**decode | token | {"out": None})[0], out[t]
            )
        torch.testing.assert_close(verify["state"][slots[accepted - 1]], decode["state"][slots[0]])


def test_the_tolerance_admits_one_rounding_and_no_more():
    exact = torch.randn(10_000, dtype=torch.float64)
    rounded = exact.bfloat16()
    assert oracle.error_in_tolerances(rounded, exact) <= 1
    assert (
        oracle.error_in_tolerances((rounded.view(torch.int16) + 1).view(rounded.dtype), exact) > 1
    )
    assert oracle.error_in_tolerances(exact.half().float(), exact) > 1
    rounded[5] = torch.nan
    assert oracle.error_in_tolerances(rounded, exact) > 1
