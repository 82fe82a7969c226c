"""paged_attention where keys and queries share large values, which FP8 sums would round away."""

import pytest
import torch

from ebbtide import paged_attention
from ebbtide.checks import attention_oracle as oracle
from ebbtide.checks.attention_cases import FLOAT8, AttentionCase
from ebbtide.checks.oracle import relative_error
from ebbtide.ops.attention import HEAD_SIZES

pytestmark = pytest.mark.usefixtures("needs_float8")

LIMIT = 0.05
KEYS = 1500
# A key's value, and what a query gains. The smaller ones lie around the exact path's thresholds.
SIZES = [(8, 4), (16, 4), (12, 8), (32, 4), (32, 8), (64, 16), (160, 40), (448, 1), (448, 440)]
each_kernel = pytest.mark.parametrize(
    ("device", "head_size", "tokens"),
    [
        ("cpu", 64, 4),
        *(
            pytest.param("cuda", x, n, marks=pytest.mark.gpu)
            for x in HEAD_SIZES
            for n in (4, 16, 300)
        ),
    ],
)


def draw(device, head_size, tokens):
    """One page holds all the keys, so a key's slot is its position."""
    case = AttentionCase(((tokens, KEYS),), head_size=head_size, page_size=1536)
    a = case.draw(device)
    return a, a["q"].float(), a["k_cache"][1, :KEYS].float()


def error(a, q, k):
    a["q"] = q.clamp(-448, 448).to(FLOAT8)
    a["k_cache"][1, :KEYS] = k.to(FLOAT8)
    exact, _ = oracle.expected(a)
    return max(relative_error(paged_attention(**a, split_keys=x), exact) for x in (True, False))


@each_kernel
@pytest.mark.parametrize(
    "signs", [(1, 1, 1, 1), (-1, -1, -1, -1), (1, -1, 1, -1), (1, 1, -1, -1)], ids=str
)
@pytest.mark.parametrize("is_spread", [False, True])
def test_four_channels_shift_every_logit(is_spread, signs, device, head_size, tokens):
    channels = [i * head_size // 4 if is_spread else i for i in range(4)]
    errors = {}
    for key, query in SIZES:
        a, q, k = draw(device, head_size, tokens)
        k[..., channels] = key * k.new_tensor(signs)
        q[..., channels] += query
        errors[key, query] = error(a, q, k)
    assert max(errors.values()) <= LIMIT, errors


@each_kernel
@pytest.mark.parametrize("phase", [0, torch.pi / 2])
@pytest.mark.parametrize("frequency", [1e-6, 1e-3, 1.0])
def test_channels_that_rotate_with_the_position(frequency, phase, device, head_size, tokens):
    channels = [0, 1, head_size // 2, head_size // 2 + 1]

    def rotated(angles):
        return torch.stack([angles.cos()] * 2 + [angles.sin()] * 2, -1)[:, None]

    angles = torch.arange(KEYS, device=device) * frequency + 0.7
    errors = {}
    for key, query in SIZES:
        a, q, k = draw(device, head_size, tokens)
        k[..., channels] = key * rotated(angles)
        q[..., channels] += query * rotated(angles[-tokens:] + phase)
        errors[key, query] = error(a, q, k)
    assert max(errors.values()) <= LIMIT, errors


@each_kernel
@pytest.mark.parametrize("first_key", [0, 700])
def test_a_shift_that_no_single_channel_shows(first_key, device, head_size, tokens):
    errors = {}
    for shift in (1, 1.5, 2, 3, 4, 8):
        a, q, k = draw(device, head_size, tokens)
        k[first_key:, :, 16:] = shift
        errors[shift] = error(a, q + shift * (torch.arange(head_size, device=device) >= 16), k)
    assert max(errors.values()) <= LIMIT, errors
