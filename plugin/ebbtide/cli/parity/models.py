"""Loading a checkpoint with transformers, and scoring token sequences with it."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ebbtide.cli.output import CommandError, installed_version
from ebbtide.cli.parity.records import Sample

SCORING_BATCH = 8
ACCELERATORS = ("fla", "causal_conv1d", "mamba_ssm")


def tokenise(model: str, text: str) -> list[int]:
    with _loading(model) as transformers:
        transformers.AutoConfig.from_pretrained(model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = list(tokenizer.encode(text, add_special_tokens=False))
    if text.strip() and not ids:
        raise CommandError(f"{model} has no usable tokenizer")
    return ids


def is_quantised(model: str) -> bool:
    with _loading(model) as transformers:
        return hasattr(transformers.AutoConfig.from_pretrained(model), "quantization_config")


def load(model: str, dtype: torch.dtype) -> Any:
    """On the CPU."""
    with _loading(model) as transformers:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).eval()
    # Some versions of transformers put a floor under Mamba-2's dt. vLLM never does.
    for module in loaded.modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = (0.0, math.inf)
    return loaded


def score(model: Any, samples: list[Sample]) -> Tensor:
    """The log-probability of every sample's tokens after its prompt, end to end."""
    if torch.cuda.is_available():
        with suppress(torch.OutOfMemoryError):
            return _score(model.cuda(), samples)
    return _score(model.cpu(), samples)


@torch.no_grad()
def _score(model: Any, samples: list[Sample]) -> Tensor:
    # Falcon-H1 and Granite scale their logits.
    scale = getattr(model.config, "lm_head_multiplier", 1) / getattr(
        model.config, "logits_scaling", 1
    )
    scores = []
    for first in range(0, len(samples), SCORING_BATCH):
        batch = samples[first : first + SCORING_BATCH]
        rows = [torch.tensor(sample.prompt + sample.tokens) for sample in batch]
        ids = pad_sequence(rows, batch_first=True).to(model.device)  # no token sees what follows it
        hidden = model.base_model(ids, use_cache=False).last_hidden_state
        for sample, row, states in zip(batch, ids, hidden, strict=True):
            start, end = len(sample.prompt), len(sample.prompt) + len(sample.tokens)
            logits = model.get_output_embeddings()(states[start - 1 : end - 1]).float() * scale
            scores.append(logits.log_softmax(1).gather(1, row[start:end, None])[:, 0].cpu())
    return torch.cat(scores)


def _refuse_a_wrong_path(model: str) -> None:
    """transformers would take it for a name on the Hub."""
    path = Path(model)
    if path.is_file():
        raise CommandError(f"{model} is a file; give the folder of the checkpoint")
    if not path.is_dir() and (model.startswith((".", "/", "~")) or len(path.parts) > 2):
        raise CommandError(f"there is no folder {model}")


@contextmanager
def _loading(model: str) -> Iterator[Any]:
    if not installed_version("transformers"):
        raise CommandError("parity needs transformers, which the `vllm` extra brings")
    _refuse_a_wrong_path(model)
    # transformers would use these packages' kernels, which work below fp32 precision.
    sys.modules.update(dict.fromkeys(ACCELERATORS, cast(ModuleType, None)))
    torch.backends.cudnn.allow_tf32 = False
    import transformers
    from safetensors import SafetensorError

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, SafetensorError) as error:
        lines = str(error).strip().splitlines()
        cause = " ".join(map(str.strip, lines)) if lines[0].rstrip().endswith(":") else lines[0]
        if Path(model).is_dir():
            raise CommandError(f"can't load the model in {model}: {cause}") from None
        raise CommandError(
            f"{model} is not a folder, and can't be fetched from the Hugging Face Hub: {cause}\n"
            "Check the name and the network, or give the folder of a checkpoint."
        ) from None
