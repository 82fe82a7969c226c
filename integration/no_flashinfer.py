"""A vLLM worker that ends if FlashInfer's GDN prefill is compiled or called beside ebbtide."""

import sys

from vllm.v1.worker.gpu_worker import Worker

from ebbtide.engines.vllm.selection import settings_of


class StrictWorker(Worker):
    def load_model(self, *args, **kwargs):
        from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as layer

        if settings_of(self.vllm_config):
            # This is vLLM's only way to those kernels. Its warm-up would catch a plain Exception.
            assert callable(layer.fi_chunk_gated_delta_rule)
            layer.fi_chunk_gated_delta_rule = lambda **_: sys.exit("FlashInfer's GDN was called")
        return super().load_model(*args, **kwargs)
