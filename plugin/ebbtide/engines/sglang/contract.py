"""Everything the adapter relies on in SGLang beyond its documented plugin interface."""

import re

from ebbtide.engines.common.engine import Engine

_ATTENTION = "sglang.srt.layers.attention"
_DELTA_BACKEND = (
    "_create_kernel_dispatcher _track_mamba_state_decode forward_extend init_forward_metadata "
    "state_layer state_layer_cache supports_prefill_graph_extend"
)

# The functions that are hooked.
PUBLISH = "sglang.srt.runtime_context.publish"
BUILD_BACKENDS = (
    "sglang.srt.model_executor.model_runner_components.attention_backend_setup"
    ".build_attention_backends"
)
WRAP_BACKENDS = f"{_ATTENTION}.attention_registry.attn_backend_wrapper"
CREATE_LINEAR_BACKEND = f"{_ATTENTION}.attention_registry._create_linear_attention_backend"
_SSU = "sglang.kernels.ops.mamba.triton_ops.ssu_dispatch"
UPDATE_MAMBA_STATE = f"{_SSU}.TritonSSUBackend.__call__"
UPDATE_MAMBA_STATE_IN_FLASHINFER = f"{_SSU}.FlashInferSSUBackend.__call__"
RUN_MAMBA_LAYER = f"{_ATTENTION}.hybrid_linear_attn_backend.Mamba2AttnBackend.forward"
COMMIT_DRAFTS = (
    "sglang.kernels.ops.mamba.mamba_state_scatter_triton.scatter_mamba_states_after_mtp_verify"
)
CREATE_FLASH_BACKEND = f"{_ATTENTION}.flashattention_backend.FlashAttentionBackend.__init__"
START_NGRAM_WORKER = "sglang.srt.speculative.ngram_worker.NGRAMWorker.init_attention_backends"

MAMBA_LAYER_ATTRIBUTES = (
    "A D activation conv1d dt_bias head_dim in_proj n_groups norm num_heads out_proj "
    "ssm_state_size tp_size"
)

# "module" or "module:Class", and the names that it must have.
_NAMES = {
    "sglang.srt.plugins.hook_registry:HookRegistry": "_hooks _patched",
    "sglang.srt.runtime_context": "get_context get_exec get_parallel get_spec",
    "sglang.srt.model_executor.forward_context": "get_attn_backend",
    "sglang.srt.model_executor.forward_batch_info:ForwardBatch": (
        "batch_size extend_prefix_lens logical_forward_mode mamba_track_aligned_lens "
        "mamba_track_mask"
    ),
    "sglang.srt.mem_cache.memory_pool:MambaPool": "SpeculativeState",
    "sglang.srt.configs.hybrid_arch": "mambaish_config",
    "sglang.srt.speculative.cpp_ngram.ngram_corpus:NgramCorpus": "batch_get draft_token_num",
    "sglang.srt.speculative.ngram_worker:NGRAMWorker": (
        "draft_token_num model_runner ngram_corpus topk"
    ),
    "sglang.srt.speculative.ragged_verify": "ragged_verify_compact_enabled",
    "sglang.srt.layers.radix_attention": "RadixAttention",
    "sglang.srt.layers.radix_linear_attention": "RadixLinearAttention",
    f"{_ATTENTION}.mamba.mamba": "MambaMixer2",
    f"{_ATTENTION}.mamba.mamba2_metadata:ForwardMetadata": (
        "has_mamba_track_mask logical_num_tokens mamba_cache_indices mamba_track_indices "
        "query_start_loc"
    ),
    f"{_ATTENTION}.linear.utils": "LinearAttnKernelBackend bound_linear_attn_backends",
    f"{_ATTENTION}.linear.gdn_backend:GDNAttnBackend": _DELTA_BACKEND,
    f"{_ATTENTION}.linear.kda_backend:KDAAttnBackend": _DELTA_BACKEND,
    f"{_ATTENTION}.linear.kernels.gdn_triton:TritonGDNKernel": "target_verify",
    f"{_ATTENTION}.linear.kernels.kda_triton:TritonKDAKernel": "target_verify",
    f"{_ATTENTION}.flashattention_backend:FlashAttentionBackend": (
        "flash_attn_with_kvcache forward_decode forward_extend prepare_paged_mha_query"
    ),
}
NAMES = [
    f"{owner}{'.' if ':' in owner else ':'}{name}"
    for owner, names in _NAMES.items()
    for name in names.split()
]
_HOOKED = (
    *(PUBLISH, BUILD_BACKENDS, WRAP_BACKENDS, CREATE_LINEAR_BACKEND, CREATE_FLASH_BACKEND),
    *(RUN_MAMBA_LAYER, UPDATE_MAMBA_STATE, UPDATE_MAMBA_STATE_IN_FLASHINFER, COMMIT_DRAFTS),
    START_NGRAM_WORKER,
)

SGLANG = Engine(
    "SGLang",
    "sglang",
    supported="==1.0.1",
    tested=("1.0.1",),
    names=lambda version: NAMES,
    # The registry's dotted paths, with a colon before the class or else the function.
    behaviours=tuple(re.sub(r"\.(?=[A-Z]|\w+$)", ":", path, count=1) for path in _HOOKED),
)
