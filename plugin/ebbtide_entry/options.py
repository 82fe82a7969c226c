"""What the commands' declarations share."""

from enum import StrEnum
from typing import Annotated

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
MODEL_HELP = "A Hugging Face model ID or a folder."
TAKES_ENGINE_OPTIONS = {"allow_extra_args": True, "ignore_unknown_options": True}


class Server(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
