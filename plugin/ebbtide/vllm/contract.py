"""Everything the adapter relies on in vLLM beyond its documented plugin interface."""

from ebbtide.adapters.engine import Engine

VLLM = Engine("vLLM", "vllm", tested_versions=("0.35.0",))

_GDN = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
_KDA = "vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn"
_CHECKPOINT = "vllm.model_executor.layers.mamba.checkpoint"
_MAMBA = "vllm.v1.attention.backends.mamba2_attn"
_FLASH = "vllm.v1.attention.backends.flash_attn"
CHECKPOINT_ROW_FIELDS = (
    "checkpoint_offsets state_indices offsets query_lens request_rows block_cols"
)

# "module" or "module:Class", and the names that it must have.
HOOK_NAMES = {
    "vllm.config:VllmConfig": "__post_init__ additional_config attention_config speculative_config",
    "vllm.config:AttentionConfig": "backend backend_per_kind",
    "vllm.v1.attention.backends.registry": "AttentionBackendEnum register_backend",
    "vllm.v1.worker.worker_base:WorkerWrapperBase": "init_device initialize_from_config",
}
_DELTA_NAMES = {
    "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadata": (
        "num_actual_tokens num_decodes num_decode_tokens num_prefills num_prefill_tokens "
        "num_spec_decodes num_spec_decode_tokens num_accepted_tokens has_initial_state "
        "spec_query_start_loc spec_state_indices_tensor spec_sequence_masks spec_token_indx "
        "spec_sequence_masks_cpu non_spec_query_start_loc non_spec_state_indices_tensor "
        "non_spec_token_indx prefill_query_start_loc prefill_state_indices "
        "prefill_has_initial_state checkpoint flashinfer_checkpoint_plan nums_dict batch_ptr "
        "token_chunk_offset_ptr"
    ),
    "vllm.v1.attention.backends.gdn_attn:GDNFlashInferCheckpointPlan": "rows",
    "vllm.v1.attention.backends.utils": "NULL_BLOCK_ID compute_causal_conv1d_metadata",
    "vllm.model_executor.custom_op": "PluggableLayer op_registry_oot",
    f"{_CHECKPOINT}:MambaPrefillCheckpointMetadata": CHECKPOINT_ROW_FIELDS,
    "vllm.model_executor.layers.mamba.mamba_utils": "is_conv_state_dim_first",
    "vllm.models.qwen3_5.common.fused_gdn_gated_norm": "fused_gdn_gated_rms_norm",
}
GDN_NAMES = _DELTA_NAMES | {
    _GDN: "_BA_PROJ_OVERLAP_MAX_TOKENS qwen_gdn_attention_core_fused_norm_packed",
    f"{_GDN}:QwenGatedDeltaNetAttention": (
        "forward_cuda bind_kv_cache split_ba get_state_dtype _forward_core "
        "_forward_core_fused_norm_packed"
    ),
    "vllm.model_executor.layers.fusion.quant_activation": "QuantizedActivation get_input_quant_key",
    "vllm.model_executor.layers.quantization.utils.quant_utils": "kFp8StaticTensorSym",
    "vllm.utils.multi_stream_utils": "execute_in_parallel",
    "vllm.utils.torch_utils": "_encode_layer_name",
}
KDA_NAMES = _DELTA_NAMES | {
    "vllm.compilation.breakable_cudagraph": "eager_break_during_capture",
    f"{_KDA}:KimiGatedDeltaNetAttention": "bind_kv_cache get_state_dtype _forward",
}
MAMBA_NAMES = {
    "vllm.config:MambaConfig": "enable_stochastic_rounding stochastic_rounding_philox_rounds",
    "vllm.model_executor.custom_op": "PluggableLayer op_registry_oot",
    "vllm.model_executor.layers.mamba.mamba_mixer2:MambaMixer2": (
        "conv_ssm_forward get_attn_backend get_state_dtype get_state_shape"
    ),
    "vllm.model_executor.layers.mamba.mamba_utils": "is_conv_state_dim_first",
    "vllm.model_executor.layers.mamba.ops.causal_conv1d": "causal_conv1d_update",
    f"{_MAMBA}:Mamba2AttentionBackend": "get_builder_cls",
    f"{_MAMBA}:Mamba2AttentionMetadata": (
        "num_decodes num_decode_tokens num_prefills num_accepted_tokens query_start_loc_d "
        "state_indices_tensor_d state_indices_tensor_p"
    ),
    f"{_MAMBA}:Mamba2AttentionMetadataBuilder": (
        "bind_mrv2_graph_inputs build metadata_cls supports_update_block_table update_block_table"
    ),
    "vllm.v1.attention.backends.utils": "NULL_BLOCK_ID",
}
ATTENTION_NAMES = {
    "vllm.config:CUDAGraphMode": "FULL mixed_mode",
    "vllm.config:CompilationConfig": "cudagraph_mode",
    "vllm.envs": "VLLM_BATCH_INVARIANT",
    "vllm.model_executor.layers.attention": "Attention",
    f"{_FLASH}:FlashAttentionBackend": "get_impl_cls supports_batch_invariance",
    f"{_FLASH}:FlashAttentionImpl": "forward",
    f"{_FLASH}:FlashAttentionMetadata": (
        "block_table causal max_query_len max_seq_len num_actual_tokens query_start_loc seq_lens"
    ),
}
# Without these, vLLM's check of stochastic rounding stays where it is.
ROUNDING_NAMES = {
    "vllm.config:MambaConfig": "__post_init__ enable_stochastic_rounding",
    "vllm.engine.arg_utils:EngineArgs": (
        "attention_backend attention_config create_engine_config "
        "enable_mamba_cache_stochastic_rounding speculative_config"
    ),
}
# Without these, the engine core can't tell the workers to defer.
PLANNING_NAMES = {
    "vllm.v1.engine.core": "get_kv_cache_configs",
    "vllm.v1.engine.core:EngineCore": "_initialize_kv_caches",
}
DEFERRAL_NAMES = {
    "vllm.config:VllmConfig": "max_concurrent_batches num_speculative_tokens kv_transfer_config",
    "vllm.config:CacheConfig": "enable_extensible_kv_cache num_gpu_blocks_override",
    "vllm.config:KernelConfig": "monokernel",
    "vllm.config:ParallelConfig": (
        "enable_elastic_ep enable_fault_tolerance prefill_context_parallel_size use_ubatching"
    ),
    "vllm.utils.torch_utils": "async_tensor_h2d",
    "vllm.v1.core.kv_cache_planning": "_pool_bytes_per_block",
    "vllm.v1.core.kv_cache_utils": "is_mamba_group",
    "vllm.v1.core.single_type_kv_cache_manager": "FullAttentionManager",
    "vllm.v1.kv_cache_interface:KVCacheGroup": (
        "layer_names manager_cls manager_config max_allocated_blocks_per_request"
    ),
    "vllm.v1.kv_cache_interface:KVCacheLayerConfig": "is_draft",
    "vllm.v1.kv_cache_interface:ManagerConfig": "replace_params",
    "vllm.v1.worker.gpu.input_batch:InputBatch": (
        "idx_mapping_np is_prefilling_np num_computed_tokens_np num_scheduled_tokens seq_lens"
    ),
    "vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState": (
        "add_request initialize_kv_cache postprocess_state prepare_attn preprocess_state "
        "remove_request"
    ),
    "vllm.v1.worker.mamba_utils:MambaSpecDecodeGPUContext": (
        "block_size compute_aligned_state_indices replayssm"
    ),
}
# It adds only specialized decode to the hybrids' model state.
KIMI_MODEL_STATE = "vllm.models.kimi_k3.nvidia.model_state.KimiK3ModelState"
SCHEDULER_NAMES = {"vllm.v1.core.sched.scheduler:Scheduler": "add_request schedule"}
ALL_NAMES = (
    *(HOOK_NAMES, GDN_NAMES, KDA_NAMES, MAMBA_NAMES, ATTENTION_NAMES),
    *(ROUNDING_NAMES, PLANNING_NAMES, DEFERRAL_NAMES, SCHEDULER_NAMES),
)
# Set by the layers' constructors.
ATTENTION_ATTRIBUTES = (
    "attn_backend attn_type head_size head_size_v impl kv_cache_dtype query_quant _k_scale "
    "_q_scale _v_scale"
)
GDN_LAYER_ATTRIBUTES = (
    "A_log activation beta_scale cache_config conv1d conv_kernel_size dt_bias "
    "gqa_interleaved_layout head_k_dim head_v_dim in_proj_ba in_proj_qkvz norm num_k_heads "
    "num_spec num_v_heads out_proj prefix tp_size _ba_stream _fused_gdn_gated_rms_norm"
)
KDA_LAYER_ATTRIBUTES = (
    "A_log cache_config conv1d conv_size dt_bias gate_lower_bound head_dim local_num_heads "
    "num_spec o_norm prefix"
)
MAMBA_LAYER_ATTRIBUTES = (
    "A D activation conv1d conv_kernel_size conv_weights dt_bias head_dim kv_cache mamba_config "
    "n_groups num_spec prefix ssm_state_size tp_size tped_dt_size use_replayssm"
)
