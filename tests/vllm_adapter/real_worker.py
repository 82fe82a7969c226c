"""vLLM's real model runner on the CPU, around the toy model.

Its request states, block tables, inputs, cache and samplers are vLLM's, with their kernels in
Triton's interpreter. Streams, CUDA graphs and the drafter are stubs, and attention never runs.
"""

from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from toy_model import NAN_BYTE, ToyModel
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.sequence import IntermediateTensors
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.worker.cpu.buffer_utils import UvaBuffer
from vllm.v1.worker.gpu import buffer_utils, model_runner, pp_utils
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

STREAM_API = ["Event", "Stream", "accelerator.set_stream"]
STREAM_API += ["cuda.Event", "cuda.Stream", "cuda.current_stream"]
STREAM_API += ["Tensor.record_stream"]


class NoOp:
    """A stream or an event. It is a class, since vLLM's modules name those in annotations."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return NoOp


def stub_the_gpu(monkeypatch):
    for name in STREAM_API:
        monkeypatch.setattr(f"torch.{name}", NoOp)
    monkeypatch.setattr(buffer_utils, "UvaBuffer", UvaBuffer)  # the CPU worker's, with no pinning
    monkeypatch.setattr(model_runner, "init_speculator", drafter)
    monkeypatch.setattr(model_runner, "ModelCudaGraphManager", Graphs)


def drafter(config, *unused):
    """The drafter proposes zeros, which `RealWorker.run` replaces with the next step's drafts."""
    return mock.Mock(
        draft_logits=None,
        supports_mm_inputs=False,
        enable_adaptive_verification=False,
        attn_groups=[],
        propose=lambda input_batch, *args, **kwargs: torch.zeros(
            input_batch.num_reqs, config.num_speculative_tokens, dtype=torch.int64
        ),
    )


class Graphs:
    """Runs a batch eagerly where vLLM would replay a graph. `rows` is the size of the one graph."""

    rows = None

    def __init__(self, *args, **kwargs):
        pass

    def dispatch(self, num_reqs, num_tokens, uniform_token_count, *args, **kwargs):
        if self.rows and uniform_token_count:
            tokens = self.rows * uniform_token_count
            return BatchExecutionDescriptor(CUDAGraphMode.FULL, tokens, self.rows)
        return BatchExecutionDescriptor(CUDAGraphMode.NONE, num_tokens, num_reqs)


class IdleBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)  # which is abstract

    def build(self, *args, **kwargs):
        pass


class IdleAttention(AttentionLayerBase):
    """The runner needs a layer for each group of the cache."""

    impl = get_kv_cache_config = None

    class Backend(AttentionBackend):
        get_builder_cls = staticmethod(lambda: IdleBuilder)

    def get_attn_backend(self):
        return self.Backend


class RealWorker:
    def __init__(self, config, blocks, attention=True):
        self.vllm_config, self.model = config, ToyModel(config)
        self.model.compute_logits = lambda hidden: self.logits
        with set_current_vllm_config(config):
            runner = self.model_runner = model_runner.GPUModelRunner(config, torch.device("cpu"))
            runner.load_model(model=self.model)
            self.state = runner.model_state
            cache = self.model.plan_cache(self, blocks, attention)
            config.compilation_config.static_forward_context["attention"] = IdleAttention()
            runner.initialize_kv_cache(cache)
        for (group,) in runner.attn_groups[: len(self.model.layers)]:
            self.model.adjust_builder(group.get_metadata_builder(0))
        storage = runner.kv_caches[0].untyped_storage()
        self.pages = torch.tensor([], dtype=torch.int8).set_(storage).view(cache.num_blocks, -1)
        self.pages.fill_(NAN_BYTE)
        runner.kv_block_zeroer = SimpleNamespace(zero_block_ids=self.overwrite)
        self.log = self.model.poisoned_log()
        runner.cudagraph_manager.run_fullgraph = self.replay
        prepare_attn = self.state.prepare_attn

        def keep_metadata(*args, **kwargs):
            self.metadata = prepare_attn(*args, **kwargs)
            return self.metadata

        self.state.prepare_attn = keep_metadata

    def overwrite(self, blocks):
        """As in the toy worker, a block that attention takes loses the state that it held."""
        self.pages[blocks] = NAN_BYTE

    def replay(self, graph):
        with set_forward_context(self.metadata, self.vllm_config):
            return self.model(self.model_runner.input_buffers.input_ids[: graph.num_tokens])

    def run_dummy(self, rows, in_graph=False):
        runner = self.model_runner
        runner.cudagraph_manager.rows = rows if in_graph else None
        runner._dummy_run(rows * runner.decode_query_len, uniform_decode=True)

    def propose(self, drafts):
        requests = self.model_runner.req_states
        for name, tokens in drafts.items():
            if (slot := requests.req_id_to_index.get(name)) is not None:
                requests.draft_tokens[slot, : len(tokens)] = torch.tensor(tokens)

    def run(self, work, drafts, answers, graph_rows):
        """Each request verifies its `drafts`, under logits that make it sample its `answers`."""
        runner = self.model_runner
        self.propose(drafts)
        runner.cudagraph_manager.rows = graph_rows
        if (output := runner.execute_model(work)) is not None:
            return output
        wanted = []
        for name in runner.execute_model_state.input_batch.req_ids:
            places = len(drafts[name]) + 1
            wanted += (answers[name] + [1] * places)[:places]
        self.logits = F.one_hot(torch.tensor(wanted), runner.vocab_size).float()
        return runner.sample_tokens(None).get_output()


class RealEarlyStage(RealWorker):
    """A pipeline's first stage, with vLLM's own queue of the results that the last one sends."""

    def __init__(self, config, *cache):
        stages = config.parallel_config.pipeline_parallel_size
        group = mock.Mock(is_first_rank=True, is_last_rank=False, world_size=stages)
        with (
            mock.patch.object(model_runner, "get_pp_group", return_value=group),
            mock.patch.object(pp_utils, "get_pp_group", return_value=group),
        ):
            super().__init__(config, *cache)
        self.model.register_forward_hook(lambda *call: IntermediateTensors({"hidden": call[-1]}))

    def follow(self, work, drafts, sampled, graph_rows):
        """`drafts` are by request and `sampled` by row, both in the batch's order."""
        runner = self.model_runner
        runner.cudagraph_manager.rows = graph_rows
        # This is the runner's next call once it has applied an earlier result, with its drafts.
        with mock.patch.object(runner, "free_states", side_effect=lambda _: self.propose(drafts)):
            runner.execute_model(work)
        if not sampled:
            return
        counts = list(map(len, sampled))
        rejected = [
            len(x) + 1 - n if n else 0 for x, n in zip(drafts.values(), counts, strict=True)
        ]
        messages = iter([sampled, [counts, rejected], []])  # the last has the next drafts

        def receive(tensor, **source):
            for row, values in zip(tensor.zero_(), next(messages), strict=False):
                row[: len(values)] = torch.tensor(values)

        with mock.patch("torch.distributed.broadcast", receive):
            runner.sample_tokens(None)
