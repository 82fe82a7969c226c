"""CUDA kernels that make hybrid language models serve faster.

The public names are those in `__all__`. Submodules are internal.
"""

from importlib.metadata import version

from ebbtide.ops.delta import deferred_delta_step, fused_delta_step, recurrent_delta_rule
from ebbtide.ops.log import StateLog, commit_log, export_states, flush_log

__all__ = [
    "StateLog",
    "__version__",
    "commit_log",
    "deferred_delta_step",
    "export_states",
    "flush_log",
    "fused_delta_step",
    "recurrent_delta_rule",
]
__version__ = version("ebbtide")
