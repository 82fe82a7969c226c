"""An SGLang plugin under which one commit of a verify in 50 keeps only its first token."""

import torch

from ebbtide.ops import log


def register():
    """SGLang calls this before a scheduler imports the adapter's log."""
    commit_log = log.commit_log

    def faulty_commit_log(state_log, *, log_rows, num_accepted=None):
        if num_accepted is not None:
            num_accepted = num_accepted.masked_fill(torch.randint_like(num_accepted, 50) == 0, 1)
        commit_log(state_log, log_rows=log_rows, num_accepted=num_accepted)

    log.commit_log = faulty_commit_log
