"""What the GDN and KDA layers' tests share: types, tolerances and batches."""

import pytest
from toy_engine import DECODE, ON_CPU, VERIFY

TOLERANCE = {"float32": 1e-4, "bfloat16": 0.04}  # with that type throughout
DTYPE = "float32" if ON_CPU else "bfloat16"

BATCHES = pytest.mark.parametrize(
    ("drafts", "batches"), [(0, DECODE), (3, VERIFY)], ids=["decode", "verify"]
)
# With the tokens that each call of the step, and of prefill, should get.
COUNTED_BATCHES = pytest.mark.parametrize(
    ("drafts", "batches", "steps", "prompts"),
    [(0, DECODE, [4, 2, 1, 8], [24, 79, 1]), (3, VERIFY, [16, 6, 8, 2, 25], [28, 71, 11])],
    ids=["decode", "verify"],
)
