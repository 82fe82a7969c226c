"""A layer's prefill, from a pool of states and back into it, on SGLang's Triton kernels or ours."""

from functools import partial

from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel

from ebbtide.bench import timing
from ebbtide.bench.measure import draw_layers
from ebbtide.bench.prefill import contenders, measure
from ebbtide.bench.prefill.shapes import Shape
from ebbtide.bench.sglang.decode import PEER
from ebbtide.checks.draw import Arguments


def stock(a: Arguments) -> contenders.Call:
    inputs = [a[name][None] for name in ("q", "k", "v", "g", "beta")]
    routing = {"ssm_states": a["state"], "cache_indices": a["slots"]}
    routing["query_start_loc"] = a["cu_seqlens"]
    if "A_log" not in a:
        gdn = partial(TritonGDNKernel().extend, *inputs, **routing, use_qk_l2norm_in_kernel=False)
        return lambda: gdn()[0][0]
    gates = {
        "A_log": a["A_log"],
        "dt_bias": a["dt_bias"].flatten(),
        "lower_bound": a["lower_bound"],
    }
    kda = partial(TritonKDAKernel().extend, *inputs, **routing, **gates, beta_is_raw=True)
    return lambda: kda()[0]


def check_and_time(shape: Shape) -> tuple[dict[str, float], dict[str, str]]:
    builders: dict[measure.Key, contenders.Builder] = {("ebbtide", ""): contenders.ours}
    builders[PEER, ""] = stock
    right, problems = measure.check(shape, builders)
    layers = draw_layers(partial(shape.draw, measure.DEVICE), shape.traffic, measure.MAX_LAYERS)
    # SGLang works out a batch's chunks once, on the host, which a graph can't capture.
    layers = [a | {"cu_seqlens": layers[0]["cu_seqlens"]} for a in layers]
    calls = {key[0]: list(map(builders[key], layers)) for key in right}
    for first, *_ in calls.values():
        first()
    return timing.microseconds_per_call(calls), problems
