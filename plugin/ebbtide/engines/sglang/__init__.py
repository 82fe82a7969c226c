"""The SGLang adapter: engine metadata in, op call out. `patches.py` is where it starts."""

import logging

logger = logging.getLogger("sglang.ebbtide")
