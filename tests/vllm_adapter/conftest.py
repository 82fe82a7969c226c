import functools
import logging
from types import SimpleNamespace

import pytest
import torch

from ebbtide.engines.common.rules import hopper_limit
from ebbtide.engines.vllm import logger
from ebbtide.engines.vllm.layers.families import LAYER_CLASSES, chosen
from ebbtide.reference.mamba_batch import mamba_batch

pytest.importorskip("vllm")


@pytest.fixture(scope="session")
def single_rank(tmp_path_factory):
    """The process groups that vLLM's layers need."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    store = tmp_path_factory.mktemp("group") / "store"
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        initialize_model_parallel()


@pytest.fixture(scope="session", autouse=True)
def _inspect_models_in_this_process():
    """vLLM imports each model class in a new process, only to keep CUDA from starting here."""
    from vllm.model_executor.models import registry

    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setattr(registry, "_run_in_subprocess", lambda function: function())
        yield


@pytest.fixture(autouse=True)
def _without_amx(monkeypatch):
    """With it, vLLM's linear layers need C++ for the CPU that its wheel lacks."""
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)


@pytest.fixture(scope="session")
def triton_conv_update(with_gpu_kernels):
    """vLLM's GPU kernel, which runs in Triton's interpreter where there is no GPU."""
    from vllm.model_executor.layers.mamba.ops import causal_conv1d

    return with_gpu_kernels(causal_conv1d).causal_conv1d_update


@pytest.fixture
def mamba_kernels(triton_conv_update, monkeypatch):
    """Makes vLLM's Mamba-2 kernels runnable, where there is no GPU."""
    from toy_mamba import scan_on_cpu
    from vllm.model_executor.layers.mamba import mamba_mixer2

    from ebbtide.engines.vllm.layers import mamba as mamba_layer

    if not torch.cuda.is_available():
        monkeypatch.setattr(mamba_layer, "causal_conv1d_update", triton_conv_update)
        monkeypatch.setattr(mamba_mixer2, "mamba_chunk_scan_combined_varlen", scan_on_cpu)


@pytest.fixture
def any_prefill(monkeypatch):
    """Gives the ops prompts that their chunked kernels can't take, such as those in fp32."""
    op = torch.ops.ebbtide._mamba_batch.default

    def in_any_type(out, projected, *others):
        if projected.dtype != torch.float32:
            return op(out, projected, *others)
        if projected.is_cpu:
            torch.ops.ebbtide._check__mamba_batch(out.bfloat16(), projected.bfloat16(), *others)
        with torch.no_grad():
            mamba_batch(out, projected, *others)

    monkeypatch.setattr("ebbtide.engines.common.rules.prefill_limit", lambda layer: None)
    monkeypatch.setattr(torch.ops.ebbtide._mamba_batch, "default", in_any_type)


class PassesForGpu(torch.Tensor):
    is_cuda = True


@pytest.fixture
def toy_cache(single_rank, any_prefill, monkeypatch):
    """Lets vLLM's model state run on toy_core's short blocks, on any device."""
    from toy_mamba import scan_on_cpu
    from vllm.model_executor.layers.mamba import mamba_mixer2
    from vllm.v1.worker import mamba_utils

    from ebbtide.engines.vllm.state_log import plan as log_plan

    # The ops split small heads on the CPU, so that reading a split page gives a wrong state.
    if not torch.cuda.is_available():
        monkeypatch.setattr("ebbtide.engines.common.rules.split_limit", lambda layer: None)
    context = mamba_utils.MambaSpecDecodeGPUContext
    live_blocks = context.compute_aligned_state_indices
    monkeypatch.setattr(
        context,
        "compute_aligned_state_indices",
        lambda self, lengths, rows: live_blocks(self, lengths.as_subclass(PassesForGpu), rows),
    )
    monkeypatch.setattr(mamba_mixer2, "mamba_chunk_scan_combined_varlen", scan_on_cpu)
    monkeypatch.setattr(mamba_utils, "_TEMPORAL_TILES", 1)  # a CPU runs the tiles one by one
    monkeypatch.setattr(log_plan, "MAX_ENTRIES", 6)  # so that a log fills within a block
    monkeypatch.setattr(log_plan, "DECODE_SHARE", 0.5)


@pytest.fixture(scope="session")
def triton_conv(with_gpu_kernels):
    """vLLM's conv of prompts, which runs in Triton's interpreter where there is no GPU."""
    from vllm.model_executor.layers.mamba.ops import causal_conv1d

    return with_gpu_kernels(causal_conv1d).causal_conv1d_fn


@pytest.fixture
def calls(monkeypatch):
    """The number of tokens in each call of a GDN or KDA layer, for its steps and its prompts.

    Where there is no GPU, vLLM's norm has a stand-in.
    """
    from toy_gdn import norm_on_cpu

    from ebbtide.engines.vllm.layers import delta as delta_layer
    from ebbtide.engines.vllm.layers import gdn as gdn_layer

    op, tokens = delta_layer.delta_batch, {"steps": [], "prompts": []}

    def count(out, inputs, pools, weights, steps, prompts, *log, **options):
        for name, rows in (("steps", steps), ("prompts", prompts)):
            if rows.slots is not None:
                tokens[name].append(rows.tokens)
        op(out, inputs, pools, weights, steps, prompts, *log, **options)

    monkeypatch.setattr(delta_layer, "delta_batch", count)
    if not torch.cuda.is_available():
        monkeypatch.setattr(gdn_layer, "fused_gdn_gated_rms_norm", norm_on_cpu)
    return tokens


@pytest.fixture
def graph_breaks(monkeypatch):
    """Runs a batch as if a piecewise graph were being captured, and gives the calls left out."""
    from vllm.compilation import breakable_cudagraph as graphs

    def run(engine, *batch):
        breaks = []
        capture = SimpleNamespace(_capturing=True, add_eager=breaks.append)
        monkeypatch.setattr(graphs.BreakableCUDAGraphCapture, "current", lambda: capture)
        monkeypatch.setattr(graphs, "_weak_ref_capture_arg", lambda argument: argument)
        engine.run(*batch)
        return breaks

    return run


@pytest.fixture
def only_chunks(monkeypatch):
    """Makes the op refuse tensors that its chunked kernel can't take, as it does on a CPU too."""
    from ebbtide.engines.vllm.layers import delta

    if reason := hopper_limit():
        pytest.skip(reason)
    op = functools.partial(delta.delta_batch, algorithm="chunked")
    monkeypatch.setattr(delta, "delta_batch", op)


@pytest.fixture
def half_states(monkeypatch):
    """On some processors, vLLM's CPU platform would turn a 16-bit state into fp32."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Calls a function that asks for the platform. Layers that it chooses last for the test."""
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.platforms import current_platform

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(current_platform, "is_cuda", lambda: True, raising=False)
            return function(*arguments)

    yield call
    chosen.clear()
    for layer_class in LAYER_CLASSES:
        op_registry_oot.pop(layer_class.stock_name, None)


class Messages(list):
    """Also keeps the level of the last."""

    level = None


@pytest.fixture
def log():
    """Our messages. vLLM's logger doesn't propagate to caplog."""
    from engine_configs import make_config

    def keep(record):
        messages.append(record.getMessage())
        messages.level = record.levelname

    make_config()  # a process's first one removes the logger's handlers
    messages, handler = Messages(), logging.Handler()
    handler.emit = keep
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
