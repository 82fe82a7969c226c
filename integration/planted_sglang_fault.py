"""An SGLang plugin under which one commit of the log in 50 is lost.

An untrained model accepts few of SGLang's n-gram drafts, so losing only those would hardly show.
"""

import torch

from ebbtide.ops import log


def register():
    """SGLang calls this before a scheduler imports the adapter's log."""
    commit_log = log.commit_log

    def faulty_commit_log(state_log, *, log_rows, num_accepted=None):
        rows = log_rows.masked_fill(torch.randint_like(log_rows, 50) == 0, -1)
        commit_log(state_log, log_rows=rows, num_accepted=num_accepted)

    log.commit_log = faulty_commit_log
