"""A vLLM worker in which a small model's prompts count as long beside FlashAttention-4."""

from vllm.v1.worker.gpu_worker import Worker

from ebbtide.engines.vllm.attention import backend, batches


class EagerWorker(Worker):
    def load_model(self, *args, **kwargs):
        backend.LONG_QUERY = 64
        for head_size in batches.LONG_PREFILL_RULES:
            batches.LONG_PREFILL_RULES[head_size] = batches.Rule(64, fixed_cost=1, key_cost=0)
        return super().load_model(*args, **kwargs)
