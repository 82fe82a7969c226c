"""The drop-in for mamba-ssm's `mamba_chunk_scan_combined`, against a loop in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from ebbtide import mamba_chunk_scan_combined
from ebbtide.checks.oracle import relative_error
from ebbtide.checks.prefill_oracle import TENSOR_ERROR

HEADS, DIM, GROUPS, DSTATE, TOKENS = 4, 16, 2, 8, 40


def draw(device, batch=2, tokens=TOKENS):
    """x, B and C have their tokens last, as a conv leaves them."""
    torch.manual_seed(0)
    sizes = {"x": (HEADS, DIM), "B": (GROUPS, DSTATE), "C": (GROUPS, DSTATE)}
    a = {
        name: torch.randn(batch, *size, tokens, device=device).bfloat16().movedim(3, 1)
        for name, size in sizes.items()
    }
    a["dt"] = torch.randn(batch, tokens, HEADS, device=device).bfloat16()
    a["initial_states"] = torch.randn(batch, HEADS, DIM, DSTATE, device=device)
    return a | {"A": -torch.rand(HEADS, device=device) / 8, "chunk_size": 256}


def exact(a):
    """The outputs, and the state after every token."""
    x, dt, B, C = (a[name].double() for name in ("x", "dt", "B", "C"))
    B, C = (keys.repeat_interleave(HEADS // GROUPS, 2)[..., None, :] for keys in (B, C))
    dt = dt + a.get("dt_bias", 0)
    dt = (F.softplus(dt) if a.get("dt_softplus") else dt).clamp(*a.get("dt_limit", (0, math.inf)))
    index = F.pad(a.get("seq_idx", torch.zeros_like(dt[..., 0])), (1, 0))
    decays = (dt * a["A"]).exp() * (index.diff() == 0)[..., None]
    states = [0 if a["initial_states"] is None else a["initial_states"]]
    for t in range(x.shape[1]):
        update = (dt[:, t, :, None] * x[:, t])[..., None] * B[:, t]
        states.append(states[-1] * decays[:, t, :, None, None] + update)
    states = torch.stack(states[1:], 1)
    out = (states * C).sum(4) + (a["D"].view(HEADS, -1) * x if "D" in a else 0)
    return out * F.silu(a["z"].double()) if "z" in a else out, states


def indices(device, *rows):
    return torch.tensor(rows, dtype=torch.int32, device=device)


@pytest.mark.parametrize(
    "change",
    [
        lambda a: {},
        lambda a: {"initial_states": None, "D": a["A"] * 9, "dt_bias": a["A"], "dt_softplus": True},
        lambda a: {"z": torch.randn_like(a["x"]), "D": torch.randn_like(a["x"][0, 0])},
        lambda a: {"dt_limit": (0.1, 0.5), "initial_states": a["initial_states"].bfloat16()},
        lambda a: {"seq_idx": indices(a["x"].device, [0] * 7 + [1] * 33, [0] * 38 + [1, 2])},
        lambda a: {"seq_idx": indices(a["x"].device, [0] * 40, [3] * 40)},
    ],
    ids=["defaults", "gates", "z", "limits", "packed", "a row that starts anew"],
)
def test_outputs_and_final_states(device, change):
    a = draw(device)
    before = a["initial_states"], a["initial_states"].clone()
    a |= change(a)
    (out, final), (exact_out, states) = (
        mamba_chunk_scan_combined(**a, return_final_states=True),
        exact(a),
    )
    assert (out.dtype, final.dtype) == (torch.bfloat16, torch.float32)
    assert relative_error(out, exact_out) < TENSOR_ERROR
    assert relative_error(final, states[:, -1]) < TENSOR_ERROR
    assert torch.equal(mamba_chunk_scan_combined(**a), out)
    assert torch.equal(*before)


def test_each_packed_sequences_state(device):
    a = draw(device, batch=1) | {"seq_idx": indices(device, [0] * 7 + [1] * 33)}
    packing = {"cu_seqlens": indices(device, 0, 7, 40), "return_varlen_states": True}
    out, final, each = mamba_chunk_scan_combined(**a | packing, return_final_states=True)
    exact_out, states = exact(a)
    pairs = (out, exact_out), (final, states[:, -1]), (each, states[0, [6, 39]])
    assert all(x.shape == y.shape and relative_error(x, y) < TENSOR_ERROR for x, y in pairs)
    assert torch.equal(mamba_chunk_scan_combined(**a | packing)[1], each)


def test_no_tokens_leave_the_initial_states(device):
    a = draw(device, tokens=0)
    out, final = mamba_chunk_scan_combined(**a, return_final_states=True)
    assert out.shape == a["x"].shape
    assert torch.equal(final, a["initial_states"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"x": a["x"][0]}, "x must have 4 dimensions"),
        (lambda a: {"x": a["x"].float()}, "x must be bfloat16 or float16"),
        (lambda a: {"B": a["B"][:, 1:]}, "B must have x's batch and tokens"),
        (lambda a: {"z": a["x"][:1]}, "z must have shape"),
        (lambda a: {"seq_idx": a["dt"][:1, :, 0]}, "seq_idx must have shape"),
        (lambda a: {"initial_states": a["initial_states"].mT}, "initial_states must have shape"),
        (lambda a: {"return_varlen_states": True}, "needs cu_seqlens"),
        (lambda a: {"return_varlen_states": True, "cu_seqlens": torch.arange(3)}, "a batch of 1"),
        (lambda a: {"A": a["A"].requires_grad_()}, "no backward pass"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    a = draw("cpu")
    with pytest.raises((ValueError, RuntimeError), match=message):
        mamba_chunk_scan_combined(**a | change(a))
