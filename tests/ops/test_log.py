"""The log over many steps: commits, write-backs, flushes and exports."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from op_checks import (
    FLOATS,
    LOG_ROUNDING,
    assert_correct,
    assert_same_bytes,
    ints,
    snapshot,
)

from ebbtide import (
    StateLog,
    commit_log,
    deferred_delta_step,
    export_states,
    flush_log,
    fused_delta_step,
)
from ebbtide.checks import oracle
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.oracle import relative_error
from ebbtide.reference import log as reference

PER_TOKEN = ("q", "k", "v", "g", "beta", "z")


class Verifier:
    """The same requests on the deferred step, on the fused step, and in float64."""

    def __init__(self, case, device, **overrides):
        self.case, self.device = case, device
        self.stock = case.step(device) | overrides
        self.stock["num_accepted"].fill_(1)
        self.slots = self.stock["slots"][:, 0]
        pools = {name: self.stock[name].clone() for name in ("state", "conv_state", "out")}
        self.exact = self.stock | {name: pool.double() for name, pool in pools.items()}
        self.log, self.rows = map(case.deferred(device).get, ("log", "log_rows"))
        self.log.cursors.zero_()
        self.ours = self.stock | pools
        self.ours |= {"slots": self.slots, "log": self.log, "log_rows": self.rows}

    def step(self, accepted):
        """Gives each op's output, and float64's."""
        for name in PER_TOKEN:
            self.stock[name].normal_()
        self.exact |= oracle.expected(fused_delta_step, self.exact)
        outputs = deferred_delta_step(**self.ours), fused_delta_step(**self.stock)
        self.stock["num_accepted"].copy_(torch.tensor(accepted))
        commit_log(self.log, log_rows=self.rows, num_accepted=self.stock["num_accepted"])
        return *outputs, self.exact["out"]

    def exact_states(self, rewind=0):
        columns = self.stock["num_accepted"].long()[:, None] - 1 - rewind
        return self.exact["state"][self.stock["slots"].gather(1, columns)[:, 0]]

    def exported(self, rewind=0):
        pool, spare = self.ours["state"], self.stock["slots"][:, 1]
        rewind = torch.full_like(spare, rewind)
        export_states(self.log, [pool], spare, rewind=rewind, log_rows=self.rows, slots=self.slots)
        return pool[spare]


@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize(("tokens", "capacity"), [(2, 2), (2, 5), (4, 16), (7, 9), (16, 16)])
@pytest.mark.gpu_smoke
@pytest.mark.slow
def test_a_run_follows_the_recurrence(tokens, capacity, decay, device):
    case = DeltaCase(
        lengths=(tokens,) * 3,
        slot_columns=tokens,
        dtype=torch.float32,
        key_dim=32,
        value_dim=16,
        decay=decay,
        log_capacity=capacity,
    )
    run, rng, write_backs = Verifier(case, device), random.Random(0), 0
    for step in range(24):
        accepted = [tokens, 1, rng.randint(1, tokens)]
        checkpoints = run.ours["state"][run.slots]
        ours, _, exact = run.step(accepted)
        write_backs += not torch.equal(checkpoints, run.ours["state"][run.slots])
        assert relative_error(ours, exact) < LOG_ROUNDING
        assert relative_error(run.exported(), run.exact_states()) < LOG_ROUNDING
        if step == 15:
            flush_log(run.log, [run.ours["state"]], log_rows=run.rows, slots=run.slots)
            assert not run.log.lengths.any()
            assert relative_error(run.ours["state"][run.slots], run.exact_states()) < LOG_ROUNDING
    assert write_backs >= 4


@pytest.mark.parametrize(
    ("key_dim", "value_dim", "decay"), [(96, 192, "head"), (256, 256, "head"), (64, 256, "channel")]
)
@pytest.mark.gpu_smoke
def test_a_run_of_wide_heads(key_dim, value_dim, decay, device):
    sizes = {"key_heads": 1, "group": 1, "key_dim": key_dim, "value_dim": value_dim}
    case = DeltaCase((4, 4), slot_columns=4, decay=decay, log_capacity=9, **sizes)
    run = Verifier(case, device, beta_scale=2.0)
    first = run.ours["state"][run.slots]
    for step in range(8):
        run.step([4, 1 + step % 3])
        assert relative_error(run.exported(), run.exact_states()) < LOG_ROUNDING
    assert not torch.equal(first, run.ours["state"][run.slots])
    flush_log(run.log, [run.ours["state"]], log_rows=run.rows, slots=run.slots)
    assert relative_error(run.ours["state"][run.slots], run.exact_states()) < LOG_ROUNDING


def test_the_state_at_any_token_of_the_last_step_can_be_exported(device):
    run = Verifier(DeltaCase(lengths=(4, 4), slot_columns=4), device)
    for _ in range(6):
        run.step([4, 4])
        for rewind in range(4):
            assert relative_error(run.exported(rewind), run.exact_states(rewind)) < LOG_ROUNDING
    assert run.exported(17).isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state_dtype", "decay"), [(torch.float32, "head"), (torch.bfloat16, "channel")], ids=str
)
def test_the_error_does_not_grow(state_dtype, decay, device):
    """One head all but never forgets, which is where roundings would add up."""
    steps, dim = (10_000, 128) if device == "cuda" else (1000, 16)
    case = DeltaCase(
        lengths=(4,),
        slot_columns=4,
        key_heads=1,
        key_dim=dim,
        value_dim=dim,
        state_dtype=state_dtype,
        decay=decay,
    )
    torch.manual_seed(0)
    run = Verifier(case, device, A_log=torch.tensor([-14.0, -2.0], device=device))
    inputs = {name: torch.randn(steps, *run.stock[name].shape).to(case.dtype) for name in PER_TOKEN}
    accepted = torch.randint(1, 5, (steps, 1), dtype=torch.int32)

    # float64 runs on the CPU, so that a GPU never has to be waited for.
    exact = {name: x.cpu().clone() if torch.is_tensor(x) else x for name, x in run.exact.items()}
    expected = []
    for step in range(steps):
        exact |= oracle.expected(fused_delta_step, exact | {n: x[step] for n, x in inputs.items()})
        exact["num_accepted"] = accepted[step]
        expected.append(exact["out"])

    inputs, accepted = {name: x.to(device) for name, x in inputs.items()}, accepted.to(device)
    outputs = []
    for step in range(steps):
        own = {name: x[step] for name, x in inputs.items()} | {"out": None}
        outputs += [deferred_delta_step(**run.ours | own), fused_delta_step(**run.stock | own)]
        commit_log(run.log, log_rows=run.rows, num_accepted=accepted[step])
        run.stock["num_accepted"].copy_(accepted[step])
    expected = torch.stack(expected)[:, None]
    errors = torch.stack(outputs).cpu().unflatten(0, (-1, 2)) - expected
    squares = (
        (errors.square().sum(-1) / expected.square().sum(-1)).unflatten(0, (10, -1)).sum((1, 3))
    )
    ours, stock = squares.sqrt().unbind(1)  # [tenth of the run, head]
    assert (ours <= 2 * stock).all(), ours / stock
    assert (ours[-3:].mean(0) <= 1.1 * ours[1:4].mean(0)).all(), ours
    if state_dtype == torch.float32:
        run.exact["state"] = exact["state"].to(device)
        assert relative_error(run.exported(), run.exact_states()) < LOG_ROUNDING


@pytest.mark.parametrize("capacity", [1, 2, 7, 8, 9, 15])
@pytest.mark.parametrize("decay", ["head", "bounded"])
def test_every_length_of_log(capacity, decay, device):
    for tokens in {1, min(capacity, 3)}:
        case = DeltaCase(lengths=(tokens,) * 17, key_heads=1, decay=decay, log_capacity=capacity)
        assert_correct(deferred_delta_step, case.deferred(device))


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_entries_outside_the_range_of_fp16(size, device):
    case = DeltaCase(lengths=(2,), slot_columns=2, dtype=torch.float32)
    run = Verifier(case, device)
    run.stock["conv_weight"][-case.value_heads * case.value_dim :] *= size
    for arguments in (run.ours, run.exact):
        arguments["state"] *= size
    for _ in range(3):
        run.step([2])
        assert relative_error(run.exported(), run.exact_states()) < LOG_ROUNDING


def test_a_rejected_token_leaves_no_trace(device):
    case = DeltaCase(lengths=(4,), slot_columns=4)
    results = []
    for spoil in (False, True):
        arguments = case.deferred(device)
        fresh = {name: arguments[name].clone() for name in PER_TOKEN}
        for name in PER_TOKEN if spoil else ():
            arguments[name][2:] = torch.nan
        outputs = [deferred_delta_step(**arguments)[:2].clone()]
        for accepted in (2, 4, 4, 4, 4):
            counts = arguments["num_accepted"].fill_(accepted)
            commit_log(arguments["log"], log_rows=arguments["log_rows"], num_accepted=counts)
            outputs.append(deferred_delta_step(**arguments | fresh).clone())
        results.append(torch.cat(outputs))
    assert torch.equal(*results)


@pytest.mark.parametrize("rows", [[-1, 0], [1, 3], [2**31 - 1, 2]])
def test_a_sequence_without_a_row_is_padding(rows, device):
    arguments = DeltaCase().deferred(device) | {"log_rows": ints(rows, device)}
    assert_correct(deferred_delta_step, arguments)
    assert [bool(out.any()) for out in arguments["out"]] == [0 <= row < 3 for row in rows]


def test_a_damaged_cursor_stays_within_its_row(device):
    arguments = DeltaCase(log_capacity=4).deferred(device)
    for entries in arguments["log"][:-1]:
        entries.nan_to_num_(0.5)
    arguments["log"].lengths[arguments["log_rows"]] = ints([-5, 2**31 - 1], device)
    arguments["log"].cursors[:, 1] = -1
    assert_correct(deferred_delta_step, arguments)


def test_a_commit_clamps_its_count_and_takes_effect_once(device):
    arguments = DeltaCase(lengths=(3, 3, 3, 0), slot_columns=3).deferred(device)
    log, rows = arguments["log"], arguments["log_rows"]
    log.cursors.zero_()
    deferred_delta_step(**arguments)
    for _ in range(2):
        commit_log(log, log_rows=rows, num_accepted=ints([0, 2, 9, 1], device))
        assert log.lengths[rows].tolist() == [1, 2, 3, 0]


def test_layers_share_a_cursor_and_nothing_else(device):
    case = DeltaCase(lengths=(3, 2), log_capacity=6)
    alone = [replace(case, seed=seed).deferred(device) for seed in range(3)]
    together = [replace(case, seed=seed).deferred(device) for seed in range(3)]
    log = StateLog(*map(torch.cat, zip(*(a["log"][:-1] for a in together), strict=True)), None)
    log = log._replace(cursors=torch.zeros_like(alone[0]["log"].cursors))
    shared = {"log_rows": ints([2, 0], device)}
    for arguments in alone:
        arguments["log"].cursors.zero_()
    for _ in range(5):
        for layer, (one, layered) in enumerate(zip(alone, together, strict=True)):
            expected = deferred_delta_step(**one | shared)
            commit_log(one["log"])
            actual = deferred_delta_step(**layered | shared | {"log": log, "layer": layer})
            assert torch.equal(actual, expected)
        commit_log(log)


def draw_write_out(device, layers=2, **fields):
    """Each layer has slots of its own for the sequences, and as many to spare."""
    case = DeltaCase(**{"lengths": (1,) * 6} | fields)
    drawn = [case.deferred(device) for _ in range(layers)]
    log = StateLog(*map(torch.cat, zip(*(a["log"][:-1] for a in drawn), strict=True)), None)
    log = log._replace(cursors=drawn[0]["log"].cursors)
    log.scales.mul_(torch.arange(1, layers + 1, device=device)[:, None, None, None])
    count = len(case.lengths)
    pool = drawn[0]["state"]
    states = [pool.new_empty(2 * count + 1, *pool.shape[1:]).normal_() for _ in range(layers)]
    slots = torch.stack([torch.randperm(2 * count, device=device).int() + 1 for _ in states])
    arguments = {"log": log, "states": states, "log_rows": drawn[0]["log_rows"], "null_slot": 0}
    return arguments | {"slots": slots[:, :count]}, slots[:, count:]


def assert_written_out(arguments, destinations=None, rewind=None):
    log, states = arguments["log"], arguments["states"]
    exact, cursors = [pool.double() for pool in states], log.cursors.clone()
    reference.write_log_states(
        *(exact, *(entries.double() for entries in log[:-1]), cursors, arguments["log_rows"]),
        *(arguments["slots"], destinations, rewind, arguments["null_slot"]),
    )
    before = [pool.clone() for pool in states]
    if destinations is None:
        flush_log(**arguments)
    else:
        export_states(**arguments, destinations=destinations, rewind=rewind)
    assert torch.equal(log.cursors, cursors)
    for pool, expected, old in zip(states, exact, before, strict=True):
        assert not torch.equal(pool, old)
        assert oracle.error_in_tolerances(pool, expected) <= 1
        assert torch.equal(pool[expected == old], old[expected == old])


@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize("state_dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("key_dim", "value_dim"), [(128, 128), (16, 64), (96, 80), (96, 192)])
@pytest.mark.gpu_smoke
def test_writing_out(key_dim, value_dim, state_dtype, decay, device):
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "state_dtype": state_dtype}
    arguments, spare = draw_write_out(device, decay=decay, **sizes)
    assert_written_out(arguments, spare, ints([0, 1, 2, -1, 3, 20_000_000], device))
    assert_written_out(arguments)


@pytest.mark.parametrize("state_dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("key_dim", "value_dim"), [(144, 48), (256, 48), (256, 256)])
def test_writing_out_keys_of_two_blocks(key_dim, value_dim, state_dtype, device):
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "state_dtype": state_dtype}
    arguments, spare = draw_write_out(device, key_heads=1, **sizes)
    assert_written_out(arguments, spare)
    assert_written_out(arguments)


@pytest.mark.parametrize(("layers", "sequences"), [(70, 3), (1, 600)])
@pytest.mark.slow
def test_writing_out_many_layers_or_sequences(layers, sequences, device):
    small = {"key_heads": 1, "key_dim": 16, "value_dim": 16}
    arguments, spare = draw_write_out(device, layers, lengths=(1,) * sequences, **small)
    assert_written_out(arguments, spare)
    assert_written_out(arguments | {"slots": arguments["slots"][0]})


def test_writing_out_skips_padding(device):
    arguments, spare = draw_write_out(device)
    arguments["log_rows"][0] = -1
    arguments["slots"][:, 1], spare[:, 2], spare[:, 3] = 0, 10**6, arguments["slots"][:, 3]
    assert_written_out(arguments, spare)
    assert_written_out(arguments)


BAD_WRITE_OUTS = {
    "states must hold a pool for each layer": lambda a: {"states": []},
    "a pool for each of log's 2 layers, got 1": lambda a: {"states": a["states"][:1]},
    "states must be of one dtype": lambda a: {"states": [a["states"][0], a["states"][1].half()]},
    "states must have shape": lambda a: {"states": [a["states"][0], a["states"][1][1:]]},
    "states must be contiguous": lambda a: {"states": [pool.mT for pool in a["states"]]},
    "up to 256 and 256, got 8 and 128": lambda a: {"states": [x[:, :, :8] for x in a["states"]]},
    "log.updates must have shape": lambda a: {"states": [x[:, :2] for x in a["states"]]},
    "slots must have shape": lambda a: {"slots": a["slots"][:1]},
    "destinations must be int32": lambda a: {"destinations": a["destinations"].long()},
    "rewind must have shape": lambda a: {"rewind": a["log_rows"][:2]},
}


@pytest.mark.parametrize("message", BAD_WRITE_OUTS)
def test_bad_arguments_for_writing_out(message, device):
    arguments, spare = draw_write_out(device)
    arguments |= {"destinations": spare}
    pools = dict(zip("ab", arguments["states"], strict=True))
    before = snapshot(arguments | pools)
    with pytest.raises(RuntimeError, match=message):
        export_states(**arguments | BAD_WRITE_OUTS[message](arguments))
    assert_same_bytes(arguments | pools, before)


@pytest.mark.parametrize("capacity", [0, 17])
def test_a_bad_capacity(capacity):
    sizes = dict.fromkeys(["rows", "key_heads", "value_heads", "key_dim", "value_dim"], 16)
    with pytest.raises(ValueError, match=f"capacity must be 1 to 16, got {capacity}"):
        StateLog.allocate(**sizes, capacity=capacity)


def test_opcheck(device):
    arguments, spare = draw_write_out(device, key_dim=16, value_dim=16)
    log, rows = StateLog(*(x.nan_to_num() for x in arguments["log"])), arguments["log_rows"]
    log.cursors[:, 3] = 1
    write_out = (arguments["states"], *log, rows, arguments["slots"])
    for op, args in [
        (torch.ops.ebbtide.commit_log, (log.cursors, rows, None)),
        (torch.ops.ebbtide.write_log_states, (*write_out, spare, None, 0)),
        (torch.ops.ebbtide.write_log_states, (*write_out, None, None, 0)),
    ]:
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_graph_of_step_commit_and_flush_replays():
    def run(a):
        deferred_delta_step(**a)
        commit_log(a["log"], log_rows=a["log_rows"], num_accepted=a["num_accepted"])
        flush_log(a["log"], [a["state"]], log_rows=a["log_rows"][:1], slots=a["slots"][:1])

    captured, eager = (DeltaCase(lengths=(3, 2), slot_columns=3).deferred("cuda") for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run(captured)
    for accepted in itertools.islice(itertools.cycle((1, 3, 2)), 20):
        for arguments in (captured, eager):
            arguments["num_accepted"].fill_(accepted)
        graph.replay()
        run(eager)
        assert_same_bytes(captured, snapshot(eager))
