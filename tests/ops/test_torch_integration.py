"""The ops under torch.library's checks, torch.compile, CUDA graphs and streams."""

from dataclasses import replace

import pytest
import torch
from op_checks import DELTA_OPS, MAMBA_OPS, RecordOp, assert_same_bytes, draw, restore, snapshot

from ebbtide import StateLog
from ebbtide.checks import oracle
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.mamba_cases import MambaCase

pytestmark = pytest.mark.parametrize(
    ("kind", "verify"),
    [
        pytest.param(kind, case(lengths=(3, 1, 2), slot_columns=3), id=op.__name__)
        for case, ops in ((DeltaCase, DELTA_OPS), (MambaCase, MAMBA_OPS))
        for kind, op in ops.items()
    ],
)


def separate(arguments):
    """The same values, finite and with no storage shared, as opcheck's comparisons need."""

    def clean(value):
        if isinstance(value, StateLog):
            return StateLog(*map(clean, value))
        return value.nan_to_num().contiguous() if isinstance(value, torch.Tensor) else value

    return {name: clean(value) for name, value in arguments.items()}


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.slow
def test_opcheck(kind, verify, decode, device):
    op, arguments = draw(kind, type(verify)() if decode else verify, device)
    arguments = separate(arguments)
    with RecordOp() as recorded:
        op(**arguments)
    assert set(torch.library.opcheck(*recorded.call).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_compile_with_fullgraph(kind, verify, dynamic, device):
    op = draw(kind, verify, device)[0]
    eager, compiled = (separate(draw(kind, verify, device)[1]) | {"out": None} for _ in range(2))
    torch.compiler.reset()
    layer = torch.compile(lambda a: op(**a) * 2, fullgraph=True, dynamic=dynamic)
    assert torch.equal(layer(compiled), op(**eager) * 2)
    compiled, eager = oracle.by_name(compiled), oracle.by_name(eager)
    for pool in set(oracle.WRITTEN) & set(eager) - {"out"}:
        assert torch.equal(compiled[pool], eager[pool])


def test_autocast_changes_nothing(kind, verify, device):
    (op, plain), (_, cast) = (draw(kind, verify, device) for _ in range(2))
    op(**plain)
    with torch.autocast(device, torch.bfloat16):
        op(**cast)
    assert_same_bytes(cast, snapshot(plain))


@pytest.mark.gpu
def test_graph_replay_follows_changed_inputs(kind, verify):
    op, captured = draw(kind, verify, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        op(**captured)
    for seed, lengths in enumerate([(1, 3, 2), (3, 0, 3), (2, 2, 2)], 1):
        fresh = draw(kind, replace(verify, lengths=lengths, seed=seed), "cuda")[1]
        restore(captured, snapshot(fresh))
        graph.replay()
        op(**fresh)
        assert_same_bytes(captured, snapshot(fresh))


@pytest.mark.gpu
def test_runs_on_the_current_stream(kind, verify):
    op, arguments = draw(kind, verify, "cuda")
    expected = op(**draw(kind, verify, "cuda")[1])
    values = arguments["v" if "v" in arguments else "x"]
    late = values.clone()
    values.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        values.copy_(late)
        assert torch.equal(op(**arguments), expected)
