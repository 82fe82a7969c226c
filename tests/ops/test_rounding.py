"""Stochastic rounding of 16-bit states."""

import math

import pytest
import torch

from ebbtide import deferred_mamba_step, flush_log, selective_state_update
from ebbtide.checks import oracle
from ebbtide.checks.mamba_cases import MambaCase

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def seed(value, device):
    return torch.tensor([value], device=device)


def rounded(ssu, dtype, value, rand_seed=1, **extra):
    """The states that one token leaves, each of whose exact values is `value`."""
    a = ssu(lengths=(1,) * 4, dtype=torch.float32, state_dtype=dtype)
    a["state"].zero_(), a["B"].fill_(1), a["x"].fill_(value), a["dt"][..., 0].fill_(1)
    a |= {"dt_bias": None, "dt_softplus": False, "rand_seed": seed(rand_seed, ssu.device)}
    selective_state_update(**a | extra)
    return a["state"][1:]


def assert_unbiased(actual, exact):
    """Each value is a neighbour of the exact one, and the nearer one is the more likely."""
    limits, error = torch.finfo(actual.dtype), actual.double() - exact
    spacing = exact.abs().clamp(min=limits.smallest_normal).log2().floor().exp2() * limits.eps
    arithmetic = oracle.ARITHMETIC_ERROR * exact.square().mean().sqrt()
    assert (error.abs() <= spacing + arithmetic).all()
    shares, errors = (exact / spacing).frac().abs(), error * exact.sign() / spacing
    for half in (shares < 0.5, shares >= 0.5):
        half &= spacing > arithmetic
        assert errors[half].sum().abs() <= 5 * 0.5 * math.sqrt(half.sum())


@pytest.mark.parametrize("share", [0.02, 0.3, 0.5, 0.9])
@pytest.mark.parametrize("base", [1.0, -384.0, "subnormal"])
def test_rounding_is_unbiased(base, share, dtype, ssu):
    limits = torch.finfo(dtype)
    if base == "subnormal":
        value = (3 + share) * limits.smallest_normal * limits.eps
    else:
        value = base + math.copysign(share * limits.eps * 2 ** (math.frexp(base)[1] - 1), base)
    states = rounded(ssu, dtype, value)
    assert len(states.unique()) == 2
    assert_unbiased(states, torch.full(states.shape, value, device=ssu.device).double())


@pytest.mark.parametrize("value", [0.0, 1.5, -1024.0, math.inf, -math.inf, math.nan])
def test_what_needs_no_rounding_stays(value, dtype, ssu):
    states = rounded(ssu, dtype, value)
    torch.testing.assert_close(
        states, torch.full_like(states, value), rtol=0, atol=0, equal_nan=True
    )


def test_draws_follow_the_seed_and_are_independent(dtype, ssu):
    halfway = 1 + torch.finfo(dtype).eps / 2
    ups = rounded(ssu, dtype, halfway) > 1
    assert torch.equal(rounded(ssu, dtype, halfway) > 1, ups)
    others = [rounded(ssu, dtype, halfway, other) > 1 for other in (2, 1 + 2**40)]
    others += [ups.roll(1, axis) for axis in range(4)] + [ups.roll(n, 3) for n in (2, 4, 8, 64)]
    for other in others:
        assert abs((other == ups).double().mean() - 0.5) < 5 * 0.5 / math.sqrt(ups.numel())


def test_a_slow_decay_does_not_stall(dtype, ssu):
    a = ssu(lengths=(1,), groups=1, group=1, dim=16, state_dtype=dtype)
    a["state"].fill_(1), a["x"].zero_(), a["dt"][..., 0].fill_(1)
    a["A"][:, 0, 0] = math.log(0.999)
    a |= {"dt_bias": None, "dt_softplus": False, "rand_seed": seed(0, ssu.device)}
    for _ in range(1000):
        selective_state_update(**a)
        a["rand_seed"] += 1
    assert float(a["state"][1].double().mean()) == pytest.approx(0.999**1000, abs=0.003)


@pytest.mark.gpu
@pytest.mark.gpu_smoke
def test_the_bits_are_philox(dtype, gpu_ssu):
    """Random123's known answer for a zero key and counter decides the first eight values."""
    if torch.cuda.get_device_capability()[0] == 10:
        pytest.skip("cvt.rs takes other bits of each word")
    words = (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    draws = [word >> shift & 0xFFFF for word in words for shift in (0, 16)]
    slots = torch.arange(1, 5, device="cuda")
    for share in (0.125, 0.25, 0.375, 0.5, 0.625):
        value = 1 + share * torch.finfo(dtype).eps
        states = rounded(gpu_ssu, dtype, value, 0, state_batch_indices=slots)
        assert (states[0, 0, 0, :8] > 1).tolist() == [draw / 2**16 + share >= 1 for draw in draws]


@pytest.mark.parametrize("dstate", [128, 256])
@pytest.mark.parametrize("flushed", [False, True])
def test_a_checkpoint_is_rounded_stochastically(flushed, dstate, dtype, device):
    a = MambaCase(lengths=(1,) * 3, dstate=dstate, state_dtype=dtype).deferred(device)
    log, rand_seed = a["log"], seed(7, device)
    for entries in log[:-1]:
        entries.nan_to_num_(0.75)
    log.lengths.fill_(16)
    exact = oracle.expected(deferred_mamba_step, a)["state"]
    if flushed:
        flush_log(log, [a["state"]], log_rows=a["log_rows"], slots=a["slots"], rand_seed=rand_seed)
    else:
        deferred_mamba_step(**a, rand_seed=rand_seed)
    assert_unbiased(a["state"][1:], exact[1:])
