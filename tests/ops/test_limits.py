"""Sizes past the limits, and at ten times the usual."""

import pytest
import torch
from op_checks import draw

from ebbtide import commit_log, flush_log, paged_attention
from ebbtide.checks import attention_oracle, oracle, prefill_oracle
from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.mamba_cases import MambaCase

MOST_SEQUENCES, MOST_TOKENS, MOST_ROWS = 65_535, 2**30, 2**29
PER_TOKEN = ("q", "k", "v", "g", "beta", "z", "out")
PER_SEQUENCE = ("slots", "state_batch_indices", "log_rows")
OPS = [(kind, DeltaCase) for kind in ("recurrent", "step", "deferred", "prefill")]
OPS += [(kind, MambaCase) for kind in ("update", "deferred")]


def repeated(arguments, names, count):
    """The result is an expanded view, so it takes no memory."""
    chosen = {name: arguments[name] for name in names if name in arguments}
    return arguments | {name: x[:1].expand(count, *x.shape[1:]) for name, x in chosen.items()}


@pytest.mark.parametrize(("kind", "case"), OPS)
def test_too_many_sequences(kind, case, device):
    op, a = draw(kind, case((1, 2)), device)
    a["cu_seqlens"] = a["cu_seqlens"].new_zeros(MOST_SEQUENCES + 2)
    with pytest.raises(RuntimeError, match=f"at most {MOST_SEQUENCES} sequences"):
        op(**repeated(a, PER_SEQUENCE, MOST_SEQUENCES + 1))


@pytest.mark.parametrize(("kind", "case"), [x for x in OPS if x[1] is DeltaCase])
def test_too_many_tokens(kind, case, device):
    op, a = draw(kind, case((1, 2)), device)
    with pytest.raises(RuntimeError, match=f"at most {MOST_TOKENS} tokens"):
        op(**repeated(a, PER_TOKEN, MOST_TOKENS + 1))


def test_too_many_sequences_for_a_commit_or_a_flush(device):
    a = repeated(DeltaCase().deferred(device), PER_SEQUENCE, MOST_SEQUENCES + 1)
    with pytest.raises(RuntimeError, match=f"at most {MOST_SEQUENCES} sequences"):
        commit_log(a["log"], log_rows=a["log_rows"])
    with pytest.raises(RuntimeError, match=f"at most {MOST_SEQUENCES} sequences"):
        flush_log(a["log"], [a["state"]], log_rows=a["log_rows"], slots=a["slots"])


@pytest.mark.usefixtures("needs_float8")
@pytest.mark.parametrize(
    ("names", "limit"), [(("q", "out"), "tokens times heads"), (("k_cache", "v_cache"), "pages")]
)
def test_too_much_for_attention(names, limit, device):
    with pytest.raises(RuntimeError, match=f"at most {MOST_ROWS} {limit}"):
        paged_attention(**repeated(AttentionCase().draw(device), names, MOST_ROWS + 1))


def extra_memory(op, arguments):
    torch.cuda.reset_peak_memory_stats()
    op(**arguments)
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "case"), [x for x in OPS if x[0] != "prefill"])
def test_ten_times_the_usual_batch(kind, case):
    op, a = draw(kind, case((2,) * 2560, slot_columns=2, group=1), "cuda")
    assert max(oracle.errors(op, a).values()) <= 1
    assert extra_memory(op, a) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("decay", ["head", "channel"])
def test_ten_times_the_usual_prompt(decay):
    def prompt(tokens):
        return draw("layer_prefill", DeltaCase((tokens,), key_heads=1, decay=decay), "cuda")

    assert prefill_oracle.error(prompt(81_920)[1]) <= 1
    assert extra_memory(*prompt(81_920)) <= 10 * extra_memory(*prompt(8192)) + 2**20


@pytest.mark.gpu
@pytest.mark.usefixtures("needs_float8")
@pytest.mark.parametrize(
    ("usual", "large"),
    [
        (((4, 32_768),), ((4, 327_680),)),
        (((200, 32_768),), ((200, 327_680),)),
        (((1, 100),) * 256, ((1, 100),) * 2560),
    ],
    ids=["verify", "prefill", "batch"],
)
def test_ten_times_the_usual_attention(usual, large):
    usual, large = (AttentionCase(x, kv_heads=1, group=2).draw("cuda") for x in (usual, large))
    assert attention_oracle.error(large) <= 1
    assert extra_memory(paged_attention, large) <= 10 * extra_memory(paged_attention, usual) + 2**20
