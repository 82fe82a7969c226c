"""vLLM's conv and chunked scan for Mamba-2, from a pool of states and back into it."""

from functools import partial

import torch
from torch import Tensor

from ebbtide.bench.peers.prefill import planned_conv
from ebbtide.bench.suite import Call
from ebbtide.checks.draw import Arguments


def vllm(a: Arguments, chunk_size: int) -> Call:
    """Triton tunes the scan's kernels at their first call.

    As in vLLM, initial states are gathered only for a batch in which some sequence has one.
    """
    from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen
    from vllm.v1.attention.backends.mamba2_attn import compute_varlen_chunk_metadata

    starts, slots, pool, resumes = a["cu_seqlens"], a["slots"], a["state"], a["has_initial_state"]
    sizes = [a[name][0].numel() for name in "xBC"]
    projected = a["x"].as_strided((len(a["x"]), sum(sizes)), (a["x"].stride(0), 1))
    conv = partial(
        planned_conv(a),
        *(projected.T, a["conv_weight"], a["conv_bias"], a["conv_state"]),
        has_initial_state=resumes,
    )
    chunks = ("cu_chunk_seqlens", "last_chunk_indices", "seq_idx")
    scan = partial(
        mamba_chunk_scan_combined_varlen,
        **{name: a[name] for name in ("dt", "A", "D", "dt_bias", "dt_softplus", "out")},
        **dict(zip(chunks, compute_varlen_chunk_metadata(starts, chunk_size), strict=True)),
        chunk_size=chunk_size,
        cu_seqlens=starts,
        state_dtype=pool.dtype,
        final_states_out=pool,
        final_state_indices=slots,
    )
    gathers = bool(resumes.any())

    def call() -> Tensor:
        parts = zip("xBC", conv().T.split(sizes, 1), strict=True)
        states = torch.where(resumes[:, None, None, None], pool[slots], 0) if gathers else None
        scan(**{name: part.view_as(a[name]) for name, part in parts}, initial_states=states)
        return a["out"]

    return call
