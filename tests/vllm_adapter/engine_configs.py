"""vLLM configs and layers for small models, built without an engine."""

import json
import os
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.torch_utils import set_default_torch_dtype

MODELS = Path(__file__).parents[2] / "integration" / "models"
QWEN = str(MODELS / "qwen3_5")
NEMOTRON = str(MODELS / "nemotron_h")
KIMI = str(MODELS / "kimi_linear")
KDA_CONFIG = json.loads(Path(KIMI, "config.json").read_text())["linear_attn_config"]
FLAG = {"attention_backend": "ebbtide"}
UNKNOWN_CONNECTOR = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")


def mtp(drafts=3, **options):
    return {"method": "mtp", "num_speculative_tokens": drafts, **options}


def ngram(drafts=3):
    return {"method": "ngram", "num_speculative_tokens": drafts}


def save_config(folder, config, architecture):
    config.architectures = [architecture]
    config.save_pretrained(folder)
    return str(folder)


def make_config(model=QWEN, **options):
    defaults = {"max_model_len": 1024, "max_num_seqs": 16, "skip_tokenizer_init": True}
    arguments = EngineArgs(model=model, **defaults | options)
    # On a CPU, MLA would rule out prefix caching and chunked prefill. Only KDA's layers get built.
    with mock.patch.dict(os.environ, VLLM_MLA_DISABLE="1") if model == KIMI else nullcontext():
        return arguments.create_engine_config()


def make_gdn(layer_class, config, prefix="layers.0.gdn", **options):
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        return layer_class(config.model_config.hf_text_config, config, prefix, **options)


def make_mamba(layer_class, config, prefix="layers.0.mixer", **options):
    """For Nemotron's config."""
    model = config.model_config.hf_text_config
    arguments = {
        "hidden_size": model.hidden_size,
        "ssm_state_size": model.ssm_state_size,
        "conv_kernel_size": model.conv_kernel,
        "intermediate_size": model.mamba_num_heads * model.mamba_head_dim,
        "use_conv_bias": model.use_conv_bias,
        "use_bias": model.use_bias,
        "n_groups": model.n_groups,
        "num_heads": model.mamba_num_heads,
        "head_dim": model.mamba_head_dim,
        "activation": model.mamba_hidden_act,
        "model_config": config.model_config,
        "cache_config": config.cache_config,
    }
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        return layer_class(**arguments | options, prefix=prefix)
