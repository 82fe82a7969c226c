"""All that the adapter uses of vLLM, down to each attribute. `versions.py` has what differs.

These are declarations: at run time each name is vLLM's own object, imported on first use. The
adapter gets its types from here alone, so mypy rejects a name that isn't listed. Start-up checks
that the installed vLLM has every one, and `tools/engine_changes.py` compares their source.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, Self, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ebbtide.engines.common.declarations import Registered, defined_in, import_lazily, value_in

T = TypeVar("T")
Counts = npt.NDArray[np.int32]

_LAYERS = "vllm.model_executor.layers"
_MAMBA = f"{_LAYERS}.mamba"
_QWEN = f"{_MAMBA}.gdn.qwen_gdn_linear_attn"
_BAILING = "vllm.model_executor.models.bailing_moe_v3"
_FLA_KDA = "vllm.third_party.flash_linear_attention.ops.kda"
_GLM_DECODE = "vllm.models.glm5next.nvidia.specialized_decode.runtime.decode"
_BACKENDS = "vllm.v1.attention.backends"
_MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"
_GPU = "vllm.v1.worker.gpu"
_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"

# Code that the adapter never names, but whose behaviour it depends on. A class stands for all of
# its members, which shows new fields too.
BEHAVIOURS = (
    # Where a state lives, and when its page is copied, cached or freed.
    *(f"{_MANAGERS}:{kind}Manager" for kind in ("Mamba", "FullAttention", "SingleTypeKVCache")),
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator",
    "vllm.v1.worker.mamba_utils:_copy_mamba_state_block",
    "vllm.v1.worker.mamba_utils:postprocess_mamba_fused_kernel",
    "vllm.v1.worker.mamba_utils:precopy_mamba_align_fused_kernel",
    "vllm.v1.worker.mamba_utils:preprocess_mamba_align_fused_kernel",
    "vllm.v1.worker.mamba_utils:MambaSpecDecodeGPUContext._populate_metadata",
    f"{_MAMBA}.abstract:MambaBase",
    f"{_MAMBA}.abstract:get_mamba_num_speculative_blocks",
    f"{_MAMBA}.checkpoint:MambaPrefillCheckpointBuilder",
    # Where a request goes once its answer has ended.
    "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
    # The order of a step's calls to the model state, and of a batch's rows.
    *(
        f"{_GPU}.model_runner:GPUModelRunner.{method}"
        for method in ("add_requests", "postprocess_sampled", "sample_tokens")
    ),
    # When an early pipeline stage is told of a step's result.
    f"{_GPU}.pp_utils:PPHandler.get_prev_sampled_outputs",
    f"{_GPU}.pp_utils:PPHandler.receive",
    "vllm.v1.engine.core:EngineCore.step_with_batch_queue",
    f"{_GPU}.model_runner:sort_batch_req_ids",
    f"{_GPU}.attn_utils:build_attn_metadata",
    # Which pages connectors read, and when.
    f"{_GPU}.kv_connector:ActiveKVConnector",
    f"{_CONNECTORS}.mooncake.mooncake_connector:MooncakeConnectorScheduler",
    f"{_CONNECTORS}.mooncake_store.scheduler:MooncakeStoreScheduler",
    f"{_CONNECTORS}.nixl.pull_scheduler:NixlPullConnectorScheduler",
    f"{_CONNECTORS}.nixl.push_scheduler:NixlPushConnectorScheduler",
    f"{_CONNECTORS}.offloading.scheduler:OffloadingConnectorScheduler",
    # The steps that run before the cache is final, and the slots that they are given.
    "vllm.v1.worker.gpu_worker:Worker._compile_or_warm_up_model",
    f"{_GPU}.warmup:_warmup_kernels",
    f"{_GPU}.warmup:run_kv_cache_sizing_warmup",
    f"{_GPU}.warmup:run_mixed_prefill_decode_warmup",
    # The metadata that we split, and how it is made.
    f"{_GPU}.model_states.mamba_hybrid:MambaHybridAttnMetadata",
    f"{_BACKENDS}.gdn_attn:GDNAttentionMetadata",
    f"{_BACKENDS}.gdn_attn:GDNAttentionMetadataBuilder",
    f"{_BACKENDS}.mamba_attn:BaseMambaAttentionMetadata",
    f"{_BACKENDS}.mamba_attn:BaseMambaAttentionMetadataBuilder",
    f"{_BACKENDS}.mamba2_attn:Mamba2AttentionMetadataBuilder.build",
    f"{_BACKENDS}.flash_attn:FlashAttentionMetadata",
    f"{_MAMBA}.checkpoint:MambaPrefillCheckpointMetadata",
    # How a batch's slots and starts are padded.
    f"{_GPU}.block_table:BlockTables.gather_block_tables",
    f"{_GPU}.block_table:BlockTables.get_dummy_block_tables",
    f"{_GPU}.input_batch:InputBatch.make_dummy",
    f"{_GPU}.model_runner:GPUModelRunner.prepare_inputs",
    f"{_GPU}.spec_decode.adaptive_verification:AdaptiveVerificationManager.reallocate_drafts",
    # What our layers are handed, and the claims that they inherit.
    f"{_QWEN}:QwenGatedDeltaNetAttention.get_attn_backend",
    f"{_MAMBA}.gdn.kimi_gdn_linear_attn:KimiGatedDeltaNetAttention.forward",
    f"{_MAMBA}.gdn.olmo_gdn_linear_attn:olmo_hybrid_gdn_full_forward",
    "vllm.models.glm5next.common.kda:Glm5NextLinearAttention.forward",
    "vllm.models.kimi_k3.nvidia.kda:KimiK3DeltaAttention.forward",
    f"{_MAMBA}.mamba_mixer2:MambaMixer2.forward",
    f"{_LAYERS}.attention.attention:Attention.forward",
    f"{_BACKENDS}.fa_utils:get_flash_attn_version",
    # What models add beside our layers, and whether it reads their states or the drafts' blocks.
    "vllm.models.glm5next.nvidia.model_state:Glm5NextModelState",
    f"{_GLM_DECODE}:SpecializedDecode",
    f"{_GLM_DECODE}:LayerStages.attention",
    "vllm.models.kimi_k3.nvidia.model_state:KimiK3ModelState",
    "vllm.models.qwen4_exp.nvidia.model_state:Qwen4ExpModelState",
    f"{_BACKENDS}.short_conv_attn:PleShortConvAttentionBackend",
    f"{_BACKENDS}.short_conv_attn:PleShortConvAttentionMetadataBuilder",
    # The compile cache's key.
    "vllm.compilation.caching:aot_compile_hash_factors",
    "vllm.compilation.caching:compute_env_and_config_hashes",
)


# Configuration


@defined_in("vllm.config.vllm")
class VllmConfig:
    additional_config: object
    attention_config: AttentionConfig
    cache_config: CacheConfig
    compilation_config: CompilationConfig
    kernel_config: KernelConfig
    kv_transfer_config: KVTransferConfig | None
    mamba_config: MambaConfig
    max_concurrent_batches: int
    model_config: ModelConfig
    parallel_config: ParallelConfig
    scheduler_config: SchedulerConfig
    speculative_config: SpeculativeConfig | None

    def __post_init__(self) -> None: ...
    def compile_factors(self) -> dict[str, object]: ...


@defined_in("vllm.config.vllm")
def get_current_vllm_config() -> VllmConfig: ...


@defined_in("vllm.config.attention")
class AttentionConfig:
    backend: Enum | None
    backend_per_kind: dict[str, Enum]


@defined_in("vllm.config.cache")
class CacheConfig:
    enable_prefix_caching: bool
    enable_extensible_kv_cache: bool
    num_gpu_blocks_override: int | None
    use_replayssm: bool


@defined_in("vllm.config.compilation")
class CompilationConfig:
    static_forward_context: dict[str, object]


@defined_in("vllm.config.kernel")
class KernelConfig:
    monokernel: bool


@defined_in("vllm.config.kv_transfer")
class KVTransferConfig:
    kv_connector: str | None
    kv_connector_extra_config: dict[str, object]
    kv_connector_module_path: str | None
    kv_role: str | None


@defined_in("vllm.config.mamba")
class MambaConfig:
    backend: Enum
    enable_stochastic_rounding: bool
    stochastic_rounding_philox_rounds: int

    def __post_init__(self) -> None: ...


@defined_in("vllm.config.model")
class ModelConfig:
    dtype: torch.dtype
    is_mm_prefix_lm: bool
    rswa_window: int | None
    runner_type: str
    served_model_name: str | list[str] | None


@defined_in("vllm.config.parallel")
class ParallelConfig:
    enable_elastic_ep: bool
    enable_fault_tolerance: bool
    pipeline_parallel_size: int
    prefill_context_parallel_size: int
    use_ubatching: bool


@defined_in("vllm.config.scheduler")
class SchedulerConfig:
    async_scheduling: bool | None
    max_num_batched_tokens: int
    max_num_seqs: int


@defined_in("vllm.config.speculative")
class SpeculativeConfig:
    attention_backend: Enum | None


@defined_in("vllm.engine.arg_utils")
class EngineArgs:
    additional_config: object
    attention_backend: Enum | str | None
    attention_config: AttentionConfig
    speculative_config: dict[str, object] | None

    def create_engine_config(self) -> VllmConfig: ...


@defined_in("vllm")
class envs:
    VLLM_BATCH_INVARIANT: ClassVar[bool]
    VLLM_GDN_DECODE_KERNEL: ClassVar[str]


@defined_in("vllm.platforms.interface")
class Platform:
    device_type: str

    def is_cuda(self) -> bool: ...


current_platform: Platform = value_in("vllm.platforms")
AttentionBackendEnum: type[Enum] = value_in(f"{_BACKENDS}.registry")


@defined_in(f"{_BACKENDS}.registry")
def register_backend(backend: str, class_path: str) -> object: ...


@defined_in("vllm.plugins")
def load_general_plugins() -> None: ...


# The engine core, its scheduler and its plan for the cache


@defined_in("vllm.v1.engine.core")
class EngineCore:
    model_executor: Executor

    def _initialize_kv_caches(self, vllm_config: VllmConfig) -> object: ...


@defined_in("vllm.v1.engine.core_client")
class MPClient:
    core_engines: list[bytes]
    engine_ranks_managed: list[int]
    vllm_config: VllmConfig


@defined_in("vllm.v1.engine.core_client")
class AsyncMPClient(MPClient):
    async def get_supported_tasks_async(self) -> object: ...
    async def _call_utility_async(self, method: str, *, engine: bytes) -> object: ...


@defined_in("vllm.v1.executor.abstract")
class Executor:
    def collective_rpc(
        self, method: Callable[..., T], *, args: tuple[object, ...] = ()
    ) -> list[T]: ...


@defined_in("vllm.v1.core.sched.scheduler")
class Scheduler:
    dynamic_sd_lookup: list[int] | None
    has_mamba_layers: bool
    kv_cache_manager: KVCacheManager
    num_spec_tokens: int
    requests: dict[str, Request]
    running: list[Request]
    skip_idle_steps: bool
    use_pp: bool
    vllm_config: VllmConfig
    waiting: RequestQueue

    def __init__(self) -> None: ...
    def add_request(self, request: Request) -> None: ...
    def schedule(self) -> object: ...
    def should_schedule(self) -> bool: ...
    def _handle_stopped_request(self, request: Request) -> bool: ...
    def _preempt_request(
        self, request: Request, timestamp: float, drop_stale_output: bool
    ) -> None: ...
    def _update_request_as_session(self, session: Request, update: object) -> bool: ...


@defined_in("vllm.v1.core.sched.request_queue")
class RequestQueue:
    def remove_request(self, request: Request) -> None: ...


@defined_in("vllm.v1.core.sched.output")
class SchedulerOutput:
    num_scheduled_tokens: dict[str, int]


@defined_in("vllm.v1.request")
class Request:
    kv_transfer_params: dict[str, object] | None
    max_tokens: int
    num_computed_tokens: int
    num_in_flight_tokens: int
    num_prompt_tokens: int
    num_tokens: int
    resumable: bool
    status: RequestStatus

    def is_finished(self) -> bool: ...


@defined_in("vllm.v1.request")
class RequestStatus:
    RUNNING: ClassVar[RequestStatus]


@defined_in("vllm.v1.kv_cache_interface")
class KVCacheConfig:
    kv_cache_groups: list[KVCacheGroup]


@defined_in("vllm.v1.kv_cache_interface")
@dataclass
class KVCacheGroup:
    kv_cache_specs: dict[str, object]
    layer_names: Sequence[str]
    manager_cls: type
    manager_config: ManagerConfig

    def max_allocated_blocks_per_request(self, vllm_config: VllmConfig) -> int: ...


@defined_in("vllm.v1.kv_cache_interface")
class KVCacheLayerConfig:
    is_draft: bool


@defined_in("vllm.v1.kv_cache_interface")
class ManagerConfig:
    def replace_params(self, *, num_speculative_blocks: int) -> ManagerConfig: ...


@defined_in("vllm.v1.core.kv_cache_manager")
class KVCacheManager:
    block_pool: BlockPool
    coordinator: KVCacheCoordinator
    empty_kv_cache_blocks: KVCacheBlocks

    def allocate_slots(
        self, request: Request, num_new_tokens: int, *args: object, num_lookahead_tokens: int
    ) -> KVCacheBlocks | None: ...
    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None: ...


@defined_in("vllm.v1.core.kv_cache_manager")
class KVCacheBlocks: ...


@defined_in("vllm.v1.core.block_pool")
class BlockPool:
    num_hash_lookahead_tokens: int


@defined_in("vllm.v1.core.kv_cache_coordinator")
class KVCacheCoordinator:
    single_type_managers: Sequence[SingleTypeKVCacheManager]


@defined_in(_MANAGERS)
class SingleTypeKVCacheManager:
    block_size: int


@defined_in(_MANAGERS)
class FullAttentionManager(SingleTypeKVCacheManager): ...


@defined_in(_MANAGERS)
class MambaManager(SingleTypeKVCacheManager): ...


@defined_in("vllm.v1.core.kv_cache_planning")
def _pool_bytes_per_block(vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup]) -> int: ...


@defined_in("vllm.v1.core.kv_cache_utils")
def is_mamba_group(group: KVCacheGroup) -> bool: ...


# A worker, and its runner's state


@defined_in("vllm.v1.worker.worker_base")
class WorkerWrapperBase:
    vllm_config: VllmConfig

    def init_device(self) -> None: ...


@defined_in("vllm.v1.worker.gpu_worker")
class Worker:
    model_runner: GPUModelRunner
    vllm_config: VllmConfig


@defined_in(f"{_GPU}.model_runner")
class GPUModelRunner:
    decode_query_len: int
    is_last_pp_rank: bool
    model_state: object
    vllm_config: VllmConfig

    def execute_model(self, *args: object, **kwargs: object) -> object: ...
    def sample(self, *args: object) -> tuple[object, Tensor, Tensor]: ...
    def gather_batch_req_state(
        self, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> object: ...


@defined_in(f"{_GPU}.model_states.mamba_hybrid")
class MambaHybridModelState:
    _mamba_ctx: MambaSpecDecodeGPUContext
    _mamba_src_col_gpu: Tensor
    _mamba_src_off_gpu: Tensor
    _mamba_state_idx_gpu: Tensor
    device: torch.device
    max_num_reqs: int
    prefix_caching: bool
    vllm_config: VllmConfig

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None: ...
    def remove_request(self, req_id: str) -> None: ...
    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, block_tables: BlockTables
    ) -> None: ...
    def preprocess_state(
        self,
        input_batch: InputBatch,
        block_tables: Sequence[Tensor],
        kv_cache_config: KVCacheConfig,
        num_computed_tokens: Tensor,
    ) -> None: ...
    def prepare_attn(
        self, input_batch: InputBatch, *args: object, **kwargs: object
    ) -> dict[str, object]: ...
    def postprocess_state(
        self,
        idx_mapping: Tensor,
        num_sampled: Tensor | int,
        num_computed_tokens: Tensor | None = None,
    ) -> None: ...


@defined_in("vllm.models.kimi_k3.nvidia.model_state")
class KimiK3ModelState(MambaHybridModelState):
    language_model: KimiLinearForCausalLM


@defined_in("vllm.models.kimi_k3.nvidia.model")
class KimiLinearForCausalLM:
    specialized_decode: object


@defined_in("vllm.models.glm5next.nvidia.model_state")
class Glm5NextModelState(MambaHybridModelState):
    language_model: Glm5NextForCausalLM


@defined_in("vllm.models.glm5next.common.model")
class Glm5NextForCausalLM:
    specialized_decode: SpecializedDecode | None


@defined_in(_GLM_DECODE)
class SpecializedDecode:
    kda: dict[int, object]


@defined_in("vllm.models.qwen4_exp.nvidia.model_state")
class Qwen4ExpModelState(MambaHybridModelState): ...


@defined_in("vllm.v1.worker.mamba_utils")
@dataclass
class MambaSpecDecodeGPUContext:
    block_size: int
    mamba_group_ids: list[int]
    num_accepted_tokens_snapshot: Tensor
    num_states: int
    replayssm: object
    state_base_addrs: Tensor
    state_block_strides: Tensor
    state_conv_widths: Tensor
    state_elem_sizes: Tensor
    state_group_indices: Tensor
    state_inner_sizes: Tensor

    def run_fused_precopy(self, num_reqs: int, *tensors: Tensor) -> None: ...
    def run_fused_postprocess_align(self, num_reqs: int, *tensors: Tensor) -> None: ...


@defined_in("vllm.v1.worker.replayssm_utils")
class ReplaySSMModelContext:
    def reset_new_slots(self, **arguments: object) -> None: ...


@defined_in(f"{_GPU}.input_batch")
class InputBatch:
    idx_mapping: Tensor
    idx_mapping_np: Counts
    is_prefilling_np: npt.NDArray[np.bool_]
    num_computed_tokens_np: Counts
    num_scheduled_tokens: Counts
    req_ids: list[str]


@defined_in("vllm.v1.core.sched.output")
class NewRequestData:
    req_id: str


@defined_in(f"{_GPU}.block_table")
class BlockTables:
    block_tables: list[StagedWriteTensor]


@defined_in(f"{_GPU}.buffer_utils")
class StagedWriteTensor:
    gpu: Tensor


@defined_in("vllm.utils.torch_utils")
def async_tensor_h2d(
    data: Counts,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor: ...


# What all layers share


@defined_in("vllm.forward_context")
class ForwardContext:
    attn_metadata: object


@defined_in("vllm.forward_context")
def get_forward_context() -> ForwardContext: ...


@defined_in("vllm.model_executor.custom_op")
class PluggableLayer:
    def __new__(cls, *args: object, **kwargs: object) -> Self: ...


op_registry_oot: dict[str, type] = value_in("vllm.model_executor.custom_op")
NULL_BLOCK_ID: int = value_in(f"{_BACKENDS}.utils")


@defined_in("vllm.v1.attention.backend")
class AttentionBackend:
    @staticmethod
    def get_name() -> str: ...


@defined_in(f"{_LAYERS}.attention_layer_base")
class AttentionLayerBase:
    def get_attn_backend(self) -> type[AttentionBackend]: ...


@defined_in(f"{_MAMBA}.abstract")
class MambaBase(AttentionLayerBase):
    kv_cache: tuple[Tensor, ...]

    def get_state_dtype(self) -> tuple[torch.dtype, ...]: ...
    def get_state_shape(self) -> tuple[tuple[int, ...], ...]: ...


@defined_in(f"{_MAMBA}.mamba_utils")
def is_conv_state_dim_first() -> bool: ...


@defined_in(f"{_LAYERS}.linear")
class LinearBase:
    bias: Registered
    input_scale: Registered
    weight: Registered

    def __call__(self, x: Tensor | QuantizedActivation) -> tuple[Tensor, object]: ...


@defined_in(f"{_MAMBA}.checkpoint")
@dataclass
class MambaPrefillCheckpointMetadata:
    checkpoint_offsets: Tensor
    offsets: list[int] | None
    query_lens: list[int] | None
    state_indices: Tensor


# GDN and KDA


@defined_in(f"{_MAMBA}.gdn.base")
class GatedDeltaNetAttention(MambaBase):
    activation: str
    num_spec: int
    prefix: str
    tp_size: int


@defined_in(_QWEN)
class QwenGatedDeltaNetAttention(GatedDeltaNetAttention):
    A_log: Tensor
    _ba_events: Sequence[object]
    _ba_stream: object
    _fused_gdn_gated_rms_norm: object
    beta_scale: float
    conv1d: LinearBase
    conv_kernel_size: int
    dt_bias: Tensor
    gqa_interleaved_layout: bool
    head_k_dim: int
    head_v_dim: int
    in_proj_ba: LinearBase
    in_proj_qkvz: LinearBase
    norm: RMSNormGated
    num_k_heads: int
    num_v_heads: int
    out_proj: LinearBase

    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def forward_cuda(
        self, hidden_states: Tensor, qkvz_input: QuantizedActivation | None = None
    ) -> Tensor: ...
    def split_ba(self, ba: Tensor) -> tuple[Tensor, Tensor]: ...
    def _forward_core(
        self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
    ) -> None: ...
    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor
    ) -> None: ...


_BA_PROJ_OVERLAP_MAX_TOKENS: int = value_in(_QWEN)
qwen_gdn_attention_core_fused_norm_packed: object = value_in(_QWEN)  # called as a torch op


@defined_in(f"{_LAYERS}.layernorm")
class RMSNormGated:
    activation: str
    eps: float
    weight: Tensor


@defined_in("vllm.models.qwen3_5.common.fused_gdn_gated_norm")
def fused_gdn_gated_rms_norm(
    *args: object, norm_before_gate: bool, activation: str, scale: Tensor | None
) -> object: ...


@defined_in(f"{_LAYERS}.fusion.quant_activation")
@dataclass
class QuantizedActivation:
    data: Tensor
    scale: Tensor
    orig_dtype: torch.dtype
    orig_shape: torch.Size
    quant_key: object


@defined_in(f"{_LAYERS}.fusion.quant_activation")
def get_input_quant_key(layer: LinearBase) -> object: ...


kFp8StaticTensorSym: object = value_in(f"{_LAYERS}.quantization.utils.quant_utils")


@defined_in("vllm.utils.multi_stream_utils")
def execute_in_parallel(
    default_fn: Callable[[], T], aux_fns: list[Callable[[], T]], *events: object, enable: bool
) -> tuple[T, list[T]]: ...


@defined_in("vllm.utils.torch_utils")
def _encode_layer_name(layer_name: str) -> object: ...


@defined_in(f"{_MAMBA}.gdn.kimi_gdn_linear_attn")
class KimiGatedDeltaNetAttention(GatedDeltaNetAttention):
    A_log: Tensor
    conv1d: LinearBase
    conv_size: int
    dt_bias: Tensor
    gate_lower_bound: float | None
    head_dim: int
    local_num_heads: int
    o_norm: FusedRMSNormGated

    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None: ...


@defined_in(f"{_MAMBA}.gdn.olmo_gdn_linear_attn")
class OlmoHybridGatedDeltaNetAttention(QwenGatedDeltaNetAttention): ...


@defined_in("vllm.models.kimi_k3.nvidia.kda")
class KimiK3DeltaAttention(GatedDeltaNetAttention):
    A_log: Tensor
    conv1d: LinearBase
    conv_size: int
    dt_bias: Tensor
    gate_lower_bound: float | None
    head_dim: int
    local_num_heads: int
    o_norm: FusedRMSNormGated

    def get_attn_backend(self) -> type[AttentionBackend]: ...
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None: ...


@defined_in("vllm.models.glm5next.common.kda")
class Glm5NextLinearAttention(GatedDeltaNetAttention):
    A_log: Tensor
    conv1d: LinearBase
    conv_size: int
    dt_bias: Tensor
    head_dim: int
    kda_lower_bound: float | None
    local_num_heads: int
    o_norm: FusedRMSNormGated

    @property
    def _norm_in_forward(self) -> bool: ...
    def _forward(
        self, qkv_proj_states: Tensor, g1: Tensor, beta: Tensor, core_attn_out: Tensor, g2: Tensor
    ) -> None: ...


@defined_in(_BAILING)
class BailingMoeV3KimiDeltaAttention(MambaBase):
    """Of the projections of q, k, v and beta, `separate_b_proj` says which exist."""

    A_log: Tensor
    b_proj: LinearBase
    conv_size: int
    dt_bias: Tensor
    f_proj: LinearBase
    g_proj: LinearBase
    head_dim: int
    k_conv1d: LinearBase
    local_num_heads: int
    lower_bound: float | None
    o_norm: FusedRMSNormGated
    o_proj: LinearBase
    prefix: str
    q_conv1d: LinearBase
    qkv_proj: LinearBase
    qkvb_proj: LinearBase
    safe_gate: bool
    separate_b_proj: bool
    v_conv1d: LinearBase

    def forward(self, hidden_states: Tensor, positions: Tensor, output: Tensor) -> None: ...
    def _forward(
        self,
        q_proj_states: Tensor,
        k_proj_states: Tensor,
        v_proj_states: Tensor,
        g1: Tensor,
        beta: Tensor,
        core_attn_out: Tensor,
    ) -> None: ...


bailing_v3_kda_attention: object = value_in(_BAILING)  # called as a torch op


@defined_in(_FLA_KDA)
def fused_kda_gate(
    g: Tensor, A: Tensor, head_k_dim: int, g_bias: Tensor, *, lower_bound: float | None
) -> Tensor: ...


@defined_in(_FLA_KDA)
class FusedRMSNormGated:
    activation: str
    eps: float
    weight: Tensor

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor: ...


@defined_in(f"{_BACKENDS}.short_conv_attn")
class PleShortConvAttentionMetadataBuilder:
    num_speculative_blocks: int
    vllm_config: VllmConfig

    def __init__(self, *args: object, **kwargs: object) -> None: ...


@defined_in("vllm.compilation.breakable_cudagraph")
def eager_break_during_capture(fn: T) -> T: ...


@defined_in(f"{_BACKENDS}.gdn_attn")
class GDNAttentionBackend(AttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[GDNAttentionMetadataBuilder]: ...


@defined_in(f"{_BACKENDS}.gdn_attn")
class GDNAttentionMetadataBuilder:
    mamba_aligned_state_indices: Tensor | None
    non_spec_state_indices_tensor: Tensor
    num_accepted_tokens: Tensor
    spec_query_start_loc: Tensor
    spec_state_indices_tensor: Tensor
    supports_update_block_table: bool
    use_spec_decode: bool
    vllm_config: VllmConfig

    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> GDNAttentionMetadata: ...
    def _stage_decode(self, num_prefills: int, num_decodes: int, num_spec_decodes: int) -> bool: ...
    def _stage_spec_decode(
        self,
        num_prefills: int,
        num_decodes: int,
        num_spec_decodes: int,
        num_spec_decode_tokens: int,
    ) -> bool: ...


@defined_in(f"{_BACKENDS}.gdn_attn")
@dataclass
class GDNAttentionMetadata:
    """An optional field has its plain type where we read it only in batches that have it."""

    batch_ptr: Tensor
    checkpoint: MambaPrefillCheckpointMetadata | None
    flashinfer_checkpoint_plan: GDNFlashInferCheckpointPlan | None
    has_initial_state: Tensor
    non_spec_query_start_loc: Tensor
    non_spec_state_indices_tensor: Tensor
    non_spec_token_indx: Tensor
    num_accepted_tokens: Tensor
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefill_tokens: int
    num_prefills: int
    num_spec_decode_tokens: int
    num_spec_decodes: int
    nums_dict: dict[int, dict[str, Tensor]]
    prefill_has_initial_state: Tensor
    prefill_query_start_loc: Tensor
    prefill_state_indices: Tensor
    spec_query_start_loc: Tensor
    spec_sequence_masks: Tensor | None
    spec_sequence_masks_cpu: Tensor | None
    spec_state_indices_tensor: Tensor
    spec_token_indx: Tensor
    token_chunk_offset_ptr: Tensor

    def __init__(self, **counts: int) -> None: ...


@defined_in("vllm.models.kimi_k3.nvidia.kda_metadata")
class KimiK3KDAMetadata(GDNAttentionMetadata): ...


@defined_in(f"{_BACKENDS}.gdn_attn")
@dataclass
class GDNFlashInferCheckpointPlan:
    rows: Tensor


@defined_in(f"{_BACKENDS}.utils")
def compute_causal_conv1d_metadata(
    query_start_loc_p_cpu: Tensor, *, device: torch.device
) -> tuple[dict[int, dict[str, Tensor]], Tensor, Tensor]: ...


# Mamba-2


@defined_in(f"{_MAMBA}.mamba_mixer2")
class MambaMixer2(MambaBase):
    A: Tensor
    D: Tensor
    activation: str
    conv1d: LinearBase
    conv_kernel_size: int
    conv_weights: Registered
    dt_bias: Tensor
    head_dim: int
    mamba_config: MambaConfig
    n_groups: int
    num_spec: int
    prefix: str
    ssm_state_size: int
    tp_size: int
    tped_dt_size: int
    use_flashinfer_prefill: bool
    use_replayssm: bool

    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None: ...


@defined_in(f"{_MAMBA}.ops.causal_conv1d")
def causal_conv1d_update(
    *args: object,
    conv_state_indices: Tensor,
    num_accepted_tokens: Tensor | None,
    query_start_loc: Tensor | None,
    max_query_len: int,
) -> Tensor: ...


@defined_in(f"{_BACKENDS}.mamba2_attn")
class Mamba2AttentionBackend(AttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[Mamba2AttentionMetadataBuilder]: ...


@defined_in(f"{_BACKENDS}.mamba2_attn")
@dataclass
class Mamba2AttentionMetadata:
    checkpoint_meta: MambaPrefillCheckpointMetadata | None
    has_initial_states_p: Tensor | None
    num_accepted_tokens: Tensor | None
    num_decode_tokens: int
    num_decodes: int
    num_prefill_tokens: int
    num_prefills: int
    query_start_loc_d: Tensor | None
    query_start_loc_p: Tensor | None
    state_indices_tensor_d: Tensor
    state_indices_tensor_p: Tensor | None


@defined_in(f"{_BACKENDS}.mamba2_attn")
class Mamba2AttentionMetadataBuilder:
    mamba_aligned_state_indices: Tensor | None
    needs_causal_conv1d_metadata: bool
    num_speculative_blocks: int
    state_indices_tensor_d: Tensor
    supports_update_block_table: bool

    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def _build_chunk_metadata_tensors(self, *args: object) -> tuple[Tensor | None, ...]: ...
    def update_block_table(
        self, metadata: Mamba2AttentionMetadata, *args: object
    ) -> Mamba2AttentionMetadata: ...


# Attention


@defined_in(f"{_LAYERS}.attention.attention")
class Attention(AttentionLayerBase):
    _k_scale: Registered
    _q_scale: Registered
    _v_scale: Registered
    attn_backend: type[AttentionBackend]
    attn_type: str
    head_size: int
    head_size_v: int
    impl: object
    kv_cache_dtype: str
    query_quant: QuantFP8 | None

    def __init__(self, *args: object, **kwargs: object) -> None: ...


@defined_in(f"{_LAYERS}.quantization.input_quant_fp8")
class QuantFP8:
    def forward_cuda(self, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]: ...


@defined_in("vllm.v1.attention.backend")
class CommonAttentionMetadata:
    block_table_tensor: Tensor
    is_prefilling: Tensor | None
    max_query_len: int
    num_actual_tokens: int
    num_reqs: int
    query_start_loc: Tensor
    query_start_loc_cpu: Tensor


@defined_in(f"{_BACKENDS}.flash_attn")
class FlashAttentionBackend(AttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[FlashAttentionImpl]: ...
    @classmethod
    def supports_batch_invariance(cls) -> bool: ...


@defined_in(f"{_BACKENDS}.flash_attn")
class FlashAttentionMetadata:
    block_table: Tensor
    causal: bool | Tensor
    max_num_splits: int
    max_query_len: int
    max_seq_len: int
    num_actual_tokens: int
    query_start_loc: Tensor
    scheduler_metadata: Tensor | None
    seq_lens: Tensor


@defined_in(f"{_BACKENDS}.flash_attn")
class FlashAttentionMetadataBuilder:
    aot_schedule: bool
    device: torch.device
    headdim: int
    num_heads_kv: int
    num_heads_q: int
    vllm_config: VllmConfig

    def build(self, *args: object, **kwargs: object) -> FlashAttentionMetadata: ...


@defined_in(f"{_BACKENDS}.flash_attn")
class FlashAttentionImpl:
    alibi_slopes: Tensor | None
    dcp_world_size: int
    logits_soft_cap: float
    pcp_world_size: int
    scale: float
    sinks: Tensor | None
    sliding_window: tuple[int, int]
    vllm_flash_attn_version: int

    def forward(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: FlashAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor: ...


NAMES = import_lazily(globals(), "vllm")
