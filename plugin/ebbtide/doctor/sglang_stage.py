"""Starts a pipeline stage as SGLang's scheduler would, on the meta device, as far as its table."""

import logging
import sys
from collections import Counter
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple
from unittest import mock

import torch
from sglang.srt.distributed import bootstrap
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.model_runner_components import load_model_utils
from sglang.srt.model_loader import loader
from sglang.srt.models import registry  # noqa: F401  (slow, so all stages share one import)
from sglang.srt.runtime_context import get_schedule, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from ebbtide.doctor.records import StageTable
from ebbtide.doctor.sglang_ranks import become_first_rank_of
from ebbtide.doctor.stand_in_gpu import META, WithoutMemory
from ebbtide.engines.common import self_check
from ebbtide.engines.sglang import startup

# These steps run kernels, read tensors or reach other processes. No rule reads what they make.
SKIPPED = {
    bootstrap: ["maybe_wait_for_gated_launch"],
    model_runner: ["dist_barrier_after_load", "set_offloader"],
    model_runner.ModelRunner: [
        "maybe_init_elastic_ep",
        "maybe_init_eplb_manager",
        "maybe_init_expert_backup_client",
        "maybe_init_expert_location_metadata",
        "maybe_init_lora_manager",
        "maybe_init_lplb_solvers",
        "maybe_init_remote_instance_transfer_engine",
        "maybe_precompile_model_kernels_after_loading",
        "maybe_warmup_bf16_gemms",
    ],
    MHATokenToKVPool: ["_init_kv_copy_and_warmup"],
    startup: ["publish_table"],
}


class Started(NamedTuple):
    table: StageTable
    required: tuple[str, ...]  # what this stage would insist on
    needs_self_check: bool


class WeightlessLoader(loader.BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        pass

    def load_model(self, *, model_config: Any, device_config: Any) -> Any:
        quantisation = self.model_quant_config(model_config)
        with loader.set_default_torch_dtype(model_config.dtype), META:
            return loader._initialize_model(model_config, self.load_config, quantisation)


def start(arguments: Any, index: int) -> Started:
    """A process can do this only once, since SGLang keeps its role and its rank in globals."""
    for owner, names in SKIPPED.items():
        mock.patch.multiple(owner, **dict.fromkeys(names, mock.DEFAULT)).start()
    if model := sys.modules.get("sglang.srt.models.qwen4_exp"):  # the registry may have skipped it
        mock.patch.object(model, "allocate_ple_host_table", _host_table).start()
    logger, kept = logging.Logger(__name__), BufferingHandler(capacity=1000)
    logger.addHandler(kept)
    with (
        mock.patch.object(startup, "logger", logger),
        mock.patch.object(startup, "require") as require,
        mock.patch.object(self_check, "failure", return_value=None) as check,
        mock.patch.object(load_model_utils, "get_model_loader", _loader),
        WithoutMemory(),
    ):
        become_first_rank_of(index, arguments)
        _build_backends(arguments)
    required, layers = require.call_args.args if require.called else ((), Counter())
    text = kept.buffer[-1].getMessage() if layers else ""
    return Started(StageTable(layers, text), required, check.called)


def _loader(load_config: Any, model_config: Any) -> WeightlessLoader:
    return WeightlessLoader(load_config)


def _host_table(shape: torch.Size, dtype: torch.dtype, **placement: object) -> torch.Tensor:
    """For Qwen4-Exp's n-gram embedding, which SGLang would pin in host memory or map to a file."""
    return torch.empty(shape, dtype=dtype, device=META)


def _build_backends(arguments: Any) -> None:
    """Takes the scheduler's steps that choose kernels, and leaves out its sockets and tokenizer."""
    scheduler = object.__new__(Scheduler)
    scheduler.server_args = arguments
    scheduler.spec_algorithm = SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm)
    scheduler.init_model_config()
    bootstrap.init_layer_runtime(model_config=scheduler.model_config)
    scheduler.init_moe_gemm_config()
    scheduler.init_mamba_backend()
    scheduler.init_model_execution_configs()
    fraction = get_schedule().mem_fraction_static
    runner = model_runner.ModelRunner(
        scheduler.model_config, fraction, gpu_id=0, nccl_port=0, server_args=arguments
    )
    runner.alloc_memory_pool()
    runner.init_attention_backends()
