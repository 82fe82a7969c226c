"""What the attention and prefill suites check and count beyond the runner."""

from dataclasses import replace

import pytest
from bench_fakes import measure

from ebbtide import paged_attention
from ebbtide.bench.layers import calling
from ebbtide.bench.peers import prefill as prefill_peers
from ebbtide.bench.suite import Contender
from ebbtide.bench.suites import attention, prefill
from ebbtide.bench.suites.prefill import OUR_PREFILL
from ebbtide.bench.targets import Target
from ebbtide.reference.delta import log_decay_of

pytestmark = pytest.mark.usefixtures("two_layers")
VERIFY, PROMPTS = attention.Shape(2, 4, 128, 4, 2, 64), prefill.Shape("GDN", 2, 20, 1, 2)


@pytest.mark.parametrize(
    ("factor", "problems", "passed"),
    [(1, [], True), (1.001, [], False), (1.02, ["ebbtide"], False)],
    ids=["right", "less accurate than FA4", "wrong"],
)
def test_attention_is_as_accurate_as_flash_attention_4(factor, problems, passed):
    ours = Contender("ebbtide", calling(paged_attention, scale=factor / 8))
    row = measure(attention.SUITE, VERIFY, [ours, Contender("FA4", calling(paged_attention))])
    assert (list(row["problems"]), row["passed"]) == (problems, passed)


@pytest.mark.parametrize(("factor", "is_timed"), [(1.05, True), (1.1, False)])
def test_a_peers_attention_may_have_fp8s_error(factor, is_timed):
    peer = Contender("FA4", lambda a: lambda: paged_attention(**a).mul_(factor))
    row = measure(attention.SUITE, VERIFY, [next(attention.contenders(VERIFY)), peer])
    assert ("FA4" in row["speed_up"]) == is_timed


def test_operations_count_the_keys_that_are_seen():
    assert attention.Shape(1, 3, 5, 2, 1, 64).operations == 4 * (3 + 4 + 5) * 2 * 64


@pytest.mark.parametrize(("name", "passed"), [("ebbtide", False), ("FlashInfer", True)])
def test_a_prefill_has_to_write_its_states(name, passed):
    forgetful = Contender(name, lambda a: OUR_PREFILL.build(a | {"state": a["state"].clone()}))
    row = measure(prefill.SUITE, PROMPTS, [OUR_PREFILL] * passed + [forgetful])
    assert row["problems"] == {name: "its state differs from the float64 reference"}
    assert row["passed"] == passed


@pytest.mark.parametrize("agree", [True, False])
@pytest.mark.parametrize("shape", [PROMPTS, replace(PROMPTS, work="KDA")], ids=["GDN", "KDA"])
def test_whole_layers_are_timed_only_if_they_agree(shape, agree, monkeypatch):
    def theirs(*arguments):
        call = prefill_peers.our_layer(*arguments)
        return call if agree else lambda: -call()

    monkeypatch.setitem(prefill.TARGETS, shape, [Target("Peer", 1.2)])
    monkeypatch.setattr(prefill_peers, "vllm_layer", theirs)
    peer = OUR_PREFILL._replace(name="Peer")
    row = measure(prefill.SUITE, shape, [OUR_PREFILL, peer], {"Peer": 13})
    assert row["status"] == "ok"
    differs = {"the whole layer": "ValueError: the two outputs differ"}
    assert row["problems"] == ({} if agree else differs)
    [table] = prefill.SUITE.tables([row])
    cells = dict(zip(table.headings, table.lines[0].cells, strict=True))
    assert (cells["Layer"], cells["Host"]) == ("10 / 13" if agree else "", "7 / 7")


@pytest.mark.parametrize(
    ("work", "decay", "mean"),
    [
        ("GDN", "weak", -0.004),
        ("GDN", "strong", -2),
        ("KDA", "weak", -0.02),
        ("KDA", "strong", -4.2),
    ],
)
def test_the_decays_are_as_described(work, decay, mean):
    a = replace(PROMPTS, work=work, decay=decay).draw("cpu", 0)
    gate = {name: a[name] for name in ("A_log", "dt_bias", "lower_bound") if name in a}
    assert float(log_decay_of(a["g"].float(), **gate).mean()) == pytest.approx(mean, rel=0.1)


def test_prefills_traffic_is_the_bytes_of_its_arguments():
    a = replace(PROMPTS, work="KDA").draw("cpu", 0)
    moved = sum(a[name].nbytes for name in ("q", "k", "v", "g", "out")) + 2 * a["state"][1:].nbytes
    assert replace(PROMPTS, work="KDA").traffic == moved
