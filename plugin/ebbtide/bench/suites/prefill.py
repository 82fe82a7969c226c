"""`ebbtide bench prefill`: `prefill_delta_rule` beside FlashInfer and FlashKDA."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ebbtide import prefill_delta_rule
from ebbtide.bench import tables
from ebbtide.bench.layers import (
    PEER_ERROR,
    Check,
    Layers,
    calling,
    error_in_used_slots,
    layer_count,
)
from ebbtide.bench.peers import prefill
from ebbtide.bench.runner import rounded, summary_of
from ebbtide.bench.suite import Call, Contender, Outcome, Suite
from ebbtide.bench.tables import OURS
from ebbtide.bench.targets import Target
from ebbtide.checks import prefill_oracle as oracle
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.draw import Arguments
from ebbtide.checks.oracle import relative_error
from ebbtide.harness.reports import Report
from ebbtide.reference.delta import unit_length

HEAD_DIM, MAX_LAYERS = 128, 16
KDA_LAYER = "KDA layer"  # with the conv and the norm
GDN_DECAYS = {"weak": -0.004, "strong": -2.0}  # A token's mean log decay.
KDA_BIASES = {"weak": -6.0, "strong": 2.0}  # These give log decays of about -0.02 and -4.


@dataclass(frozen=True)
class Shape:
    work: str  # "GDN", "KDA" or `KDA_LAYER`
    batch: int
    tokens: int
    key_heads: int
    value_heads: int
    decay: str = "weak"

    @property
    def traffic(self) -> int:
        """The bytes of q, k, v, KDA's g and the output, and of reading and writing the states."""
        rows = 2 * self.key_heads + (2 if self.work == "GDN" else 3) * self.value_heads
        return self.batch * HEAD_DIM * (2 * rows * self.tokens + 8 * self.value_heads * HEAD_DIM)

    def draw(self, device: str, seed: int) -> Arguments:
        """Inputs as the peer takes them: normalised and gated ahead for GDN, and raw for KDA."""
        kda = self.work != "GDN"
        case = DeltaCase(
            (self.tokens,) * self.batch,
            key_heads=self.key_heads,
            group=self.value_heads // self.key_heads,
            decay="bounded" if kda else "head",
            raw_gates=kda,
            gate="sigmoid",
            page_padding=0,
            seed=seed,
        )
        if self.work == KDA_LAYER:
            a = case.layer_prefill(device)
        else:
            a = case.prefill(device)
            a |= {name: a[name].contiguous() for name in (*prefill.INPUTS, "state")}
        a["slots"] = a["slots"].contiguous()
        a["cu_seqlens"] = torch.arange(self.batch + 1, device=device).int() * self.tokens
        if kda:
            bias = torch.full_like(a["dt_bias"], KDA_BIASES[self.decay], dtype=torch.float32)
            return a | {"A_log": torch.zeros_like(a["A_log"]), "dt_bias": bias}
        a |= {name: unit_length(a[name].float()).bfloat16() for name in "qk"}
        return a | {"g": a["g"] * (GDN_DECAYS[self.decay] / a["g"].mean()), "l2_norm": False}


OUR_PREFILL = Contender(OURS, calling(prefill_delta_rule))
PEERS = {
    "GDN": [
        Contender("FlashInfer", partial(prefill.flashinfer, in_place=False), "as in vLLM"),
        Contender("FlashInfer", prefill.flashinfer, "in place"),
        Contender("FlashInfer", partial(prefill.flashinfer, split=False), "whole"),
    ],
    "KDA": [Contender("FlashKDA", prefill.flashkda, "as in vLLM")],
    KDA_LAYER: [
        Contender("FlashKDA", partial(prefill.kda_layer, conv_launches=1), "as in GLM"),
        Contender("FlashKDA", partial(prefill.kda_layer, conv_launches=3), "as in Kimi-K3"),
    ],
}


def expected_of(
    in_chunks: Callable[[Arguments], tuple[Tensor, Tensor]], a: Arguments
) -> dict[str, Tensor]:
    """An oracle's outputs, and the pool with its last states."""
    out, last_states = in_chunks(a)
    return {"out": out, "state": a["state"].double().index_put((a["slots"],), last_states)}


def trial(shape: Shape, device: str) -> Layers:
    def in_tolerance(actual: Tensor, exact: Tensor, a: Arguments) -> bool:
        if actual is a["out"] and "z" in a:  # The norm magnifies a row that nearly cancels.
            return error_in_used_slots(actual, exact) <= oracle.TENSOR_ERROR
        return oracle.error_in_tolerances(actual, exact) <= 1

    check = Check(partial(expected_of, oracle.expected_in_chunks), in_tolerance)
    return Layers(partial(shape.draw, device), check, layer_count(shape.traffic, MAX_LAYERS))


def figures(outcome: Outcome[Shape]) -> Report:
    """The host's time for a call, and where there is a target, the whole layer's time."""
    row: Report = {}
    if outcome.shape in TARGETS and len(outcome.best) > 1:
        try:
            row["layer_microseconds"] = _time_whole_layers(outcome)
        except Exception as failure:  # vLLM's conv or norm may fail, and the prefills still count.
            outcome.problems["the whole layer"] = summary_of(failure)
    return row | host_times(outcome)


def host_times(outcome: Outcome[Any]) -> Report:
    host = {
        name: outcome.gpu.host_microseconds(x.graph.calls[0]) for name, x in outcome.best.items()
    }
    return {"host_microseconds": rounded(host)}


def _time_whole_layers(outcome: Outcome[Shape]) -> dict[str, float]:
    """Each side's best prefill with the conv and the norm, if the two outputs agree."""
    shape, gpu, best = outcome.shape, outcome.gpu, outcome.best

    def build(name: str, a: Arguments) -> Call:
        layer = prefill.our_layer if name == OURS else prefill.vllm_layer
        log_decay = GDN_DECAYS[shape.decay] if shape.work == "GDN" else None
        return layer(best[name].contender.build(a), a, log_decay)

    if not relative_error(*(build(x, shape.draw(gpu.device, 0))() for x in best)) <= PEER_ERROR:
        raise ValueError("the two outputs differ")
    layers = [shape.draw(gpu.device, n) for n in range(layer_count(shape.traffic, MAX_LAYERS))]
    return rounded(gpu.microseconds_per_call({x: [build(x, a) for a in layers] for x in best}))


def _pair(key: str, style: str, factor: int, row: Report) -> str:
    values, names = row.get(key, {}), (OURS, *row["speed_up"])
    return " / ".join(format(factor * values[x], style) for x in names if x in values)


PAIRS = "A pair of figures is ours and then the peer's."
HOST_AND_ERROR: tables.Columns = {
    "Host": partial(_pair, "host_microseconds", ".0f", 1),
    "Error, %": partial(_pair, "errors", ".2f", 100),
}


def tabulate(rows: list[Report]) -> list[tables.Table]:
    prompt = {"Prompt": lambda row: "{work} {key_heads}/{value_heads}, {decay} decay".format(**row)}
    columns: tables.Columns = {
        **tables.SHARE_OF_CEILING,
        "Layer": partial(_pair, "layer_microseconds", ".0f", 1),
        **HOST_AND_ERROR,
    }
    if all(row["work"] == KDA_LAYER for row in rows):  # Their times are already the layer's.
        columns = {name: cell for name, cell in columns.items() if name != "Layer"}
    return [tables.timings(rows, prompt, columns, PAIRS)]


_GDN_HEADS = ((4, 8), (16, 16), (16, 32), (16, 48))
_TARGETS = {
    Shape("GDN", 1, 512, 16, 32): Target("FlashInfer", 1.2, 2.5),
    **{Shape("GDN", 1, 8192, *heads): Target("FlashInfer", 1.0, 1.5) for heads in _GDN_HEADS},
    Shape("GDN", 8, 1024, 16, 32): Target("FlashInfer", 1.0, 1.25),
    Shape("KDA", 1, 8192, 32, 32): Target("FlashKDA", 1.1, 2.0),
    Shape("KDA", 8, 1024, 32, 32): Target("FlashKDA", 1.1, 2.0),
}
TARGETS = {replace(x, decay=decay): [_TARGETS[x]] for x in _TARGETS for decay in GDN_DECAYS}
SUITE = Suite(
    shapes=[
        *TARGETS,
        *(Shape("GDN", 1, 32_768, *heads) for heads in ((2, 8), (16, 32))),
        *(Shape("GDN", *load, 16, 32) for load in ((1, 64), (1, 2048), (4, 2048), (64, 32))),
        *(Shape("KDA", *load, 32, 32) for load in ((1, 512), (64, 32))),
    ],
    quick_shapes=list(TARGETS),
    contenders=lambda shape: [OUR_PREFILL, *PEERS[shape.work]],
    trial=trial,
    targets=lambda outcome: TARGETS.get(outcome.shape, []),
    figures=figures,
    tables=tabulate,
    gib_needed=20,
)
