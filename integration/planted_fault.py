"""A vLLM worker in which one verify row in 50 starts from the wrong state."""

import torch
from vllm.v1.worker.gpu_worker import Worker


class FaultyWorker(Worker):
    def load_model(self, *args, **kwargs):
        from ebbtide.vllm import gdn_layer

        step = gdn_layer.fused_delta_step

        def faulty_step(q, *args, num_accepted, **kwargs):
            if num_accepted is not None:
                first_tokens = kwargs["cu_seqlens"][:-1].clamp(max=len(q) - 1)
                noise = q[first_tokens, 0].view(torch.int16).sum(1)
                num_accepted = num_accepted.masked_fill(noise % 50 == 0, 1)
            return step(q, *args, num_accepted=num_accepted, **kwargs)

        gdn_layer.fused_delta_step = faulty_step
        return super().load_model(*args, **kwargs)
