"""The error of Mamba-2's prefill against float64, beside that of vLLM's conv and scan."""

import pytest

from ebbtide import prefill_mamba
from ebbtide.bench.peers.mamba_prefill import vllm
from ebbtide.bench.suites.mamba_prefill import Shape
from ebbtide.checks.mamba_prefill_oracle import expected_in_chunks
from test_prefill_accuracy import check_beside_peer

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
GATES = {
    "usual": lambda a: None,
    "decay near 1": lambda a: a["A"].fill_(-1e-7),
    "decay near 0": lambda a: a["A"].fill_(-1e4),
    "dt of 1000": lambda a: a["dt"][::50].fill_(1000),
}


@pytest.mark.parametrize("tokens", [1, 100, 1000, 16_384, 131_072])
@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_error_is_no_worse_than_vllms(dtype, gates, tokens, request):
    def draw():
        """Short prompts come in batches, so that their error is a mean over many values too."""
        a = Shape(max(1, 256 // tokens), tokens, 4, 80, groups=1, dtype=dtype).draw("cuda", 0)
        a["conv_weight"] /= 4  # These keep fp16's results finite.
        a["conv_bias"] /= 4
        GATES[gates](a)
        return a

    a, b, exact = draw(), draw(), expected_in_chunks(draw())
    ours = prefill_mamba(**a), a["state"][a["slots"]]
    theirs = vllm(b, 256)(), b["state"][b["slots"]]
    check_beside_peer(ours, theirs, exact, "mamba_prefill_accuracy", request)
