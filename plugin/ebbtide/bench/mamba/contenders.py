"""Each library's `selective_state_update`, given the same arguments."""

from functools import partial

from ebbtide import selective_state_update
from ebbtide.bench import FORCED
from ebbtide.bench.contenders import Builder, Call
from ebbtide.bench.mamba.vllm_kernel import vllm_update
from ebbtide.checks.draw import Arguments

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


def _vllm(a: Arguments) -> Call:
    return partial(vllm_update, a)


def _flashinfer(a: Arguments) -> Call:
    from flashinfer import mamba

    # With ragged tokens, it is compiled for the longest sequence.
    longest = a["state_batch_indices"].shape[1] if a.get("cu_seqlens") is not None else 0
    return partial(mamba.selective_state_update, **a, cache_steps=longest)
