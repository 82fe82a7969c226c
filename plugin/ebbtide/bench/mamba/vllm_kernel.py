"""vLLM's Triton `selective_state_update`, tuned for shapes that it ships no settings for."""

from functools import partial

from torch import Tensor

from ebbtide.bench import timing
from ebbtide.bench.measure import BYTES_PER_GRAPH, MAX_LAYERS
from ebbtide.checks.draw import Arguments

Launch = tuple[int, int]  # rows to a CTA, and warps
# vLLM's defaults, and all that its own tuning picks on an H100.
LAUNCHES = ((4, 1), (4, 4), (4, 8), (8, 1), (8, 2), (8, 4), (16, 1), (16, 2), (16, 4), (64, 8))

_fastest: dict[tuple[object, ...], Launch] = {}


def vllm_update(a: Arguments) -> Tensor:
    """A shape's first call may tune, so it can't be in a CUDA graph's capture."""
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
        update(launch, layers[0])  # compiles
    times = timing.microseconds_per_call(
        {str(launch): [partial(update, launch, layer) for layer in layers] for launch in LAUNCHES}
    )
    return min(LAUNCHES, key=lambda launch: times[str(launch)])


def _update(a: Arguments) -> Tensor:
    from vllm.model_executor.layers.mamba.ops import mamba_ssm
    from vllm.platforms import current_platform

    mamba_ssm.selective_state_update(
        *(a[name] for name in ("state", "x", "dt", "A", "B", "C", "D", "dt_bias")),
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
