"""Each library's `selective_state_update`, given the same arguments."""

from functools import partial

from torch import Tensor

from ebbtide import selective_state_update
from ebbtide.checks.draw import Arguments
from ebbtide.cli.bench import FORCED
from ebbtide.cli.bench.contenders import Builder, Call

ALGORITHMS = {FORCED + name: name for name in ("simple", "vertical", "horizontal")}
PEERS = ("vLLM", "FlashInfer")


def builders() -> dict[str, Builder]:
    """A peer that isn't installed raises when it is built."""
    ours = {"ebbtide": "auto"} | ALGORITHMS
    return {
        **{name: partial(_ebbtide, algorithm) for name, algorithm in ours.items()},
        **dict(zip(PEERS, (_vllm, _flashinfer), strict=True)),
    }


def _ebbtide(algorithm: str, a: Arguments) -> Call:
    return partial(selective_state_update, **a, algorithm=algorithm)


def vllm_update(a: Arguments) -> Tensor:
    """vLLM's Triton kernel, which is its default."""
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


def _vllm(a: Arguments) -> Call:
    return partial(vllm_update, a)


def _flashinfer(a: Arguments) -> Call:
    from flashinfer import mamba

    # With ragged tokens, it is compiled for the longest sequence.
    longest = a["state_batch_indices"].shape[1] if a.get("cu_seqlens") is not None else 0
    return partial(mamba.selective_state_update, **a, cache_steps=longest)
