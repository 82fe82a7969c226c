"""Declares the `ebbtide` command's arguments. A command imports `ebbtide.cli` only as it runs."""

from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from ebbtide_entry import bench, loading
from ebbtide_entry.options import MODEL_HELP, TAKES_ENGINE_OPTIONS, JsonOption, Server

DEFAULT_MODEL = "Qwen/Qwen3.5-0.8B"
SHORTEST_PROMPT = 16

app = typer.Typer(
    help="Check and measure ebbtide on this machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's help shows a switch as if it took a value
    context_settings={"max_content_width": 100},
)
app.add_typer(bench.app, name="bench")


class Engine(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
    TRANSFORMERS = "transformers"


class Against(StrEnum):
    AUTO = "auto"
    FP32 = "fp32"
    STOCK = "stock"


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ebbtide {metadata.version('ebbtide')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


@app.command(context_settings=TAKES_ENGINE_OPTIONS)
def doctor(
    context: typer.Context,
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Run only the checks that need no GPU.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(help=f"{MODEL_HELP} Only its config is read.")
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(
            help="For --model: a card, such as H100, or a compute capability, such as 9.0.",
            show_default="this machine's",
        ),
    ] = None,
    engine: Annotated[
        Server | None,
        typer.Option(case_sensitive=False, help="For --model.", show_default="vllm"),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check the GPU, the build, the engine and each kernel.

    With --model, print that model's start-up table instead. Other options then go to the engine.
    """
    if model is None:
        loading.require_for_doctor(as_json)
    else:
        loading.require(as_json)
    from ebbtide.cli.doctor import doctor

    doctor(context, model, gpu, engine, cpu, as_json)


@app.command(context_settings=TAKES_ENGINE_OPTIONS)
def parity(
    context: typer.Context,
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = DEFAULT_MODEL,
    text: Annotated[
        Path | None, typer.Option(help="A text file. By default, Python's help topics.")
    ] = None,
    engine: Annotated[
        Engine, typer.Option(case_sensitive=False, help="transformers runs Qwen3.5 without a GPU.")
    ] = Engine.VLLM,
    against: Annotated[
        Against,
        typer.Option(
            case_sensitive=False,
            help="What rescores the sampled tokens: transformers in fp32, or the stock engine's "
            "prefill. auto takes fp32 if it fits in memory.",
        ),
    ] = Against.AUTO,
    reference: Annotated[
        str | None, typer.Option(help="For fp32: the original of a quantised checkpoint.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, help="How many tokens to sample.")] = 40_000,
    longest_prompt: Annotated[int, typer.Option(min=SHORTEST_PROMPT, help="In tokens.")] = 1200,
    as_json: JsonOption = False,
) -> None:
    """Compare a model in an engine, with and without ebbtide.

    Other options go to the engine, in both runs.
    """
    loading.require(as_json)
    from ebbtide.cli.parity import parity
    from ebbtide.parity.comparison import Options

    options = Options(model, text, engine.value, against.value, reference, tokens, longest_prompt)
    parity(context, options, as_json)
