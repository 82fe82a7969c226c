"""The GPU that a preview is for, and which of the build's code would run on it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ebbtide.harness.reports import CommandError


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    gibibytes: float  # vLLM's default batch sizes depend on it
    multiprocessors: int

    @property
    def version(self) -> str:
        return "{}.{}".format(*self.capability)


class Code(NamedTuple):
    """What the extension reports of the code that a GPU loads."""

    compute: int  # 90 for sm_90a, and 0 if the build has none for the GPU
    has_warpgroup_mma: bool


# The first card of each compute capability stands for that capability.
CARDS = (
    Card("A100", (8, 0), 80, 108),
    Card("A10", (8, 6), 22, 72),
    Card("A40", (8, 6), 45, 84),
    Card("L40S", (8, 9), 45, 142),
    Card("L4", (8, 9), 22, 58),
    Card("RTX 4090", (8, 9), 24, 128),
    Card("H100", (9, 0), 79, 132),
    Card("H200", (9, 0), 140, 132),
    Card("H20", (9, 0), 95, 78),
    Card("GH200", (9, 0), 95, 132),
    Card("B200", (10, 0), 178, 148),
    Card("GB200", (10, 0), 185, 152),
    Card("B300", (10, 3), 268, 148),
    Card("GB300", (10, 3), 277, 152),
    Card("RTX PRO 6000", (12, 0), 95, 188),
    Card("RTX 5090", (12, 0), 32, 170),
    Card("GB10", (12, 1), 120, 48),
    Card("DGX Spark", (12, 1), 120, 48),
)


def named(text: str) -> Card:
    """Takes a card's name, with or without the words that nvidia-smi adds, or a capability."""
    if match := re.fullmatch(r"(\d{1,2})\.(\d)[af]?", text.strip().lower()):
        return _of_capability((int(match[1]), int(match[2])))
    for card in CARDS:
        words = r"[\W_]*".join(card.name.split())
        if re.search(rf"(?<![^\W_]){words}(?![^\W_])", text, re.IGNORECASE):
            return card
    raise CommandError(
        f"--gpu {text!r} is unknown; give a compute capability, such as 9.0, or one of "
        + ", ".join(card.name for card in CARDS)
    )


def _of_capability(capability: tuple[int, int]) -> Card:
    older = [card for card in CARDS if card.capability <= capability]
    if not older:
        raise CommandError("ebbtide needs a GPU of compute capability 8.0 or newer")
    return max(older, key=lambda card: card.capability)._replace(name="GPU", capability=capability)


def installed() -> Card:
    """This machine's first visible GPU."""
    remedy = "name the card, as in --gpu H100"
    if not torch.cuda.is_available():
        raise CommandError(f"no GPU was found; {remedy}")
    try:
        gpu = torch.cuda.get_device_properties(0)
    except (RuntimeError, AssertionError) as error:
        raise CommandError(f"the GPU can't be opened: {error}; {remedy}") from None
    memory = gpu.total_memory / 2**30
    return Card(gpu.name, (gpu.major, gpu.minor), memory, gpu.multi_processor_count)


def code_for(card: Card, targets: Iterable[str]) -> Code:
    """As the driver chooses among nvcc's targets: the newest binary that fits, or else PTX."""
    major, minor = card.capability
    own, fitting = 10 * major + minor, []
    for target in targets:
        kind, _, version = target.partition("_")
        compute, is_binary = int(version.rstrip("af")), kind == "sm"
        if version.endswith("a"):
            fits = compute == own
        elif is_binary or version.endswith("f"):
            fits = compute <= own and compute // 10 == major
        else:
            fits = compute <= own
        if fits:
            fitting.append((is_binary, Code(compute, version == "90a")))
    return max(fitting)[1] if fitting else Code(0, False)
