"""Checkpoints that the log keeps as two planes."""

from dataclasses import replace

import pytest
import torch
from op_checks import assert_same_bytes, draw, ints, snapshot

from ebbtide import StateLog, commit_log, export_states, flush_log
from ebbtide.checks import oracle, split_oracle
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.harness.expectations import SPLIT_SUFFIX
from ebbtide.harness.probe import kernel_name
from ebbtide.ops.log import fold_step
from ebbtide.reference import log as reference
from ebbtide.reference import planes

FAMILIES = {
    "GDN": DeltaCase(key_heads=1, split=True),
    "KDA": DeltaCase(key_heads=2, group=1, decay="bounded", split=True),
    "Mamba-2": MambaCase(groups=1, group=3, split=True),
}
each_family = pytest.mark.parametrize("case", FAMILIES.values(), ids=FAMILIES)
PLANES_ERROR = 2**-22  # of a row's largest value


def on(device, case, **changes):
    """The CPU's reference runs the same code for any head size."""
    if device == "cpu" and isinstance(case, MambaCase):
        case = replace(case, dim=16, dstate=32)
    elif device == "cpu":
        case = replace(case, key_dim=32, value_dim=16)
    return draw("deferred", replace(case, **changes), device)


def routing(a):
    return {name: a[name] for name in ("log_rows", "slots", "null_slot")}


def assert_steps_are_correct(op, a):
    """The first step finds plain checkpoints, and the later ones split ones."""
    for _ in range(3):
        assert split_oracle.error(op, a) <= 1
        commit_log(a["log"], log_rows=a["log_rows"], num_accepted=a.get("num_accepted"))


@pytest.mark.gpu
@pytest.mark.parametrize("split", [True, False])
@each_family
def test_a_profile_shows_whether_a_step_was_split(case, split):
    op, a = on("cuda", case, split=split)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        op(**a)
        torch.cuda.synchronize()
    names = [kernel_name(event.key) for event in profile.key_averages()]
    (step,) = (name for name in names if "deferred_kernel" in name)
    assert step.endswith("::deferred_kernel" + SPLIT_SUFFIX * split)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0, 3e37])
def test_the_planes_keep_22_bits_of_each_row(size):
    state = torch.randn(2, 32, 48) * size * 10 ** -torch.linspace(0, 3, 32)[:, None]
    page, exponents = torch.empty_like(state), torch.empty(2, 32, dtype=torch.uint8)
    planes.split(page, exponents, state)
    largest = state.abs().amax(2, keepdim=True)
    assert exponents.all()
    assert ((planes.read(page, exponents) - state).abs() <= PLANES_ERROR * largest).all()
    assert ((planes.read(page, exponents, planes=1) - state).abs() <= 2**-11 * largest).all()


@each_family
@pytest.mark.parametrize("most", [1, 3, 8, 16])
@pytest.mark.gpu_smoke
def test_every_length_of_step_and_log(case, most, device):
    lengths = tuple((n + 1) % (most + 1) for n in range(17 if device == "cuda" else 4))
    assert_steps_are_correct(*on(device, case, lengths=lengths, slot_columns=most))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 8])
@pytest.mark.parametrize(
    "case",
    [
        DeltaCase(key_heads=16, group=3, fp8=True),
        DeltaCase(key_heads=48, group=1, decay="channel"),
        MambaCase(groups=8, group=12),
        MambaCase(groups=8, group=7, dim=64),
        MambaCase(groups=2, group=40, dim=16),
        MambaCase(groups=8, group=4, dim=112),
    ],
    ids=["GDN", "KDA", "heads of 80", "heads of 64", "heads of 16", "heads of 112"],
)
def test_a_full_gpu(case, tokens):
    case = replace(case, lengths=(tokens,) * 12, split=True)
    assert_steps_are_correct(*draw("deferred", case, "cuda"))


@pytest.mark.gpu
@each_family
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    "layout",
    [{"dtype": torch.float16}, {"dtype": torch.float32, "conv_width": 2, "conv_bias": True}],
    ids=["fp16", "fp32"],
)
def test_other_layouts(case, tokens, layout):
    op, a = on("cuda", case, lengths=(tokens,) * 5, conv_channels_first=True, **layout)
    assert_steps_are_correct(op, a)


@each_family
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_states_outside_the_range_of_fp16(case, size, device):
    op, a = on(device, case, lengths=(4,) * 5, slot_columns=4)
    a["state"] *= size
    a["log"].scales.mul_(size)
    assert_steps_are_correct(op, a)


@each_family
def test_a_state_of_zeros_may_have_any_exponents(case, device):
    """They are what large entries leave if they cancel."""
    op, a = on(device, case, lengths=(16,) * 3)
    a["state"].zero_(), a["log"].scales.zero_()
    a["log"].cursors[:, 4:].view(torch.uint8).fill_(200)
    assert_steps_are_correct(op, a)


@each_family
@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.gpu_smoke
def test_everything_that_is_written_out_is_plain(case, commits, device):
    """Without a commit, a row that was empty is split though it has no entries."""
    op, a = on(device, case, lengths=(2,) * 4)
    log, rows, slots = a["log"], a["log_rows"], a["slots"]
    log.cursors[rows[0]] = 0
    op(**a)
    if commits:
        commit_log(log, log_rows=rows)
    exact = split_oracle.checkpoints(a)
    whole = [x.double() for x in log[:-1]] + [log.cursors[:, :4].clone()]
    reference.write_log_states([exact], *whole, rows, slots, None, None, 0)

    before = snapshot(a)
    export_states(log, [a["state"]], ints([0], device), log_rows=rows[:1], slots=slots[:1])
    assert oracle.error_in_tolerances(a["state"][0], exact[slots[0]]) <= 1
    assert_same_bytes(a, {"cursors": before["cursors"]})

    flush_log(log, [a["state"]], **routing(a))
    assert not log.cursors[:, 4:].any()
    assert oracle.error_in_tolerances(a["state"][1:], exact[1:]) <= 1
    commit_log(log, log_rows=rows)
    assert_steps_are_correct(op, a)


@each_family
def test_layers_have_their_own_exponents(case, device):
    layers = [on(device, case, seed=seed) for seed in range(3)]
    (op, first), count = layers[0], len(layers)
    heads, rows, channels = first["state"].shape[1:]
    sizes = {
        "key_heads": heads // case.group,
        "value_heads": heads,
        "channel_decay": case.channel_decay,
    }
    log = StateLog.allocate(
        **sizes, layers=count, rows=3, key_dim=channels, value_dim=rows, split=True, device=device
    )
    alone = [on(device, case, seed=seed)[1] for seed in range(count)]
    for layer, ((_, a), same) in enumerate(zip(layers, alone, strict=True)):
        same["log"].cursors.zero_()
        for each in (a, same):
            each["state"] *= 100**layer
            each |= routing(first)
        assert torch.equal(op(**a | {"log": log, "layer": layer}), op(**same))
        commit_log(same["log"])
        flush_log(same["log"], [same["state"]], **routing(first))
    commit_log(log)
    flush_log(log, [a["state"] for _, a in layers], **routing(first))
    for (_, a), same in zip(layers, alone, strict=True):
        assert torch.equal(a["state"][1:], same["state"][1:])


@each_family
def test_a_cleared_row_takes_a_plain_checkpoint(case, device):
    op, a = on(device, case)
    plain = a["state"].clone()
    op(**a)
    a["state"].copy_(plain)
    for row in a["log_rows"].tolist():
        a["log"].clear(row)
    assert_steps_are_correct(op, a)


@pytest.mark.gpu
@each_family
@pytest.mark.parametrize("tokens", [1, 4, 8])
def test_a_sequence_has_the_same_bits_in_any_batch(case, tokens):
    (op, many), (_, one) = (on("cuda", case, lengths=(tokens,) * 300) for _ in range(2))
    per_token = ("q", "k", "v", "g", "beta", "z", "x", "dt", "B", "C", "out")
    one |= {name: one[name][:tokens] for name in per_token if name in one}
    one |= {name: one[name][:1] for name in ("slots", "log_rows")}
    for _ in range(17):
        assert torch.equal(op(**many)[:tokens], op(**one))
        for a in (many, one):
            commit_log(a["log"], log_rows=a["log_rows"])


@each_family
def test_a_split_log_needs_an_fp32_state(case, device):
    op, a = on(device, case, state_dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="a split log needs a float32 state"):
        op(**a)


def test_a_log_that_lasts_one_step_is_not_split():
    a = FAMILIES["GDN"].deferred("cpu")
    with pytest.raises(ValueError, match="can't be split"):
        fold_step(a["log"], [a["state"]], a["slots"], a["slots"] * 0)


@each_family
def test_the_cursors_must_fit_the_states(case, device):
    op, a = on(device, case)
    a["log"] = a["log"]._replace(cursors=a["log"].cursors[:, :8].contiguous())
    with pytest.raises(RuntimeError, match=r"must have 4 columns, or \d+ for a split log, got 8"):
        op(**a)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [DeltaCase(key_dim=64), MambaCase(dstate=64)], ids=["GDN", "Mamba"]
)
def test_a_gpu_splits_only_keys_of_128(case):
    op, a = draw("deferred", replace(case, split=True), "cuda")
    before = snapshot(a)
    with pytest.raises(RuntimeError, match=r"a split log needs .* got 64"):
        op(**a)
    with pytest.raises(RuntimeError, match="a split log needs keys of 128"):
        flush_log(a["log"], [a["state"]], **routing(a))
    assert_same_bytes(a, before)


class LongRun:
    """One sequence's decodes with a plain log and a split one, beside float64.

    Its heads are: one that forgets quickly, one that all but never does, one that only decays, and
    one whose rows differ in size by 1e6.
    """

    BUSY, REMEMBERS, DECAYS, UNEVEN = range(4)
    AT_ONCE = 16  # float64 takes this many tokens in a step

    def __init__(self, case, device):
        self.is_mamba = isinstance(case, MambaCase)
        heads = {"groups": 1} if self.is_mamba else {"key_heads": 1}
        case = replace(case, **heads, group=4, conv_bias=False)
        self.op, split = on(device, case, lengths=(1,))
        self.runs = [on(device, case, lengths=(1,), split=False)[1], split]
        wide = {"lengths": (self.AT_ONCE,), "split": False}
        self.exact = on(device, case, **wide)[1]
        self.per_token = ("x", "dt", "B", "C") if self.is_mamba else ("q", "k", "v", "g", "beta")
        self.tune(split)
        for a in (*self.runs, self.exact):
            a["log"].cursors.zero_()
            for name in ("state", "conv_state", "conv_weight", "A", "A_log", "dt_bias"):
                if name in a:
                    a[name].copy_(split[name])
        self.exact = {name: self.on_cpu(x) for name, x in self.exact.items()}

    @staticmethod
    def on_cpu(x):
        if isinstance(x, StateLog):
            return StateLog(*(each.cpu() for each in x))
        return x.cpu() if torch.is_tensor(x) else x

    def tune(self, a):
        """A raw gate of 0 gives these log decays."""
        rates = a["state"].new_tensor([0.1, 1e-6, 1e-4, 1e-3]) / torch.tensor(2.0).log()
        a["A"].copy_(-rates) if self.is_mamba else a["A_log"].copy_(rates.log())
        a["dt_bias"].zero_()
        rows = a["state"].shape[2]
        self.row_sizes = torch.ones(4, rows)
        self.row_sizes[self.UNEVEN], self.row_sizes[self.DECAYS] = torch.logspace(0, -6, rows), 0
        a["state"][:, self.UNEVEN] *= self.row_sizes[self.UNEVEN, :, None].to(a["state"].device)

    def advance(self, size):
        """Takes AT_ONCE tokens, whose values have this size."""
        inputs = {name: self.exact[name].normal_() for name in self.per_token}
        inputs["x" if self.is_mamba else "v"].mul_(size * self.row_sizes)
        inputs["dt" if self.is_mamba else "g"][:, self.DECAYS] = 0
        if not self.is_mamba:
            inputs["beta"][:, self.DECAYS] = -torch.inf
        written = oracle.expected(self.op, self.exact)
        log = StateLog(*(written[name] for name in StateLog._fields))
        reference.commit_log(log.cursors, None, None)
        self.exact |= {"log": log, "state": written["state"], "conv_state": written["conv_state"]}
        inputs = {name: x.to(self.runs[0]["state"].device) for name, x in inputs.items()}
        for a in self.runs:
            for token in range(self.AT_ONCE):
                self.op(**a | {name: x[token, None] for name, x in inputs.items()})
                commit_log(a["log"])

    def errors(self):
        """`[plain or split, head]`. Each row is measured against its own size."""
        exact, log = self.exact, self.exact["log"]
        entries = reference.Entries(*(x[0, exact["log_rows"][0]] for x in log[:-1]))
        state, errors = entries.fold(exact["state"][1], self.AT_ONCE), []
        for a in self.runs:
            spare = torch.zeros_like(a["slots"])
            export_states(a["log"], [a["state"]], spare, log_rows=a["log_rows"], slots=a["slots"])
            by_row = (a["state"][0].cpu() - state).norm(dim=2) / state.norm(dim=2)
            errors.append(by_row.square().mean(1).sqrt())
        return torch.stack(errors)


@pytest.mark.slow
@each_family
@pytest.mark.parametrize("growth", [1, 1e6, 1e-6])
def test_a_long_run_is_as_accurate_as_with_a_plain_log(case, growth, device):
    if isinstance(case, DeltaCase) and case.channel_decay:
        case = replace(case, decay="channel")
    torch.manual_seed(0)
    run, tenth, errors = LongRun(case, device), 63 if device == "cuda" else 3, []
    for step in range(10 * tenth):
        run.advance(growth ** (step / (10 * tenth)))
        if (step + 1) % tenth == 0:
            errors.append(run.errors())
    plain, split = torch.stack(errors).unbind(1)  # [tenth of the run, head]
    # A head that only decays has next to no error, so the planes' own last bits show there.
    assert (split <= 1.5 * plain + PLANES_ERROR).all(), split / plain
    ratios = split / plain
    assert (ratios[-3:].mean(0) <= 1.1 * ratios[1:4].mean(0)).all(), ratios
