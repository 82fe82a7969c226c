"""Mamba-2's state update in vLLM and FlashInfer, and vLLM's layer around it."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ebbtide.bench import timing
from ebbtide.bench.layers import BYTES_PER_GRAPH, MAX_LAYERS
from ebbtide.bench.mamba_layer import POSITIONAL, conv_input, update_arguments
from ebbtide.bench.suite import Call
from ebbtide.checks.draw import Arguments

Launch = tuple[int, int]  # A CTA's rows of the state, and its warps.
# These are vLLM's defaults, and all that its own tuning picks on an H100.
LAUNCHES = ((4, 1), (4, 4), (4, 8), (8, 1), (8, 2), (8, 4), (16, 1), (16, 2), (16, 4), (64, 8))

_fastest: dict[tuple[object, ...], Launch] = {}


def flashinfer_update(a: Arguments) -> Call:
    from flashinfer import mamba

    # With ragged tokens, FlashInfer compiles its kernel for the longest sequence.
    longest = a["state_batch_indices"].shape[1] if a.get("cu_seqlens") is not None else 0
    return partial(mamba.selective_state_update, **a, cache_steps=longest)


def vllm_update(a: Arguments) -> Tensor:
    """Tunes a shape that vLLM ships no settings for, so a graph can't capture the first call."""
    from vllm.model_executor.layers.mamba.ops import mamba_ssm

    state = a["state"]
    if is_tuned(state):
        return _update(a)
    shape = (state.shape, state.dtype, a["x"].shape)
    if shape not in _fastest:
        _fastest[shape] = fastest_launch(a)
    with mamba_ssm.override_ssm_config(_fastest[shape]):
        return _update(a)


def is_tuned(state: Tensor) -> bool:
    from vllm.model_executor.layers.mamba.ops import mamba_ssm

    dtype = str(state.dtype).removeprefix("torch.")
    return not state.is_cuda or bool(mamba_ssm.get_ssm_configs(*state.shape[2:], dtype))


def fastest_launch(a: Arguments) -> Launch:
    """Times each launch on copies of the state."""
    from vllm.model_executor.layers.mamba.ops import mamba_ssm

    def update(launch: Launch, layer: Arguments) -> None:
        with mamba_ssm.override_ssm_config(launch):
            _update(layer)

    count = min(max(round(BYTES_PER_GRAPH / a["state"].nbytes), 1), MAX_LAYERS)
    layers = [a | {"state": a["state"].clone()} for _ in range(count)]
    for launch in LAUNCHES:
        update(launch, layers[0])  # Triton has to compile before the capture.
    times = timing.microseconds_per_call(
        {str(launch): [partial(update, launch, layer) for layer in layers] for launch in LAUNCHES}
    )
    return min(LAUNCHES, key=lambda launch: times[str(launch)])


def _update(a: Arguments) -> Tensor:
    from vllm.model_executor.layers.mamba.ops import mamba_ssm
    from vllm.platforms import current_platform

    mamba_ssm.selective_state_update(
        *(a[name] for name in (*POSITIONAL, "D", "dt_bias")),
        dt_softplus=a["dt_softplus"],
        state_batch_indices=a["state_batch_indices"],
        dst_state_batch_indices=a["dst_state_batch_indices"],
        null_block_id=a["pad_slot_id"],
        out=a["out"],
        num_accepted_tokens=a.get("num_accepted_tokens"),
        cu_seqlens=a.get("cu_seqlens"),
        is_blackwell=current_platform.is_device_capability_family(100),
    )
    return a["out"]


def vllm_layer(a: Arguments, recurrence: Callable[[Arguments], object] = vllm_update) -> Call:
    """vLLM's conv, and then a recurrence that takes the arguments of `selective_state_update`."""
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update

    inputs = conv_input(a)
    # vLLM convolves in place, but a conv that is fed its own result at every step overflows.
    convolved = inputs.new_empty_strided(inputs.shape, inputs.stride())
    update = update_arguments(a, convolved)

    def call(num_accepted: Tensor | None) -> Tensor:
        causal_conv1d_update(
            *(inputs, a["conv_state"], a["conv_weight"], a["conv_bias"], "silu"),
            conv_state_indices=update["state_batch_indices"],
            num_accepted_tokens=num_accepted,
            query_start_loc=update["cu_seqlens"],
            max_query_len=len(inputs) // len(a["slots"]),
            out=convolved,
        )
        recurrence(update | {"num_accepted_tokens": num_accepted})
        return a["out"]

    return call
