"""Each library's prefill, from a pool of states and back into it.

A call gives its output, and its keywords replace the inputs that it was built for. What a layer
doesn't repeat is done ahead.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ebbtide import prefill_delta_rule
from ebbtide.checks.draw import Arguments

Call = Callable[..., Tensor]
Builder = Callable[[Arguments], Call]

FLASHINFER, FLASHKDA = "FlashInfer", "FlashKDA"
PEERS = {"GDN": FLASHINFER, "KDA": FLASHKDA}
# Whether FlashInfer splits sequences, and whether it is given the pool itself.
FLASHINFER_SETTINGS: dict[str, tuple[str | bool, bool]] = {
    "as in vLLM": ("auto", False),
    "in place": ("auto", True),
    "whole": (False, True),
}


def builders(work: str) -> dict[tuple[str, str], Builder]:
    """By name and setting. A peer that isn't installed raises when it is built."""
    chosen: dict[tuple[str, str], Builder] = {("ebbtide", ""): ours}
    if work == "KDA":
        return chosen | {(FLASHKDA, "as in vLLM"): _flashkda}
    settings = FLASHINFER_SETTINGS.items()
    return chosen | {(FLASHINFER, name): partial(_flashinfer, *how) for name, how in settings}


def ours(a: Arguments) -> Call:
    return partial(prefill_delta_rule, **a)


def _around_the_pool(a: Arguments, run: Callable[..., Tensor]) -> Call:
    """`run` takes the initial states and gives the last ones."""
    from vllm.model_executor.layers.mamba.ops.gather_initial_states import gather_initial_states
    from vllm.model_executor.layers.mamba.ops.scatter_states import scatter_states

    pool, slots = a["state"], a["slots"]
    resumes = torch.ones_like(slots, dtype=torch.bool)

    def call(**inputs: Tensor) -> Tensor:
        scatter_states(pool, run(gather_initial_states(pool, slots, resumes), **inputs), slots)
        return a["out"]

    return call


def _flashinfer(split: str | bool, in_place: bool, a: Arguments) -> Call:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    run = partial(
        chunk_gated_delta_rule,
        **{name: a[name] for name in ("q", "k", "v", "beta", "cu_seqlens")},
        g=a["g"].exp(),
        output=a["out"],
        output_final_state=True,
        use_cp=split,
        backend="flashinfer",
    )
    if not in_place:
        return _around_the_pool(a, lambda states, **inputs: run(initial_state=states, **inputs)[1])
    pool, slots = a["state"], a["slots"]
    run = partial(run, state_indices=slots, max_seqlen=len(a["q"]) // len(slots))
    return lambda **inputs: run(initial_state=pool, output_state=pool, **inputs)[0]


def _flashkda(a: Arguments) -> Call:
    import vllm._flashkda_C  # noqa: F401

    ops, (tokens, heads, size) = torch.ops._flashkda_C, a["q"].shape
    workspace = a["q"].new_empty(
        ops.get_workspace_size(tokens, heads, len(a["slots"])), dtype=torch.uint8
    )
    last = a["state"][a["slots"]]

    def run(states: Tensor, **inputs: Tensor) -> Tensor:
        ops.fwd(
            *((a | inputs)[name][None] for name in ("q", "k", "v", "g", "beta")),
            *(size**-0.5, a["out"][None], workspace, a["A_log"], a["dt_bias"], a["lower_bound"]),
            cu_seqlens=a["cu_seqlens"],
            initial_state=states,
            final_state=last,
        )
        return last

    return _around_the_pool(a, run)
