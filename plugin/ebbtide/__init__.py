"""CUDA kernels that make hybrid language models serve faster.

The public names are those in `__all__`. Submodules are internal.
"""

from importlib.metadata import version

import torch

try:
    import ebbtide._C as _C  # noqa: F401  It registers the ops, and needs torch's libraries.
except ImportError as error:
    raise ImportError(
        f"ebbtide's compiled extension can't load beside torch {torch.__version__}: {error}. "
        "It needs a CUDA build of torch 2.11 or newer. If this is one, reinstall ebbtide"
    ) from error

from ebbtide.ops.attention import AttentionPlan, paged_attention
from ebbtide.ops.delta import (
    deferred_delta_step,
    fused_delta_step,
    prefill_delta_rule,
    recurrent_delta_rule,
)
from ebbtide.ops.fla import chunk_gated_delta_rule, chunk_kda
from ebbtide.ops.log import StateLog, commit_log, export_states, flush_log
from ebbtide.ops.mamba import deferred_mamba_step, prefill_mamba
from ebbtide.ops.mamba_ssm import mamba_chunk_scan_combined
from ebbtide.ops.ssu import selective_state_update
from ebbtide.transformers import patch_transformers

__all__ = [
    "AttentionPlan",
    "StateLog",
    "__version__",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "commit_log",
    "deferred_delta_step",
    "deferred_mamba_step",
    "export_states",
    "flush_log",
    "fused_delta_step",
    "mamba_chunk_scan_combined",
    "paged_attention",
    "patch_transformers",
    "prefill_delta_rule",
    "prefill_mamba",
    "recurrent_delta_rule",
    "selective_state_update",
]
__version__ = version("ebbtide")
