"""The release of SGLang that we support."""

from ebbtide.engines.common.engine import Engine
from ebbtide.engines.sglang import api

SGLANG = Engine(
    "SGLang", "sglang", supported="==1.0.1", tested=("1.0.1",), names=lambda version: api.NAMES
)
