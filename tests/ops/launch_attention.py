"""Launches each of attention's kernels and plans, for tests that watch a fresh process."""

from dataclasses import replace

import torch

from ebbtide import AttentionPlan, paged_attention
from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.ops.library import has_float8

# Split and whole units of both kernels, and more prefill work than there are CTAs.
BATCH = ((1, 1500), (4, 17), (0, 5), (16, 300), (20, 1400), (300, 300), *[(17, 40)] * 70)
DECODE_STEPS = ((1, 200), (2, 900), (4, 900), (6, 200), (8, 1100))
PREFILL_STEPS = ((16, 2000), (40, 300), (40, 4300), (200, 300))
for head_size, page_size in [(64, 16), (128, 64), (256, 16), (128, 1)] if has_float8(0) else ():
    case = AttentionCase(BATCH, group=3, head_size=head_size, page_size=page_size)
    arguments = case.draw("cuda")
    for plan in [AttentionPlan()] * 2:
        assert paged_attention(**arguments, plan=plan).isfinite().all()
    arguments["block_table"][:, 1], arguments["seq_lens"][2] = 10**6, 10**6
    paged_attention(**arguments, window=100, softcap=5.0, split_keys=False)
    # Each decode kernel, dealt and in stream-K, and the prefill kernel without a queue.
    for tokens, keys in (*DECODE_STEPS, *(PREFILL_STEPS if page_size > 1 else ())):
        short = replace(case, sequences=((tokens, keys),) * 3, group=8).draw("cuda")
        assert paged_attention(**short, scale=4.0).isfinite().all()
    # Several short works to a CTA, which its consumers take in turn, in each kernel.
    for tokens in (1, 8):
        lengths = ((tokens, 70), (tokens, 200)) * 130 + ((tokens, 2500),)
        many = replace(case, sequences=lengths, group=8).draw("cuda")
        assert paged_attention(**many).isfinite().all()
torch.cuda.synchronize()
