"""chunk_gated_delta_rule and chunk_kda, against FLA's definitions written out in float64."""

import pytest
import torch
import torch.nn.functional as F

from ebbtide import chunk_gated_delta_rule, chunk_kda
from ebbtide.checks.prefill_oracle import error_in_tolerances

both = pytest.mark.parametrize("op", [chunk_gated_delta_rule, chunk_kda], ids=["GDN", "KDA"])
BATCH, TOKENS, HEADS, K, V = 2, 21, 4, 32, 16


def draw(op, device="cpu", batch=BATCH, sizes=(K, V), dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    q, k = F.normalize(normal(2, batch, TOKENS, 2, sizes[0]), dim=-1).to(dtype)
    channels = sizes[:1] if op is chunk_kda else ()
    return {
        "q": q,
        "k": k,
        "v": normal(batch, TOKENS, HEADS, sizes[1]).to(dtype),
        "g": -0.2 * normal(batch, TOKENS, HEADS, *channels).abs(),
        "beta": normal(batch, TOKENS, HEADS).sigmoid(),
        "initial_state": normal(BATCH, HEADS, *sizes),
        "output_final_state": True,
    }


def by_definition(q, k, v, g, beta, initial_state, output_final_state, scale=None):
    q, k = (x.double().repeat_interleave(2, 2) for x in (q, k))
    state, outputs = initial_state.double(), []
    for t in range(q.shape[1]):
        state = state * g[:, t].double().exp().reshape(len(q), HEADS, -1, 1)
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], beta[:, t, :, None] * error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, 1) * (scale or q.shape[-1] ** -0.5), state


def assert_close(results, exact):
    torch.testing.assert_close(results, exact, rtol=1e-4, atol=1e-5, check_dtype=False)


@both
def test_the_plain_call_leaves_its_arguments_alone(op, device):
    a = draw(op, device)
    out, state = op(a["q"], a["k"], a["v"], a["g"], a["beta"], 0.4, a["initial_state"], True)
    assert_close((out, state), by_definition(**draw(op, device), scale=0.4))
    assert state.is_contiguous()
    torch.testing.assert_close(a, draw(op, device), rtol=0, atol=0)


@both
def test_released_models_sizes(op, device):
    a = draw(op, device, sizes=(128, 128), dtype=torch.bfloat16)
    out, state = op(**a)
    assert (out.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    assert max(map(error_in_tolerances, (out, state), by_definition(**a))) <= 1


@both
def test_heads_of_256(op, device):
    a = draw(op, device, sizes=(256, 256))
    assert_close(op(**a), by_definition(**a))


@both
def test_no_state_in_or_out(op, device):
    a = draw(op, device)
    out, state = op(**a | {"initial_state": None, "output_final_state": False})
    assert state is None
    assert_close(out, by_definition(**a | {"initial_state": 0 * a["initial_state"]})[0])


@both
@pytest.mark.parametrize("flag", ["state_v_first", "transpose_state_layout"])
def test_transposed_states(op, flag, device):
    a = draw(op, device)
    out, state = op(**a | {"initial_state": a["initial_state"].mT.contiguous(), flag: True})
    assert_close((out, state.mT), by_definition(**a))


@both
def test_packed_sequences(op, device):
    a = draw(op, device, batch=1)
    out, states = op(**a, cu_seqlens=torch.tensor([0, 5, TOKENS], device=device))
    for n, tokens in enumerate((slice(5), slice(5, None))):
        own = {name: a[name][:, tokens] for name in ("q", "k", "v", "g", "beta")}
        exact = by_definition(**a | own | {"initial_state": a["initial_state"][n, None]})
        assert_close((out[:, tokens], states[n, None]), exact)


@pytest.mark.parametrize("beta", ["given", "sigmoid", "doubled"])
@pytest.mark.parametrize(
    ("op", "gate"),
    [
        *((chunk_gated_delta_rule, gate) for gate in ("given", "softplus")),
        *((chunk_kda, gate) for gate in ("given", "softplus", "bounded", "no A_log")),
    ],
)
def test_gates_and_norm_in_the_kernel(op, gate, beta, device):
    a = draw(op, device)
    raw, options = dict(a), {"use_qk_l2norm_in_kernel": True}
    raw["q"], raw["k"] = 3 * a["q"], 5 * a["k"]
    if gate != "given":
        A_log = torch.linspace(-2, 0, HEADS, device=device) * (gate != "no A_log")
        bias = torch.linspace(-1, 1, a["g"][0, 0].numel(), device=device)
        x, rate = (
            a["g"] + bias.view_as(a["g"][0, 0]),
            A_log.exp().view(-1, *[1] * (op is chunk_kda)),
        )
        a["g"] = -3 * (rate * x).sigmoid() if gate == "bounded" else -rate * F.softplus(x)
        options |= {"use_gate_in_kernel": True, "dt_bias": bias}
        options |= {"A_log": A_log} if gate != "no A_log" else {}
        options |= {"safe_gate": True, "lower_bound": -3.0} if gate == "bounded" else {}
    if beta != "given":
        a["beta"] = a["beta"].sigmoid() * (2 if beta == "doubled" else 1)
        options |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": beta == "doubled"}
    assert_close(op(**raw, **options), by_definition(**a))


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"v": a["v"].requires_grad_()}, "no backward pass"),
        (lambda a: {"cp_context": object()}, "cp_context isn't supported"),
        (lambda a: {"return_intermediate_states": True}, "return_intermediate_states isn't"),
        (lambda a: {"head_first": True}, "head_first isn't"),
        (lambda a: {"allow_neg_eigval": True}, "needs use_beta_sigmoid_in_kernel"),
        (lambda a: {"use_gate_in_kernel": True, "safe_gate": True}, "needs (A_log|lower_bound)"),
        (lambda a: {"cu_seqlens": torch.tensor([0, 5, 9])}, "needs a batch of 1, got 2"),
        (lambda a: {"cu_seqlens": torch.tensor([0.0, 5.5])}, "cu_seqlens must be integers"),
        (lambda a: {"cu_seqlens": torch.arange(0)}, "one more than the sequences"),
        (lambda a: {"cu_seqlens": [0, 5]}, "cu_seqlens must be a tensor, got list"),
        (lambda a: {"beta": None}, "beta must be a tensor, got NoneType"),
        (lambda a: {"use_gate_in_kernel": True, "A_log": torch.zeros(1)}, "A_log must have shape"),
        (
            lambda a: {
                "use_gate_in_kernel": True,
                "A_log": torch.zeros(HEADS),
                "dt_bias": torch.zeros(K),
            },
            "dt_bias must have shape",
        ),
        (lambda a: {"g": a["g"][0]}, "g must have . dimensions"),
        (lambda a: {"k": a["k"].transpose(0, 1)}, "k must have q's batch and tokens"),
        (lambda a: {"initial_state": a["initial_state"].mT}, r"shape \[2, 4, 32, 16\]"),
        (lambda a: {"initial_state": a["initial_state"][:1]}, "initial_state must have shape"),
    ],
)
def test_bad_arguments(op, change, message):
    a = draw(op)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        op(**a | change(a))


@pytest.mark.parametrize("raw_beta", [False, True])
def test_a_positive_bound_is_refused(raw_beta):
    options = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": raw_beta}
    with pytest.raises(RuntimeError, match="lower_bound must be negative"):
        chunk_kda(**draw(chunk_kda), **options, lower_bound=5.0)


@both
def test_unknown_keywords_are_ignored_as_in_fla(op):
    a = draw(op)
    torch.testing.assert_close(op(**a, chunk_size=32, use_cache=True), op(**a), rtol=0, atol=0)
