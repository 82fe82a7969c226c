"""Loading a checkpoint with transformers, and scoring token sequences with it."""

import math
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ebbtide.harness.reports import CommandError, installed_version
from ebbtide.parity.records import Sample

SCORING_BATCH = 8
CHARACTERS_PER_TOKEN = 4  # a first guess at how much text to tokenise
SPARE_TOKENS = 16  # Cutting a text can change its last tokens, so this many extra are dropped.
# Packages whose kernels transformers uses when they can be imported.
ACCELERATORS = ("fla", "causal_conv1d", "mamba_ssm")


def read_config(model: str, trusted: bool = False) -> Any:
    """If `trusted`, the checkpoint's own code may define a type that transformers lacks."""
    with loading(model) as transformers:
        fields, _ = transformers.PreTrainedConfig.get_config_dict(model)
        is_known = fields.get("model_type") in transformers.CONFIG_MAPPING
        runs_code = trusted and not is_known
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=runs_code)
        if not isinstance(size := vocabulary(config), int) or size < 1:
            raise ValueError(f"its vocab_size is {size!r}")
    return config


def vocabulary(config: Any) -> int:
    return config.get_text_config().vocab_size


def is_quantised(config: Any) -> bool:
    return any(getattr(x, "quantization_config", None) for x in (config, config.get_text_config()))


def tokenise(model: str, text: str, most: int | None = None, trusted: bool = False) -> list[int]:
    """Gives the first `most` tokens, or all. The rest of a long text isn't tokenised."""
    config = read_config(model, trusted)
    with loading(model, "tokenizer") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=trusted)
        wanted = len(text) if most is None else most + SPARE_TOKENS
        end = wanted * CHARACTERS_PER_TOKEN
        while True:
            ids = list(tokenizer.encode(text[:end], add_special_tokens=False))
            if len(ids) >= wanted or end >= len(text):
                break
            end *= 2
    if text.strip() and not ids:
        raise CommandError(f"{model} has no usable tokenizer")
    if max(ids, default=0) >= vocabulary(config):
        raise CommandError(
            f"the tokenizer of {model} gives token {max(ids):,}, and its config.json has a "
            f"vocabulary of {vocabulary(config):,}"
        )
    return ids[:most]


def refuse_unloaded(
    model: str,
    missing: Collection[str],
    unused: Collection[str],
    misfits: Collection[tuple[str, Sequence[int], Sequence[int]]],
) -> None:
    """Refuses missing weights and `misfits`, each a name, its stored shape and its config's."""
    if misfits:
        name, stored, expected = min(misfits)
        raise CommandError(
            f"{len(misfits)} of the weights in {model} don't fit its config.json: {name} is "
            f"{list(stored)}, and should be {list(expected)}"
        )
    if missing:
        name = min(missing)
        like = min((key for key in unused if key.endswith(name)), default=None)
        raise CommandError(
            f"{model} lacks {len(missing)} of its weights, which would be left random, such as "
            + (f"{name}. It has {like} instead" if like else name)
        )


def load(model: str, dtype: torch.dtype) -> Any:
    """Loads the model on the CPU, and refuses it if any weight would be left random."""
    config = read_config(model)
    if not is_quantised(config):
        # transformers fails on a quantization_config that is present but null.
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
    with loading(model) as transformers:
        loaded, keys = transformers.AutoModelForCausalLM.from_pretrained(
            model,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    refuse_unloaded(model, keys["missing_keys"], keys["unexpected_keys"], keys["mismatched_keys"])
    # Some versions of transformers put a floor under Mamba-2's dt. vLLM never does.
    for module in loaded.modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = (0.0, math.inf)
    return loaded.eval()


def score(model: Any, samples: list[Sample]) -> Tensor:
    """The log-probabilities of all the samples' tokens, concatenated. Uses the GPU if it fits."""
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
        # The model is causal, so padding on the right needs no mask.
        ids = pad_sequence(rows, batch_first=True).to(model.device)
        hidden = model.base_model(ids, use_cache=False).last_hidden_state
        for sample, row, states in zip(batch, ids, hidden, strict=True):
            start, end = len(sample.prompt), len(sample.prompt) + len(sample.tokens)
            logits = model.get_output_embeddings()(states[start - 1 : end - 1]).float() * scale
            scores.append(logits.log_softmax(1).gather(1, row[start:end, None])[:, 0].cpu())
    return torch.cat(scores)


def refuse_a_wrong_path(model: str) -> None:
    """transformers would take a wrong path for a name on the Hub, and blame the network."""
    if not model.strip():
        raise CommandError("the model's name is empty")
    if os.path.isfile(model):  # Path.is_file would raise on a name that is too long.
        raise CommandError(f"{model} is a file; give the folder of the checkpoint")
    is_path = model.startswith((".", "/", "~")) or len(Path(model).parts) > 2
    if is_path and not os.path.isdir(model):
        raise CommandError(f"there is no folder {model}")


@contextmanager
def loading(model: str, what: str = "model") -> Iterator[Any]:
    """Yields the transformers module, and turns what a bad checkpoint raises into a message."""
    if not installed_version("transformers"):
        raise CommandError("parity needs transformers, which the `vllm` extra brings")
    refuse_a_wrong_path(model)
    # The accelerators' kernels work below fp32 precision, so their import is blocked.
    sys.modules.update(dict.fromkeys(ACCELERATORS, cast(ModuleType, None)))
    torch.backends.cudnn.allow_tf32 = False
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:
        cause = _summary(error)
        if os.path.isdir(model) or not isinstance(error, OSError):
            raise CommandError(f"can't load the {what} in {model}: {cause}") from None
        raise CommandError(
            f"{model} is not a folder, and can't be fetched from the Hugging Face Hub: {cause}\n"
            "Check the name and the network, or give the folder of a checkpoint."
        ) from None


def _summary(error: Exception) -> str:
    first, *rest = [line.strip() for line in str(error).strip().splitlines()] or [""]
    text = " ".join([first, *rest]) if first.endswith(":") else first
    if isinstance(error, KeyError):
        return f"it has no {text}"
    return text or type(error).__name__
