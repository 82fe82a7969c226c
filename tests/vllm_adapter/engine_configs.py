"""vLLM configs and layers for small models, built without an engine."""

from pathlib import Path

from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.torch_utils import set_default_torch_dtype

MODELS = Path(__file__).parents[2] / "integration" / "models"
QWEN = str(MODELS / "qwen3_5")
NEMOTRON = str(MODELS / "nemotron_h")


def mtp(drafts=3, **options):
    return {"method": "mtp", "num_speculative_tokens": drafts, **options}


def make_config(model=QWEN, **options):
    defaults = {"max_model_len": 1024, "max_num_seqs": 16, "skip_tokenizer_init": True}
    return EngineArgs(model=model, **defaults | options).create_engine_config()


def make_gdn(layer_class, config, prefix="layers.0.gdn", **options):
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        return layer_class(config.model_config.hf_text_config, config, prefix, **options)
