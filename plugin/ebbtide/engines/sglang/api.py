"""All that the adapter uses of SGLang.

These are declarations: at run time each name is SGLang's own object, imported on first use. mypy
holds the adapter to them, start-up checks that the installed SGLang has every one, and
`tools/engine_changes.py` compares their source.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ebbtide.engines.common.declarations import defined_in, import_lazily, value_in

Integers = npt.NDArray[np.int64]

_SRT = "sglang.srt"
_ARGUMENTS = f"{_SRT}.arg_groups"
_EXEC = f"{_ARGUMENTS}.fields.exec_"
_CONTEXT = f"{_SRT}.runtime_context"
_EXECUTOR = f"{_SRT}.model_executor"
_CACHE = f"{_SRT}.mem_cache"
_ATTENTION = f"{_SRT}.layers.attention"
_LINEAR = f"{_ATTENTION}.linear"
_MAMBA_OPS = "sglang.kernels.ops.mamba"

# Code that the adapter never names, but whose behaviour it depends on. A class stands for all of
# its members, which shows new fields too.
BEHAVIOURS = (
    # How hooks are applied, and how the selection reaches a scheduler.
    f"{_SRT}.plugins:load_plugins",
    f"{_SRT}.plugins.hook_registry:HookRegistry",
    f"{_SRT}.plugins.hook_registry:_propagate_patch",
    f"{_SRT}.plugins.hook_registry:_wrap_fn",
    f"{_SRT}.server_args:ServerArgs.__reduce__",
    f"{_SRT}.managers.scheduler:run_scheduler_process",
    # The order in which arguments are resolved, and the defaults that decide what we serve.
    f"{_ARGUMENTS}.pipeline:run_resolution_pipeline",
    f"{_ARGUMENTS}.resolution_hooks:_OVERRIDABLE_HOOKS",
    f"{_ARGUMENTS}.resolution_hooks:run_hook",
    f"{_ARGUMENTS}.attention_hook:handle_attention_backend_compatibility",
    f"{_ARGUMENTS}.attention_hook:handle_linear_attn_backend",
    f"{_ARGUMENTS}.model_override_base:get_default_attn_backend",
    f"{_ARGUMENTS}.model_override_base:is_no_spec_infer_or_topk_one",
    f"{_ARGUMENTS}.overrides:_mamba_radix_cache_resolution",
    f"{_ARGUMENTS}.overrides:_page_size_default",
    # The layout of the states and of the drafts' buffers, and which of those a server has.
    f"{_CACHE}.memory_pool:MambaPool",
    f"{_CACHE}.memory_pool:MambaPool.State",
    f"{_CACHE}.memory_pool:MambaPool.SpeculativeState",
    # When a slot is cleared, copied, cached or freed, and when a request's row is reset.
    f"{_EXECUTOR}.model_runner:ModelRunner._forward_raw",
    f"{_EXECUTOR}.model_runner:ModelRunner._reset_new_request_rows",
    f"{_EXECUTOR}.runner_backend_utils.replay_hooks:save_recurrent_state",
    f"{_CACHE}.kv.state_storage:StateStorage",
    f"{_CACHE}.memory_pool:HybridReqToTokenPool.donate_mamba_ping_pong_slot",
    f"{_CACHE}.static_kv_storage:acquire_rows",
    f"{_CACHE}.unified_cache.components.mamba:MambaComponent",
    f"{_SRT}.managers.scheduler_components.request_retirer:RequestRetirer.retract",
    # Which slots are backed up or sent to another server, and when.
    f"{_SRT}.managers.req:Req.load_kv_cache",
    f"{_SRT}.managers.req:Req.offload_kv_cache",
    f"{_CACHE}.pool_host.mamba:MambaPoolHost.backup_from_device_all_layer",
    f"{_CACHE}.pool_host.mamba:MambaPoolHost.load_to_device_per_layer",
    f"{_SRT}.disaggregation.decode:DecodePreallocQueue.state_transfer_payloads",
    f"{_SRT}.disaggregation.decode:SchedulerDisaggregationDecodeMixin"
    ".event_loop_overlap_disagg_decode",
    f"{_SRT}.disaggregation.prefill:SchedulerDisaggregationPrefillMixin._send_kv",
    # A batch's slots and padding, and the states that it tracks for the radix cache.
    f"{_SRT}.managers.schedule_batch:ScheduleBatch._mamba_radix_cache_v2_req_prepare_for_extend",
    *(
        f"{_SRT}.managers.scheduler_components.batch_result_processor"
        f":SchedulerBatchResultProcessor.{name}"
        for name in ("_handle_finish_state_updated_req", "_mamba_prefix_cache_update")
    ),
    f"{_EXECUTOR}.forward_batch_info:ForwardBatch.prepare_mlp_sync_batch",
    f"{_ATTENTION}.hybrid_linear_attn_backend:MambaAttnBackendBase",
    f"{_ATTENTION}.hybrid_linear_attn_backend:Mamba2AttnBackend",
    f"{_ATTENTION}.mamba.mamba2_metadata:ForwardMetadata",
    f"{_ATTENTION}.mamba.mamba2_metadata:Mamba2Metadata",
    # Every route from a verify to its commit, which the log must see.
    *(
        f"{_SRT}.speculative.{name}"
        for name in (
            "dflash_worker_v2:DFlashWorkerV2._update_target_mamba_state_after_verify",
            "dspark_components.dspark_worker_v2:DSparkWorkerV2"
            "._commit_target_mamba_states_after_verify",
            "eagle_post_verify_graphs:EaglePostVerifyGraphs",
            "spec_utils:commit_mamba_states_after_verify",
            "spec_utils:prepare_mamba_track_for_verify",
        )
    ),
    f"{_ATTENTION}.hybrid_linear_attn_backend:HybridLinearAttnBackend"
    ".update_mamba_state_after_mtp_verify",
    # Which models get a prefill graph.
    f"{_EXECUTOR}.model_runner_components.cuda_graph_setup:capture_prefill_graph",
    # The steps that ours stand in for, and the calls that reach our kernels.
    f"{_SRT}.layers.radix_linear_attention:RadixLinearAttention",
    f"{_SRT}.layers.radix_linear_attention:_linear_attention_with_output_impl",
    f"{_LINEAR}.gdn_backend:GDNAttnBackend",
    f"{_LINEAR}.kda_backend:KDAAttnBackend",
    f"{_MAMBA_OPS}.triton_ops.ssu_dispatch:selective_state_update",
    f"{_SRT}.models.nemotron_h:NemotronHForCausalLM.precompile_kernels_after_loading",
    # The lengths, pages and keys that our attention is given.
    *(
        f"{_ATTENTION}.flashattention_backend:FlashAttentionBackend.{method}"
        for method in (
            "_apply_cuda_graph_metadata",
            "get_paged_mha_kv_cache",
            "init_forward_metadata",
        )
    ),
)


# Options. SGLang declares them in groups, and builds its arguments and its context from those.


@defined_in(_EXEC)
class ExecDeterministic:
    enable_deterministic_inference: bool


@defined_in(_EXEC)
class ExecDllm:
    dllm_algorithm: str | None


@defined_in(_EXEC)
class ExecFeatures:
    enable_mis: bool


@defined_in(_EXEC)
class ExecGraph:
    enable_torch_compile: bool


@defined_in(_EXEC)
class ExecKernel:
    attention_backend: str | None
    decode_attention_backend: str | None
    enable_nvidia_megakernel: bool
    prefill_attention_backend: str | None


@defined_in(_EXEC)
class ExecMamba:
    enable_linear_replayssm: bool
    enable_linear_replayssm_spec: bool
    enable_mamba_cache_stochastic_rounding: bool
    enable_mamba_extra_buffer_lazy: bool
    linear_attn_backend: str
    linear_attn_decode_backend: str | None
    linear_attn_prefill_backend: str | None
    linear_attn_verify_backend: str | None
    mamba_backend: str | None
    mamba_track_interval: int
    uses_mamba_radix_cache: bool


@defined_in(_EXEC)
class ExecMoe:
    enable_paged_experts: bool


@defined_in(_EXEC)
class ExecOverlap:
    enable_two_batch_overlap: bool


@defined_in(f"{_ARGUMENTS}.fields.disagg")
class Disagg:
    disaggregation_mode: str
    enable_pd_role_switch: bool


@defined_in(f"{_ARGUMENTS}.fields.memory")
class Memory:
    enable_lmcache: bool
    enable_unified_memory: bool
    radix_cache_backend: str | None


@defined_in(f"{_ARGUMENTS}.fields.model")
class Model:
    kv_cache_dtype: str


@defined_in(f"{_ARGUMENTS}.fields.parallel")
class Parallel:
    attn_cp_size: int
    attn_dp_size: int
    dcp_size: int
    dp_rank: int | None
    enable_prefill_cp: bool
    pp_rank: int
    pp_size: int
    tp_size: int


@defined_in(f"{_ARGUMENTS}.fields.schedule")
class Schedule:
    chunked_prefill_size: int
    page_size: int | None


@defined_in(f"{_ARGUMENTS}.fields.serving")
class Serving:
    enable_streaming_session: bool
    served_model_name: str | None


@defined_in(f"{_ARGUMENTS}.fields.spec")
class Spec:
    speculative_algorithm: str | None
    speculative_eagle_topk: int | None
    speculative_ngram_max_bfs_breadth: int


class ServerArgs(
    Disagg,
    ExecDeterministic,
    ExecDllm,
    ExecFeatures,
    ExecKernel,
    ExecMamba,
    Model,
    Parallel,
    Schedule,
    Spec,
):
    """The type of SGLang's arguments, and of its views of them."""


class ExecOptions(Protocol):
    deterministic: ExecDeterministic
    features: ExecFeatures
    graph: ExecGraph
    kernel: ExecKernel
    mamba: ExecMamba
    moe: ExecMoe
    overlap: ExecOverlap


class Platform(Protocol):
    is_hopper_with_cuda_12_3: bool


class Variable(Protocol):
    def get(self) -> int: ...  # or a bool


@defined_in(f"{_SRT}.environ")
class Envs:
    SGLANG_ENABLE_PP_SPEC: Variable
    SGLANG_OPT_FUSED_KDA_VERIFY: Variable
    SGLANG_TEST_RETRACT: Variable
    SGLANG_TEST_RETRACT_INTERVAL: Variable


envs: Envs = value_in(f"{_SRT}.environ")


@defined_in(_CONTEXT)
class RuntimeContext:
    server_args: ServerArgs


@defined_in(_CONTEXT)
def get_context() -> RuntimeContext: ...


@defined_in(_CONTEXT)
def get_disagg() -> Disagg: ...


@defined_in(_CONTEXT)
def get_exec() -> ExecOptions: ...


@defined_in(_CONTEXT)
def get_memory() -> Memory: ...


@defined_in(_CONTEXT)
def get_parallel() -> Parallel: ...


@defined_in(_CONTEXT)
def get_platform() -> Platform: ...


@defined_in(_CONTEXT)
def get_serving() -> Serving: ...


@defined_in(_CONTEXT)
def get_spec() -> Spec: ...


@defined_in(_CONTEXT)
def max_speculative_num_draft_tokens() -> int | None: ...


@defined_in(f"{_SRT}.configs.model_config")
class AttentionArch:
    SSM: ClassVar[AttentionArch]


@defined_in(f"{_SRT}.configs.model_config")
class ModelConfig:
    attention_arch: AttentionArch
    dtype: torch.dtype
    head_dim: int
    hf_config: object
    is_encoder_decoder: bool
    is_generation: bool
    is_hybrid_swa: bool
    sliding_window_size: int | None
    v_head_dim: int


@defined_in(f"{_ATTENTION}.qsa.config")
def is_qwen_qsa(config: object) -> bool: ...


@defined_in(f"{_EXECUTOR}.cuda_graph_config")
class Phase:
    PREFILL: ClassVar[str]


@defined_in(f"{_EXECUTOR}.cuda_graph_config")
class Backend:
    DISABLED: ClassVar[str]


@defined_in(f"{_EXECUTOR}.cuda_graph_config")
def check_cuda_graph_backend(phase: str, backend: str) -> bool: ...


@defined_in(f"{_SRT}.configs.hybrid_arch")
def mambaish_config(model_config: ModelConfig) -> RecurrentConfig | None: ...


# How arguments are resolved, and how a plugin hooks in


@defined_in(f"{_ARGUMENTS}.choices")
def add_attention_backend_choices(choices: list[str]) -> None: ...


@defined_in(f"{_ARGUMENTS}.model_override_base")
def attention_backends_of(cfg: ServerArgs) -> tuple[str | None, str | None]: ...


@defined_in(f"{_ARGUMENTS}.model_override_base")
def mamba_extra_buffer_of(cfg: ServerArgs) -> bool: ...


@defined_in(f"{_ARGUMENTS}.model_override_base")
def model_config_of(server_args: ServerArgs) -> ModelConfig: ...


@defined_in(f"{_ARGUMENTS}.model_override_base")
def resolved_view(server_args: ServerArgs) -> ServerArgs: ...


@defined_in(f"{_ARGUMENTS}.model_override_base")
def use_mla_backend(server_args: ServerArgs) -> bool: ...


@defined_in(f"{_ARGUMENTS}.overrides")
def declare_resolution(server_args: ServerArgs, source: str, **fields: object) -> None: ...


@defined_in(f"{_ARGUMENTS}.resolution_hooks")
def register_resolution_hook(step: str) -> Callable[[Callable[..., None]], object]: ...


@defined_in(f"{_SRT}.plugins.hook_registry")
class HookRegistry:
    _hooks: ClassVar[dict[str, list[object]]]
    _patched: ClassVar[set[str]]

    @classmethod
    def register(cls, target: str, hook: object, kind: HookType, *, source: object) -> None: ...
    @classmethod
    def apply_hooks(cls) -> None: ...


@defined_in(f"{_SRT}.plugins.hook_registry")
class HookType:
    AROUND: ClassVar[HookType]


HookSource: Callable[[str, str], object] = value_in(f"{_SRT}.plugins.hook_registry")

# Functions that are only patched.
publish: object = value_in(_CONTEXT)
build_attention_backends: object = value_in(
    f"{_EXECUTOR}.model_runner_components.attention_backend_setup"
)
attn_backend_wrapper: object = value_in(f"{_ATTENTION}.attention_registry")
_create_linear_attention_backend: object = value_in(f"{_ATTENTION}.attention_registry")
scatter_mamba_states_after_mtp_verify: object = value_in(f"{_MAMBA_OPS}.mamba_state_scatter_triton")
backup_kv_cache: object = value_in(f"{_CACHE}.common")


# The runner, its batches and its pool of states


@defined_in(f"{_EXECUTOR}.model_runner")
class ModelRunner:
    attn_backend: object
    device: str
    dtype: torch.dtype
    is_draft_worker: bool
    kv_cache_configurator: KVCacheConfigurator
    model: torch.nn.Module
    model_config: ModelConfig
    req_to_token_pool: HybridReqToTokenPool
    token_to_kv_pool_allocator: BaseTokenToKVPoolAllocator

    def get_cuda_graph_layers(self, layer_model: object) -> AttentionAndMoeLayers: ...
    def init_kv_cache_configurator(self, *args: object) -> None: ...
    def maybe_precompile_model_kernels_after_loading(self) -> None: ...
    def model_context(self) -> AbstractContextManager[object]: ...
    def _maybe_execute_deferred_mamba_cow_and_clear(self, batch: ForwardBatch) -> None: ...


@defined_in(f"{_EXECUTOR}.model_runner_components.attention_backend_setup")
class AttentionBackends:
    attn_backend: object


@defined_in(f"{_EXECUTOR}.model_runner_components.layer_setup")
class AttentionAndMoeLayers:
    attention_layers: list[object]


@defined_in(f"{_EXECUTOR}.forward_context")
def get_attn_backend() -> object: ...


@defined_in(f"{_EXECUTOR}.forward_mode")
class ForwardMode:
    def is_decode(self) -> bool: ...
    def is_extend_without_speculative(self) -> bool: ...
    def is_target_verify(self) -> bool: ...


class VerifyInput(Protocol):
    draft_token_num: int


@defined_in(f"{_EXECUTOR}.forward_batch_info")
class ForwardBatch:
    batch_size: int
    extend_prefix_lens: Tensor
    forward_mode: ForwardMode
    logical_forward_mode: ForwardMode
    mamba_track_mask: Tensor
    req_pool_indices: Tensor
    spec_info: VerifyInput

    def mamba_track_aligned_lens(self) -> Tensor: ...


@defined_in(f"{_CACHE}.memory_pool")
class MambaPool:
    @dataclass
    class State:
        conv: list[Tensor]
        temporal: Tensor

    @dataclass
    class SpeculativeState(State):
        intermediate_ssm: Tensor | None
        intermediate_conv_window: list[Tensor]

    mamba_cache: State
    _intermediate_conv_window_phys: list[Tensor]

    def clear_slots(self, indices: Tensor) -> None: ...
    def _copy_temporal_slots(self, *, src_indices: Tensor, dst_indices: Tensor) -> None: ...


@defined_in(f"{_CACHE}.kv.router")
class KVLayer:
    view_layer_id: int


@defined_in(f"{_ATTENTION}.mamba.mamba2_metadata")
class ForwardMetadata:
    has_mamba_track_mask: bool
    logical_num_tokens: int
    mamba_cache_indices: Tensor
    mamba_track_indices: Tensor
    query_start_loc: Tensor


@defined_in(f"{_ATTENTION}.hybrid_linear_attn_backend")
class MambaAttnBackendBase:
    forward_metadata: ForwardMetadata
    state_pool: MambaPool

    def state_layer(self, layer_id: int) -> KVLayer: ...
    def state_layer_cache(self, layer_id: int) -> MambaPool.State: ...
    def _forward_metadata(self, forward_batch: ForwardBatch) -> ForwardMetadata: ...
    def _track_mamba_state_decode(self, forward_batch: ForwardBatch, *args: object) -> None: ...


@defined_in(f"{_ATTENTION}.hybrid_linear_attn_backend")
class HybridLinearAttnBackend:
    full_attn_backend: object
    linear_attn_backend: object


@defined_in(f"{_ATTENTION}.hybrid_attn_backend")
class HybridAttnBackend:
    decode_backend: object
    prefill_backend: object


# The pools' sizes, and how requests hold their rows and slots


@defined_in(f"{_SRT}.configs.mamba_utils")
class Mamba2StateDType:
    conv: torch.dtype
    temporal: torch.dtype


@defined_in(f"{_SRT}.configs.mamba_utils")
class Mamba2StateShape:
    conv: list[tuple[int, int]]


@defined_in(f"{_SRT}.configs.mamba_utils")
class Mamba2CacheParams:
    """KDA's has the same members."""

    dtype: Mamba2StateDType
    is_kda: bool
    layers: list[int]
    shape: Mamba2StateShape


class RecurrentConfig(Protocol):
    mamba2_cache_params: Mamba2CacheParams


@defined_in(f"{_CACHE}.kv_cache_configurator")
class KVCacheConfigurator:
    allocate_intermediate_ssm: bool
    extra_mamba_cache_bytes_per_req: int
    mambaish_config: RecurrentConfig | None

    def _calculate_mamba_ratio(self) -> int: ...
    def _handle_max_mamba_cache(self, gibibytes: float) -> float: ...
    def _linear_lossless_verify_enabled(self) -> bool: ...
    def _req_pool_pre_alloc_size(self) -> int: ...
    def _spec_intermediate_bytes(self, rows: int, *snapshot_sizes: object) -> int: ...


@defined_in(f"{_CACHE}.memory_pool")
class HybridReqToTokenPool:
    req_to_token: Tensor

    def get_mamba_indices(self, rows: Tensor) -> Tensor: ...
    def get_mamba_ping_pong_other_idx(self, position: int) -> int: ...


@defined_in(f"{_CACHE}.kv.state_storage")
class StateStorage:
    pool: MambaPool

    def reset_request_rows(self, rows: list[int], *, device: torch.device) -> None: ...


@defined_in(f"{_CACHE}.allocator.base")
class BaseTokenToKVPoolAllocator:
    state: StateStorage | None


@defined_in(f"{_CACHE}.static_kv_storage")
class StaticKVStorage:
    def reset_new_rows(self) -> None: ...


@defined_in(f"{_CACHE}.static_kv_storage")
def kv_storage_of(
    table: HybridReqToTokenPool, allocator: BaseTokenToKVPoolAllocator
) -> StaticKVStorage: ...


@defined_in(f"{_CACHE}.unified_radix_cache")
class UnifiedRadixCache:
    enable_mamba_extra_buffer: bool
    req_to_token_pool: HybridReqToTokenPool
    token_to_kv_pool_allocator: BaseTokenToKVPoolAllocator


@defined_in(f"{_CACHE}.unified_cache.components.mamba")
class MambaComponent:
    cache: UnifiedRadixCache

    def prepare_for_caching_req(self, req: Req, **options: object) -> object: ...


@defined_in(f"{_SRT}.managers.req")
class ReqKvInfo:
    mamba_last_track_idx: int | None
    mamba_next_track_idx: int | None
    mamba_pool_idx: Tensor | None
    req_pool_idx: int | None


@defined_in(f"{_SRT}.managers.req")
class Req:
    kv: ReqKvInfo

    def finished(self) -> bool: ...


@defined_in(f"{_SRT}.managers.schedule_batch")
class ScheduleBatch:
    mamba_track_mask_cpu: list[bool] | None
    mamba_track_mask_next_cpu: list[bool] | None
    req_to_token_pool: HybridReqToTokenPool
    reqs: list[Req]

    def check_decode_mem(self, selected_indices: list[int]) -> bool: ...


@defined_in(f"{_SRT}.managers.scheduler_components.inflight_steps")
class InflightStep:
    batch: ScheduleBatch
    result: object


@defined_in(f"{_SRT}.managers.scheduler_components.inflight_steps")
class InflightSteps:
    def __len__(self) -> int: ...
    def popleft(self) -> InflightStep: ...


@defined_in(f"{_SRT}.managers.scheduler")
class Scheduler:
    forward_ct: int
    inflight_steps: InflightSteps
    last_batch: ScheduleBatch | None
    token_to_kv_pool_allocator: BaseTokenToKVPoolAllocator

    def process_batch_result(self, batch: ScheduleBatch, result: object) -> None: ...
    def update_running_batch(self, batch: ScheduleBatch) -> object: ...


@defined_in(f"{_SRT}.managers.scheduler_components.batch_result_processor")
class SchedulerBatchResultProcessor:
    def process_batch_result_decode(self, batch: ScheduleBatch, result: object) -> None: ...


@defined_in(f"{_SRT}.utils.device")
def async_h2d(values: list[int], *, dtype: torch.dtype, device: torch.device) -> Tensor: ...


# Speculation


@defined_in(f"{_SRT}.speculative.ragged_verify")
def ragged_verify_compact_enabled() -> bool: ...


@defined_in(f"{_SRT}.speculative.cpp_ngram.ngram_corpus")
class NgramCorpus:
    draft_token_num: int

    def batch_get(self, *args: object, **kwargs: object) -> tuple[Integers, Integers]: ...


@defined_in(f"{_SRT}.speculative.ngram_worker")
class NGRAMWorker:
    draft_token_num: int
    model_runner: ModelRunner
    ngram_corpus: NgramCorpus
    topk: int

    def init_attention_backends(self) -> None: ...


# What the recurrent layers are made of


class Linear(Protocol):
    bias: Tensor | None
    weight: Tensor

    def __call__(self, x: Tensor) -> tuple[Tensor, object]: ...


class GatedNorm(Protocol):
    activation: str
    eps: float
    weight: Tensor


# GDN and KDA


@defined_in(f"{_SRT}.layers.radix_linear_attention")
class RadixLinearAttention:
    A_log: Tensor
    activation: str
    bias: Tensor | None
    conv_weights: Tensor
    dt_bias: Tensor
    head_k_dim: int
    head_v_dim: int
    layer_id: int
    lower_bound: float | None
    num_k_heads: int
    num_v_heads: int


@defined_in(f"{_SRT}.models.qwen3_5")
class Qwen3_5GatedDeltaNet:
    attn: RadixLinearAttention
    norm: GatedNorm
    out_proj: Linear

    def forward(self, *args: object) -> Tensor: ...
    def _forward_input_proj(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]: ...


@defined_in(f"{_SRT}.models.qwen3_next")
class Qwen3GatedDeltaNet:
    attn: RadixLinearAttention
    norm: GatedNorm
    out_proj: Linear

    def forward(self, *args: object) -> Tensor: ...
    def _forward_input_proj(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]: ...


@defined_in(f"{_SRT}.models.kimi_linear")
class KimiDeltaAttention:
    attn: RadixLinearAttention
    do_fuse_qkvbfg: bool
    o_norm: GatedNorm
    o_proj: Linear

    def forward(self, *args: object) -> Tensor: ...
    def forward_qkvbfg(self, hidden_states: Tensor) -> tuple[Tensor, ...]: ...
    def forward_qkvbfg_fused(self, hidden_states: Tensor) -> tuple[Tensor, ...]: ...


@defined_in(f"{_SRT}.models.bailing_moe_v3")
class BailingKDA:
    attn: RadixLinearAttention
    do_fuse_qkvbfg: bool
    o_norm: GatedNorm
    o_proj: Linear

    def forward(self, *args: object) -> Tensor: ...
    def forward_qkvbfg(self, hidden_states: Tensor) -> tuple[Tensor, ...]: ...
    def forward_qkvbfg_fused(self, hidden_states: Tensor) -> tuple[Tensor, ...]: ...


@defined_in(f"{_SRT}.models.glm5_next")
class Glm5NextLinearAttention:
    attn: RadixLinearAttention
    do_fuse_qkvbfg: bool
    o_norm: GatedNorm
    o_proj: Linear

    def forward(self, *args: object) -> Tensor: ...
    def forward_qkvbfg(self, hidden: Tensor, batch: ForwardBatch) -> tuple[Tensor, ...]: ...
    def forward_qkvbfg_fused(self, hidden: Tensor, batch: ForwardBatch) -> tuple[Tensor, ...]: ...


@defined_in(f"{_SRT}.models.kimi_k3")
class KimiK3DeltaAttention:
    attn: RadixLinearAttention
    do_fuse_qkvbfg: bool
    o_norm: GatedNorm
    use_full_rank_gate: bool

    def forward(self, *args: object) -> Tensor: ...
    def forward_pre_o_proj(self, **call: object) -> Tensor: ...
    def forward_qkvbfg(self, hidden_states: Tensor) -> tuple[Tensor, ...]: ...
    def forward_qkvbfg_fused(self, hidden_states: Tensor) -> tuple[Tensor, ...]: ...


class EnumMember:
    value: str


@defined_in(f"{_LINEAR}.utils")
class LinearAttnKernelBackend(EnumMember):
    TRITON: ClassVar[LinearAttnKernelBackend]

    def is_flashinfer(self) -> bool: ...
    def is_triton(self) -> bool: ...


@defined_in(f"{_LINEAR}.utils")
class LinearAttnBackends:
    decode: LinearAttnKernelBackend
    prefill: LinearAttnKernelBackend
    verify: LinearAttnKernelBackend


@defined_in(f"{_LINEAR}.utils")
def bound_linear_attn_backends() -> LinearAttnBackends: ...


@defined_in(f"{_LINEAR}.gdn_backend")
class GDNAttnBackend(MambaAttnBackendBase):
    def forward_extend(self, *args: Any, **extras: Any) -> Tensor: ...
    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None: ...
    def supports_prefill_graph_extend(self) -> bool: ...
    def _create_kernel_dispatcher(self, backends: LinearAttnBackends) -> object: ...


@defined_in(f"{_LINEAR}.kda_backend")
class KDAAttnBackend(MambaAttnBackendBase):
    def forward_extend(self, *args: Any, **extras: Any) -> Tensor: ...
    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None: ...
    def supports_prefill_graph_extend(self) -> bool: ...
    def _create_kernel_dispatcher(self, backends: LinearAttnBackends) -> object: ...
    @staticmethod
    def _can_fuse_accept_state(verify_backend: LinearAttnKernelBackend) -> bool: ...


@defined_in(f"{_LINEAR}.gdn_backend")
class GDNKernelDispatcher:
    verify_kernel: object


@defined_in(f"{_LINEAR}.kda_backend")
class KDAKernelDispatcher:
    verify_kernel: object


@defined_in(f"{_LINEAR}.kernels.gdn_triton")
class TritonGDNKernel:
    def target_verify(self, **call: object) -> Tensor: ...


@defined_in(f"{_LINEAR}.kernels.kda_triton")
class TritonKDAKernel:
    def target_verify(self, **call: object) -> Tensor: ...


# Mamba


@defined_in(f"{_ATTENTION}.mamba.mamba1")
class MambaMixer1: ...


@defined_in(f"{_ATTENTION}.mamba.mamba")
class MambaMixer2:
    A: Tensor
    D: Tensor
    activation: str
    conv1d: Linear
    dt_bias: Tensor
    head_dim: int
    in_proj: Linear
    n_groups: int
    norm: Callable[[Tensor, Tensor], Tensor]
    num_heads: int
    out_proj: Linear
    ssm_state_size: int
    tp_size: int

    def forward(self, **call: object) -> tuple[Tensor, object, object]: ...


@defined_in(f"{_ATTENTION}.hybrid_linear_attn_backend")
class Mamba2AttnBackend(MambaAttnBackendBase):
    def forward(self, *args: object, **kwargs: object) -> Tensor: ...
    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None: ...


@defined_in(f"{_ATTENTION}.mamba.mamba2_metadata")
@dataclass(kw_only=True)
class Mamba2Metadata(ForwardMetadata):
    num_decodes: int
    num_prefill_tokens: int
    num_prefills: int


@defined_in(f"{_MAMBA_OPS}.triton_ops.ssu_dispatch")
class TritonSSUBackend:
    __call__: Callable[..., None]


@defined_in(f"{_MAMBA_OPS}.triton_ops.ssu_dispatch")
class FlashInferSSUBackend:
    __call__: Callable[..., None]


# Attention


@defined_in(f"{_SRT}.layers.radix_attention")
class RadixAttention:
    attn_type: Enum
    head_dim: int
    is_cross_attention: bool
    layer_id: int
    tp_k_head_num: int
    tp_q_head_num: int
    use_irope: bool
    v_head_dim: int


@defined_in(f"{_ATTENTION}.flashattention_backend")
class FlashAttentionMetadata:
    image_token_ranges: object
    max_seq_len_q: int


@defined_in(f"{_ATTENTION}.flashattention_backend")
class FlashAttentionBackend:
    fa_impl_ver: int
    fa_skip_kv_cache: bool
    forward_metadata: FlashAttentionMetadata
    kv_cache_dtype: torch.dtype
    kv_cache_is_mxfp8: bool
    page_size: int
    topk: int
    use_mla: bool

    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def flash_attn_with_kvcache(self, *args: object, **call: object) -> Tensor: ...
    def forward_decode(self, *args: object, **extras: object) -> Tensor: ...
    def forward_extend(self, *args: object, **extras: object) -> Tensor: ...
    def prepare_paged_mha_query(
        self, q: Tensor, *args: object, **kwargs: object
    ) -> tuple[object, ...]: ...


NAMES = import_lazily(globals(), "sglang")
