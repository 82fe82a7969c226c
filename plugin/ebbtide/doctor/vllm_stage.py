"""Builds a pipeline stage of a model as vLLM's worker would, but on the meta device."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor import model_loader
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu.mm.encoder_cache import EncoderCache
from vllm.v1.worker.gpu.model_states import init_model_state
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.workspace import init_workspace_manager

from ebbtide.doctor.stand_in_gpu import META, WithoutMemory
from ebbtide.doctor.vllm_ranks import first_rank_of
from ebbtide.engines.vllm.layers.families import choose_layers


@dataclass
class Stage:
    """Has all that the adapter's rules read of a worker."""

    index: int
    vllm_config: Any
    model_runner: Any = None

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """vLLM's layers find their config and their rank in globals."""
        config = self.vllm_config
        with set_current_vllm_config(config), first_rank_of(self.index, config.parallel_config):
            yield


class WeightlessLoader(model_loader.BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        pass

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        with set_default_torch_dtype(model_config.dtype), META:
            return model_loader.utils.initialize_model(
                vllm_config=vllm_config, model_config=model_config, prefix=prefix
            )


def build(engine_config: Any, index: int) -> Stage:
    config = pickle.loads(pickle.dumps(engine_config))  # each worker gets a copy
    stage = Stage(index, config)
    is_last = index == config.parallel_config.pipeline_parallel_size - 1
    choose_layers(config)
    with (
        stage.as_current(),
        mock.patch.object(model_loader, "get_model_loader", WeightlessLoader),
        WithoutMemory(),
    ):
        init_workspace_manager(META)
        model = model_loader.get_model(vllm_config=config)
        if config.speculative_config and is_last:
            _add_drafter(config, model)
        has_encoder = config.model_config.supports_multimodal_inputs and index == 0
        state = init_model_state(config, model, EncoderCache() if has_encoder else None, META)
        current_platform.update_block_size_for_backend(config)
    stage.model_runner = SimpleNamespace(model_state=state, is_last_pp_rank=is_last)
    return stage


def _add_drafter(config: Any, target: torch.nn.Module) -> None:
    """A draft model's layers have rows in the table too."""
    requests = RequestState(
        max_num_reqs=config.scheduler_config.max_num_seqs,
        max_model_len=1,
        max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens,
        num_speculative_steps=config.num_speculative_tokens,
        vocab_size=config.model_config.get_vocab_size(),
        device=META,
    )
    speculator = init_speculator(config, META, requests)
    if isinstance(speculator, DraftModelSpeculator):
        speculator.load_model(target)
