"""A pipeline's first and last stages, as toy workers that each check their own outputs.

The stages between them only add to the delay with which the first learns a step's result.
"""

import copy
from collections import deque

import numpy as np
import torch
from toy_worker import ToyWorker, ints
from vllm.v1.worker.gpu.pp_utils import compute_need_sampled_mask

from ebbtide.engines.vllm.state_log import steps


class EarlyStage(ToyWorker):
    is_last = False

    def __init__(self, config, *cache):
        super().__init__(config, *cache)
        self.results = deque([None] * config.parallel_config.pipeline_parallel_size)

    @torch.no_grad()
    def follow(self, work, step, pad):
        """Runs the batch that the last stage made `step` of, or None if it was empty."""
        self.apply(self.results.popleft())
        self.results.append(None)
        self.update(work)
        if step is None:
            return self.save()
        rows, graph_length = self.sort_rows(work)
        requests = [self.requests[name] for name in rows.req_ids]
        outputs = steps.wrap_execute(
            lambda runner: self.run_model(work, rows, step.tokens, pad and graph_length),
            self.model_runner,
        )
        self.check_step(step, outputs)

        batch = self.batch
        needed = compute_need_sampled_mask(batch)
        self.computed[batch.idx_mapping] += ints(batch.num_scheduled_tokens)
        if needed is not None:
            self.results[-1] = rows.req_ids, requests, needed, step, batch.num_scheduled_tokens
        if needed is None or not needed.all():
            self.state.postprocess_state(batch.idx_mapping, 0)
        self.save()

    def apply(self, result):
        if result is None:
            return
        names, requests, needed, step, lengths = result
        is_present = [self.requests.get(a) is b for a, b in zip(names, requests, strict=True)]
        slots = np.where(needed & is_present, [request.slot for request in requests], -1)
        for slot, length, kept in zip(slots, lengths, step.kept, strict=True):
            if slot >= 0:
                self.computed[slot] -= int(length) - kept
        if (slots >= 0).any():
            sampled = ints(list(map(len, step.sampled)))
            self.state.postprocess_state(ints(slots, torch.int64), sampled, self.computed)


class ToyPipeline(ToyWorker):
    """The last stage, which has the first follow it."""

    def __init__(self, first_config, config, *cache, early_stage=EarlyStage):
        self.first = early_stage(first_config, *cache)
        super().__init__(config, *cache)

    @property
    def stages(self):
        return [self.first, self]

    def run(self, work, accepts, pad):
        first_work, self.step = copy.deepcopy(work), None
        output = super().run(work, accepts, pad)
        self.first.follow(first_work, self.step, pad)
        return output

    def run_dummy(self, *args):
        steps.wrap_execute(lambda runner: self.first.run_dummy(*args), self.first.model_runner)
        super().run_dummy(*args)
