"""The chunked kernel's error against float64, beside that of FLA's kernels in vLLM."""

import json
import os
from pathlib import Path

import pytest
import torch

from ebbtide import prefill_delta_rule
from ebbtide.checks import prefill_oracle as oracle
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.oracle import relative_error
from ebbtide.ops.library import has_warpgroup_mma
from ebbtide.reference.delta import gates

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
BIASES = {"weak": -6, "strong": 2, "repeated key": -12}


def fla(a):
    """The outputs and the last state."""
    from vllm.models.kimi_k3.nvidia.ops.third_party.kda import chunk_kda_with_fused_gate
    from vllm.third_party.flash_linear_attention.ops import chunk_gated_delta_rule

    q, k, v, g, beta = (a[name][None].contiguous() for name in ("q", "k", "v", "g", "beta"))
    options = {"initial_state": a["state"][a["slots"]], "output_final_state": True}
    options |= {
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": a["slots"].new_tensor([0, len(q[0])]),
    }
    if g.ndim == 4:
        raw = g, beta, a["A_log"], a["dt_bias"].float().flatten()
        out, state = chunk_kda_with_fused_gate(
            q, k, v, *raw, lower_bound=a["lower_bound"], **options
        )
    else:
        decay, beta = gates(g[0].double(), beta[0].double(), a["A_log"], a["dt_bias"], None, 1)
        g, beta = (x.permute(2, 0, 1).float().contiguous() for x in (decay.log(), beta))
        out, state = chunk_gated_delta_rule(q=q, k=k, v=v, g=g, beta=beta, **options)
    return out[0], state


def check_beside_peer(ours, theirs, exact, report, request):
    """The first three each hold the outputs and the last states."""
    errors = [list(map(relative_error, results, exact)) for results in (ours, theirs)]
    if folder := os.environ.get("EBBTIDE_REPORTS"):
        with Path(folder, f"{report}.jsonl").open("a") as file:
            print(json.dumps({"test": request.node.name, "errors": errors}), file=file)
    for own, peers in zip(*errors, strict=True):
        assert own <= oracle.PEER_ERROR_RATIO * peers < 0.5


@pytest.mark.parametrize("tokens", [1000, 16_384, 131_072])
@pytest.mark.parametrize("inputs", BIASES)
@pytest.mark.parametrize("decay", ["head", "channel", "bounded"])
def test_error_is_no_worse_than_flas(decay, inputs, tokens, request):
    if not has_warpgroup_mma(torch.cuda.current_device()):
        pytest.skip("needs Hopper")
    a = DeltaCase((tokens,), key_heads=4, group=1, decay=decay).prefill("cuda")
    a["A_log"].zero_(), a["dt_bias"].fill_(BIASES[inputs])
    if inputs == "repeated key":
        a["k"][:] = a["k"][0].clone()
        a["beta"].fill_(8)
    exact, theirs = oracle.expected_in_chunks(a), fla(a)
    ours = prefill_delta_rule(**a, algorithm="chunked"), a["state"][a["slots"]]
    check_beside_peer(ours, theirs, exact, "prefill_accuracy", request)
