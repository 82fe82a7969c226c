"""The workload of the deferred suites, and their check over a run of steps."""

from functools import partial

import pytest
import torch
from bench_fakes import TinyDeferred, TinyKda, TinyMambaDeferred, measure

from ebbtide import fused_delta_step
from ebbtide.bench import steps
from ebbtide.bench.suite import Contender, Mismatch
from ebbtide.bench.suites import deferred, kda, mamba_deferred, olmo


def fused(work):
    """A peer that writes every state, as vLLM's layer does, and runs on any device."""
    return steps.stock_stack(deferred.GDN, lambda a: partial(fused_delta_step, **a), work)


def around_the_last_layer(contender, wrapper):
    """`wrapper` takes the layer's arguments and its call, and then the call's keywords."""

    def build(work):
        stack = contender.build(work)
        last = partial(wrapper, stack.layers[-1], stack.calls[-1])
        return stack._replace(calls=[*stack.calls[:-1], last])

    return contender._replace(build=build)


@pytest.mark.parametrize("module", [deferred, kda, olmo, mamba_deferred])
def test_no_layer_stays_in_l2(module):
    for shape in module.SUITE.shapes:
        count = steps.Workload(shape.case, "cpu").layer_count
        assert count % steps.GROUP_LAYERS == 0
        assert count * shape.traffic >= steps.BYTES_PER_STEP


@pytest.mark.parametrize("batch", [1, 128])
@pytest.mark.parametrize(("tokens", "mean"), [(2, 1.4), (4, 2.8), (8, 5.6)])
def test_acceptance(tokens, mean, batch):
    counts = steps.accepted_counts(tokens, batch)
    assert counts.float().mean() == pytest.approx(mean, abs=0.01)
    assert 1 <= counts.min() < counts.max() <= tokens
    assert batch == 1 or (counts != counts[:, :1]).any(1).all()
    assert torch.equal(counts, steps.accepted_counts(tokens, batch))


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        *(
            (deferred, TinyDeferred(*x))
            for x in [(1, 1), (1, 5, "bfloat16"), (2, 1), (4, 5), (8, 2)]
        ),
        *((mamba_deferred, TinyMambaDeferred(*x)) for x in [(1, 1), (1, 5, "bfloat16"), (4, 5)]),
    ],
)
def test_the_check_reads_a_written_back_state_in_every_sequence(module, shape, device, two_layers):
    trial, states = module.SUITE.trial(shape, device), []

    def watch(a, call, **accepted):
        states.append(a["state"][a["slots"]])
        return call(**accepted)

    assert trial.check(around_the_last_layer(module.CONTENDERS[0], watch)) < steps.OUR_ERROR
    assert (states[-1] != states[0]).flatten(1).any(1).all()
    if module is deferred:
        # A peer rounds a 16-bit state at every step, and those errors add up.
        limit = steps.OUR_ERROR if shape.state == "float32" else steps.PEER_ERROR
        assert trial.check(Contender("peer", fused)) < limit


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (deferred, TinyDeferred(4, 1)),
        (kda, TinyKda(4, 1, 1)),
        (mamba_deferred, TinyMambaDeferred(4, 1)),
    ],
)
def test_the_check_notices_a_lost_write_back(module, shape, two_layers):
    def lose(a, call, **accepted):
        before, out = a["state"].clone(), call(**accepted)
        a["state"].copy_(before)
        return out

    ours, *_ = module.SUITE.contenders(shape)
    loser = around_the_last_layer(ours, lose)._replace(name="peer")
    with pytest.raises(Mismatch):
        module.SUITE.trial(shape, "cpu").check(loser)


def test_a_row_has_the_time_of_one_layer_and_step(two_layers):
    calls = iter(range(1000))

    def one_nan(a, call, **accepted):
        return call(**accepted) * (torch.nan if next(calls) == 2 else 1)

    def wrong_counts(a, call, num_accepted):
        return call(num_accepted=num_accepted.flip(0))

    peer = Contender("vLLM", fused)
    faulty = [
        around_the_last_layer(peer._replace(name=wrapper.__name__), wrapper)
        for wrapper in (one_nan, wrong_counts)
    ]
    row = measure(deferred.SUITE, TinyDeferred(4, 2), [deferred.CONTENDERS[0], peer, *faulty])
    assert list(row["problems"]) == ["one_nan", "wrong_counts"]
    assert row["steps"] == {"ebbtide": 64, "vLLM": 4}
    assert row["layers"] == {"ebbtide": 2, "vLLM": 2}
    assert row["microseconds"] == {"ebbtide": 5, "vLLM": 5}
    assert row["share_of_ceiling"] == round(2 * 2 * 32 * 32 * 4 / 5e-6 / 1e9, 3)
    assert row["mean_accepted"] == pytest.approx(2.8, abs=0.01)
