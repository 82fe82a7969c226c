"""The releases of SGLang that we support."""

from ebbtide.engines.common.engine import Engine
from ebbtide.engines.sglang import api

SGLANG = Engine(
    "SGLang",
    "sglang",
    supported=">=1.0.1,<1.1",  # 0.5 has no hook where a GDN or KDA backend is built
    tested=("1.0.1",),
    names=lambda version: api.NAMES,
    behaviours=api.BEHAVIOURS,
)
