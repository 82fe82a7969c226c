"""Draws and checks prefill's arguments, for each of its kernels."""

import pytest
import torch
from op_checks import assert_correct, assert_same_bytes, restore, snapshot, storage_bytes

from ebbtide import prefill_delta_rule
from ebbtide.checks import oracle, prefill_oracle
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.ops.library import has_warpgroup_mma
from ebbtide.reference.delta import gated_norm


class Prefill:
    """Draws arguments for one kernel, and checks them within that kernel's tolerance."""

    def __init__(self, kernel):
        self.device = "cpu" if kernel == "cpu" else "cuda"
        self.algorithm = "chunked" if kernel.startswith("chunked") else "recurrent"
        # With this many empty sequences, the launch plan gives each CTA a whole head.
        self.padding = (0,) * 70 * (kernel == "chunked-whole-heads")
        if self.algorithm == "chunked" and not has_warpgroup_mma(torch.cuda.current_device()):
            pytest.skip("needs Hopper")

    def __call__(self, lengths, kind="prefill", **fields):
        case = DeltaCase((*lengths, *self.padding), **{"key_heads": 1} | fields)
        return getattr(case, kind)(self.device) | {"algorithm": self.algorithm}

    def check(self, arguments, cancellation=1):
        def chunked_error(actual, exact):
            rows = (actual.double() != exact).any(-1)  # an untouched slot would dilute the error
            return prefill_oracle.error_in_tolerances(actual[rows], exact[rows]) / cancellation

        measure = chunked_error if self.algorithm == "chunked" else None
        assert_correct(prefill_delta_rule, arguments, measure=measure)

    def check_replays(self, first_lengths, *later_lengths, **fields):
        """A graph gives the same bytes as a call, whatever lengths it was captured with."""
        captured = self(first_lengths, **fields)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            prefill_delta_rule(**captured)
        for seed, lengths in enumerate(later_lengths, 1):
            fresh = self(lengths, seed=seed, **fields)
            restore(captured, snapshot(fresh))
            graph.replay()
            prefill_delta_rule(**fresh)
            assert_same_bytes(captured, snapshot(fresh))


def check_convolved(a):
    """The conv's results are rounded to bf16, as the chunks' operands are. Histories are exact."""

    def error(actual, exact):
        if actual.shape == a["conv_state"].shape:
            same = actual.nan_to_num(9) == exact.to(actual.dtype).nan_to_num(9)
            return 0 if same.all() else torch.inf
        rows = (actual.double() != exact).any(-1)
        return prefill_oracle.error_in_tolerances(actual[rows], exact[rows])

    assert_correct(prefill_delta_rule, a, measure=error)


def is_chunked(a):
    """Whether the chunked kernel runs this batch, given that its prompts are long on average."""
    q, v = a["q"], a["v"]
    fits = q.dtype == torch.bfloat16 and q.shape[-1] == v.shape[-1] == 128
    can_run = q.is_cuda and has_warpgroup_mma(q.device.index)
    return fits and can_run and a.get("algorithm") != "recurrent"


def check_normed(a, tokens=slice(None)):
    """The outputs are within one rounding, and the norm changes no bit of the states.

    Only the chunked kernel rounds its readout, so the others' is taken with fp32 inputs.
    """
    before = snapshot(a)
    off = dict.fromkeys(("z", "norm_weight", "out_scale", "out"))
    plain, states = prefill_delta_rule(**a | off), storage_bytes(a["state"]).clone()
    restore(a, before)
    if not is_chunked(a):
        plain = prefill_delta_rule(**a | off | {name: a[name].float() for name in "qkv"})
        restore(a, before)
    norm = a["z"], a["norm_weight"], a.get("norm_eps", 1e-6), a["gate"] == "sigmoid"
    exact = gated_norm(plain.double(), *norm, a.get("out_scale"))[tokens]
    assert exact.isfinite().all()
    assert oracle.error_in_tolerances(prefill_delta_rule(**a)[tokens], exact) <= 1
    assert torch.equal(storage_bytes(a["state"]), states)
