"""A vLLM worker in which one commit in 50 keeps only its first token."""

import torch
from vllm.v1.worker.gpu_worker import Worker

from ebbtide import commit_log


def faulty_commit(log, *, log_rows, num_accepted):
    wrong = torch.randint_like(num_accepted, 50) == 0
    commit_log(log, log_rows=log_rows, num_accepted=num_accepted.masked_fill(wrong, 1))


class FaultyWorker(Worker):
    def load_model(self, *args, **kwargs):
        from ebbtide.engines.vllm.state_log import model_state

        model_state.commit_log = faulty_commit
        return super().load_model(*args, **kwargs)
