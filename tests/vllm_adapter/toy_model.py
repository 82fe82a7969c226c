"""A model of two recurrent layers side by side, each reading an embedding of the tokens."""

import torch
import toy_gdn
import toy_kda
import toy_mamba
from engine_configs import KIMI, NEMOTRON, QWEN
from releases import plan_caches
from toy_engine import DEVICE, forward
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.mamba.mamba_utils import (
    get_conv_copy_spec,
    get_temporal_copy_spec,
)
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup

from ebbtide.engines.vllm import startup
from ebbtide.engines.vllm.state_log import deferral

FAMILIES = {QWEN: toy_gdn, KIMI: toy_kda, NEMOTRON: toy_mamba}
VOCABULARY = 64
NAN_BYTE = -1  # in any floating-point type


class ToyModel(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        torch.manual_seed(0)
        config.compilation_config.static_forward_context.clear()
        self.config, self.family = config, FAMILIES[config.model_config.model]
        self.layers = self.make_layers()
        width = config.model_config.get_hidden_size()
        self.embedding = torch.randn(VOCABULARY, width, device=DEVICE)

    def make_layers(self):
        return [self.family.make_layer(self.config, f"layers.{n}.mixer") for n in range(2)]

    def exact_layer(self, layer, hidden):
        return self.family.exact_outputs(layer, hidden)

    def get_mamba_state_copy_funcs(self, kinds):
        return dict.fromkeys(kinds, (get_conv_copy_spec, get_temporal_copy_spec))

    def forward(self, input_ids, **unused):
        """`[tokens, layers, hidden]`, which is also kept as `outputs`."""
        hidden = self.embedding[input_ids]
        self.outputs = torch.stack([forward(layer, hidden) for layer in self.layers], 1)
        return self.outputs

    def exact_outputs(self, text):
        """What `forward` should give for a whole text, with no cache."""
        hidden = self.embedding[text]
        return torch.stack([self.exact_layer(layer, hidden) for layer in self.layers], 1)

    def plan_cache(self, worker, blocks, attention=True):
        """Plans the log and the cache as the engine core does, and tells the worker.

        Each recurrent layer has a group, and so has an attention layer that never runs.
        """
        config = self.config
        with set_current_vllm_config(config):
            layers = {layer.prefix: layer.get_kv_cache_config(config) for layer in self.layers}
            page = layers[self.layers[0].prefix].spec.page_size_bytes
            if attention:
                sizes = {"num_kv_heads": 1, "head_size": 1, "page_size_padded": page}
                spec = AttentionSpec(config.cache_config.block_size, dtype=torch.float32, **sizes)
                layers["attention"] = FullAttentionManager.layer_config(spec)
            groups = [KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]
            stages = config.parallel_config.pipeline_parallel_size  # all alike here
            reports = [deferral.row_bytes_or_reason(worker)] * stages
            is_mixed = deferral.has_unlogged_layers(worker)
            by_stage, memory = [layers] * stages, [blocks * page] * stages
            plan, *rest = deferral.decide(config, by_stage, memory, groups, reports, is_mixed)
            cache = plan_caches(config, by_stage, *rest)[0]
            startup.finish(worker, plan)
        block, unit = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(cache, config, block, unit)
        for holder in (cache, config.cache_config):
            holder.hash_block_size, holder.cache_hit_alignment_tokens = unit, alignment
        config.cache_config.num_gpu_blocks = cache.num_blocks
        return cache

    def adjust_builder(self, builder):
        """Gives a recurrent layer's metadata builder the attributes that it has on a GPU."""
        builder.mamba_aligned_state_indices = None
        builder.supports_update_block_table |= self.family is not toy_mamba

    def poisoned_log(self):
        """The state log with NaN in every entry, or None if writes aren't deferred."""
        if self.layers[0].log is None:
            return None
        log = self.layers[0].log.log
        for entries in log[:-1]:
            entries.fill_(torch.nan)
        return log
