"""What the tests need that differs between the supported releases of vLLM."""

import pytest
import vllm
from vllm.model_executor.layers.mamba import checkpoint
from vllm.v1.core import kv_cache_planning

IS_0_35 = vllm.__version__.startswith("0.35.")
since_0_36 = pytest.mark.skipif(IS_0_35, reason="vLLM has this from 0.36")


def plan_caches(*arguments):
    """Each worker's cache config, by vLLM's own planner."""
    if IS_0_35:
        return kv_cache_planning.get_kv_cache_configs(*arguments)
    return kv_cache_planning.plan_kv_cache(*arguments)[1]


def checkpoint_fields(work, names):
    """For an input batch. From 0.36 the scheduler says where prompts leave their checkpoints."""
    if IS_0_35:
        return {}
    by_row = checkpoint.align_mamba_prefill_checkpoints(work.mamba_prefill_checkpoints, names)
    return {"mamba_prefill_checkpoints": by_row}
