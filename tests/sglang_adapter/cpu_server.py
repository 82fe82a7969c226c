"""SGLang's own scheduler around the tiny model, in this process and on the CPU.

Its arguments are resolved as for an H100. Work runs in the order in which it is launched, so races
between streams can't show here.
"""

import pickle
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import cpu_graphs
import cpu_kernels
import cpu_transfers
import torch
import zmq
from launches import FLAG, start_scheduler
from sglang.srt import distributed, runtime_context
from sglang.srt.distributed import bootstrap
from sglang.srt.environ import envs
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import ShutdownReq
from sglang.srt.managers.scheduler_components import ipc_channels
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.model_executor.model_runner_components import (
    attention_backend_setup,
    load_model_utils,
)
from sglang.srt.speculative import ngram_worker
from tiny_model import TinyModel, write_config

from ebbtide.doctor.stand_in_gpu import Idle
from ebbtide.engines.common import rules

OPTIONS = [
    "--skip-tokenizer-init",
    "--context-length=256",
    "--random-seed=0",
    "--sampling-backend=pytorch",
    "--disable-prefill-cuda-graph",
    "--log-level=error",
]
# Names that exist only where there is a GPU.
GPU_ONLY = {"causal_conv1d_fn_triton", "causal_conv1d_update_triton", "is_current_stream_capturing"}
GPU_ONLY |= cpu_transfers.GPU_ONLY


class NoAttention(AttentionBackend):
    def __init__(self, model_runner, **unused):
        for name in ("token_to_kv_pool", "req_to_token_pool", "runner_ids"):
            setattr(self, name, getattr(model_runner, name))

    def init_cuda_graph_state(self, max_bs, max_num_tokens):
        pass

    def get_cuda_graph_seq_len_fill_value(self):
        return 1


class Corpus(ngram_worker.NgramCorpus):
    """It holds nothing, so that no C++ is compiled. The client sets its `batch_get`."""

    def __init__(self, **unused):
        self.batch_put = self.erase_match_state = self.reset = self.synchronize = mock.Mock()


class Server:
    """It is also the scheduler's sockets."""

    def __init__(self):
        self.scheduler = self._incoming = self._receive = None

    @property
    def runner(self):
        return self.scheduler.tp_worker.model_runner

    @property
    def cache(self):
        """The state pool's tensors."""
        return self.runner.attn_backend.linear_attn_backend.state_pool.mamba_cache

    def serve(self, polls, receive):
        """Runs the event loop. `polls` gives the messages for each turn of it."""

        def incoming():
            for messages in polls:
                yield from [*messages, None]
            yield ShutdownReq()

        self._incoming, self._receive = incoming(), receive
        self.scheduler.run_event_loop()

    def recv_pyobj(self, flags):
        if (message := next(self._incoming, None)) is None:
            raise zmq.Again
        return message

    def send_pyobj(self, message, **unused):
        self._receive(pickle.loads(pickle.dumps(message)))


@contextmanager
def start(family, folder, *options):
    arguments = start_scheduler(*FLAG, *OPTIONS, *options, model=write_config(family, folder))
    # Any other transfer opens sockets, and a prefill server's arguments can't name this one.
    context = runtime_context.get_context()
    context.override(__name__, device="cpu", disaggregation_transfer_backend="fake")
    server = Server()

    def join_groups(**unused):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        distributed.initialize_model_parallel("gloo")
        bootstrap.initialize_dp_attention(server_args=arguments)

    loader = SimpleNamespace(
        load_model=lambda model_config, **unused: TinyModel(family, model_config.hf_text_config),
        preloaded_weights_bytes=0,
    )
    replaced = [
        (bootstrap, "init_parallel_runtime", join_groups),
        (ipc_channels, "get_zmq_socket", lambda *unused: server),
        (scheduler, "create_load_snapshot_writer", lambda *args, **kwargs: None),
        (scheduler, "create_scheduler_watchdog", mock.Mock()),
        (kv_cache_configurator, "gc", mock.Mock()),  # a collection takes half a second
        (torch.cpu, "Stream", Idle),
        (scheduler, "triton_load_watch", mock.Mock()),  # these two would last for the process
        (scheduler, "freeze_env_reads", mock.Mock()),
        (load_model_utils, "get_model_loader", lambda **unused: loader),
        (attention_backend_setup, "_build_full_attention_backend_from_str", NoAttention),
        (rules, "prefill_limit", lambda layer: None),  # the reference takes any shape and type
        (rules, "split_limit", lambda layer: None),  # so that a split page reads as a wrong state
        (torch.Tensor, "pin_memory", lambda tensor: tensor),
        (ngram_worker, "NgramCorpus", Corpus),
        *cpu_kernels.REPLACED,
        *cpu_graphs.REPLACED,
        *cpu_transfers.REPLACED,
    ]
    with ExitStack() as stack:
        stack.enter_context(envs.SGLANG_MAMBA_CONV_DTYPE.override("float32"))
        stack.callback(distributed.destroy_distributed_environment)
        stack.callback(distributed.destroy_model_parallel)
        for owner, name, stand_in in replaced:
            stack.enter_context(mock.patch.object(owner, name, stand_in, create=name in GPU_ONLY))
        server.scheduler = scheduler.Scheduler(arguments, mock.Mock())
        stack.enter_context(server.scheduler._served_model_scope)
        yield server
