"""An SGLang plugin under which one commit of the log in 50 keeps only its first token."""

import torch

from ebbtide.ops import log


def register():
    """SGLang calls this before a scheduler imports the adapter's log."""
    fold_step = log.fold_step

    def faulty_fold_step(state_log, states, slots, last, *args):
        wrong = torch.randint_like(last, 50) == 0
        fold_step(state_log, states, slots, last.masked_fill(wrong & (last > 0), 0), *args)

    log.fold_step = faulty_fold_step
