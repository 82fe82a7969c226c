"""When a log is written out, and when it writes back."""

from dataclasses import replace

import pytest
import torch
from op_checks import LOG_ROUNDING, draw, ints

from ebbtide import commit_log, export_states, flush_log
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.checks.oracle import relative_error

LAYERS, ROWS = 3, 16
CASES = {
    "gdn": DeltaCase(key_dim=32, value_dim=16),
    "kda": DeltaCase(key_dim=32, value_dim=16, decay="channel"),
    "mamba": MambaCase(dim=16, dstate=32),
}
each_family = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


class Model:
    """Layers that share a log, and repeat their inputs."""

    def __init__(self, case, rows, tokens, device):
        case = replace(case, lengths=(tokens,) * len(rows), slot_columns=tokens)
        self.log, self.rows = case.empty_log(ROWS, device, LAYERS), ints(rows, device)
        drawn = [draw("deferred", replace(case, seed=seed), device) for seed in range(LAYERS)]
        self.op, self.layers = drawn[0][0], [a for _, a in drawn]
        self.pools = [a["state"] for a in self.layers]
        self.slots = torch.stack([a["slots"] for a in self.layers])
        self.accepted = torch.ones_like(self.rows)

    def step(self, layers=range(LAYERS)):
        shared = {"log": self.log, "log_rows": self.rows, "num_accepted": self.accepted}
        return [self.op(**self.layers[n] | shared | {"layer": n, "out": None}) for n in layers]

    def commit(self, accepted):
        commit_log(self.log, log_rows=self.rows, num_accepted=self.accepted.fill_(accepted))

    def flush(self):
        flush_log(self.log, self.pools, log_rows=self.rows, slots=self.slots)

    def checkpoints(self):
        return torch.stack([pool[own] for pool, own in zip(self.pools, self.slots, strict=True)])

    def exported(self):
        """Exports the state of a single sequence to slot 0, and gives it."""
        spare = torch.zeros_like(self.slots)
        export_states(self.log, self.pools, spare, log_rows=self.rows, slots=self.slots)
        return torch.stack([pool[:1] for pool in self.pools])


@each_family
@pytest.mark.parametrize("row", [0, 15])
@pytest.mark.parametrize("order", [(0, 1, 2), (0,), (2, 1, 0)])
def test_an_export_before_the_commit_is_the_last_committed_state(order, row, case, device):
    model, write_backs = Model(case, [row], 4, device), 0
    for _ in range(8):
        committed, checkpoints = model.exported(), model.checkpoints()
        model.step(order)
        assert relative_error(model.exported(), committed.double()) < 1e-6
        write_backs += not torch.equal(model.checkpoints(), checkpoints)
        model.step(range(len(order), LAYERS))
        model.commit(3)
    assert write_backs


@each_family
@pytest.mark.parametrize("stepped", [1, LAYERS])
@pytest.mark.parametrize("earlier_steps", [0, 1, 2, 5], ids=["empty", "overlap", "apart", "full"])
def test_a_flush_before_the_commit_keeps_the_step(earlier_steps, stepped, case, device):
    flushed, plain = models = [Model(case, [15], 4, device) for _ in range(2)]
    for model in models * earlier_steps:
        model.step(), model.commit(3)
    committed = plain.exported()
    flushed.step(range(stepped))
    flushed.flush()
    assert relative_error(flushed.checkpoints(), committed.double()) < 1e-6
    flushed.step(range(stepped, LAYERS)), plain.step()
    for model in models:
        model.commit(3)
    assert flushed.log.lengths.tolist() == [0] * 15 + [3]
    assert relative_error(flushed.exported(), plain.exported().double()) < LOG_ROUNDING


@each_family
@pytest.mark.parametrize("tokens", [1, 4])
def test_a_request_alone_has_the_same_bits_in_any_row(tokens, case, device):
    def serve(row):
        model, outputs = Model(replace(case, state_dtype=torch.bfloat16), [row], tokens, device), []
        for _ in range(20):
            outputs += model.step()
            commit_log(model.log)
        return torch.stack(outputs)

    assert torch.equal(serve(0), serve(11))


@pytest.mark.parametrize("flushed", [False, True])
@pytest.mark.parametrize("capacity", [4, 16])
def test_requests_that_start_together_write_back_apart(capacity, flushed, device):
    case = replace(CASES["gdn"], log_capacity=capacity)
    model, counts = Model(case, range(capacity), 1, device), []
    if flushed:
        model.step(), model.commit(1), model.flush()
    for _ in range(40):
        before = model.checkpoints()[0]
        model.step([0]), model.commit(1)
        counts.append(int((model.checkpoints()[0] != before).flatten(1).any(1).sum()))
    assert counts == [0] + [1] * 39
