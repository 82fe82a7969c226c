"""Compares a checkpoint's tensors with its config, from the files' headers alone.

An engine may start without some of its weights, and both of its runs would then agree on noise.
"""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ebbtide.parity import models

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


def meta_model(model: str, config: Any) -> Any | None:
    """The model on torch's meta device, or None if transformers has no class for it."""
    with models.loading(model) as transformers, torch.device("meta"):
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return None
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))


def check(model: str, config: Any) -> bool:
    """Refuses a missing or misshapen weight. Gives False if the checkpoint can't be checked."""
    expected = meta_model(model, config)
    with models.loading(model):
        stored = _stored_shapes(model) if expected else None
        if expected is None or stored is None:
            return False
        needed, rename = expected.state_dict(), _renamer(expected)
        is_quantised, found, misfits = models.is_quantised(config), set(), []
        for key, shape in sorted(stored.items()):
            (name, *others), is_converted = rename(key)
            found.update([name, *others])
            if is_quantised:  # Quantised weights have other shapes, and names such as qweight.
                found.update(rename(f"{key.rpartition('.')[0]}.weight")[0])
            elif name in needed and not is_converted and shape != needed[name].shape:
                misfits.append((name, shape, needed[name].shape))

    optional = list(expected._keys_to_ignore_on_load_missing or ())
    if is_quantised:
        optional.append(r"\.experts\.")  # Each quantiser stores stacked experts in its own way.
    aliases = defaultdict(list)  # Tied weights are stored once, under any of their names.
    for name, parameter in expected.named_parameters(remove_duplicate=False):
        if not any(re.search(pattern, name) for pattern in optional):
            aliases[id(parameter)].append(name)
    missing = [names[0] for names in aliases.values() if found.isdisjoint(names)]
    models.refuse_unloaded(model, missing, found - needed.keys(), misfits)
    return True


def _stored_shapes(model: str) -> dict[str, torch.Size] | None:
    """None if the weights are in another format than safetensors."""
    from safetensors import safe_open
    from transformers.utils import cached_file

    def find(name: str) -> str | None:
        try:
            return cached_file(model, name)
        except OSError:
            return None

    if single := find(SINGLE_FILE):
        files = [single]
    elif index := find(INDEX):
        shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
        files = [cached_file(model, shard) for shard in shards]
    else:
        return None
    shapes: dict[str, torch.Size] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            keys = tensors.keys()
            shapes |= {key: torch.Size(tensors.get_slice(key).get_shape()) for key in keys}
    return shapes


def _renamer(expected: Any) -> Callable[[str], tuple[list[str], bool]]:
    """Maps a stored key to the parameters that it loads into, and whether it is split or joined."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    mapping, needed = get_model_conversion_mapping(expected), expected.state_dict()
    renamings = [x for x in mapping if isinstance(x, WeightRenaming)]
    converters = [x for x in mapping if isinstance(x, WeightConverter)]

    def rename(key: str) -> tuple[list[str], bool]:
        prefix = expected.base_model_prefix
        name, source = rename_source_key(key, renamings, converters, prefix, needed)
        if name not in needed and key in needed:
            return [key], False
        if source is None:
            return [name], False
        targets = next(x.target_patterns for x in converters if source in x.source_patterns)
        return [name.replace(targets[0], target) for target in targets], True

    return rename
