"""CUDA kernels that make hybrid language models serve faster.

The public names are those in `__all__`. Submodules are internal.
"""

from importlib.metadata import version

from ebbtide.ops.delta import fused_delta_step, recurrent_delta_rule

__all__ = ["__version__", "fused_delta_step", "recurrent_delta_rule"]
__version__ = version("ebbtide")
