"""The arguments of `ebbtide bench` and its subcommands."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from ebbtide_entry import loading
from ebbtide_entry.options import MODEL_HELP, TAKES_ENGINE_OPTIONS, JsonOption, Server

QuickOption = Annotated[bool, typer.Option("--quick", help="Time only shapes with a speed target.")]
OneRankOption = Annotated[bool, typer.Option("--quick", help="Time only the shapes of 8 ranks.")]

app = typer.Typer(subcommand_metavar="[COMMAND]")


class Scenario(StrEnum):
    PLAIN = "plain"
    MTP = "mtp"
    PROMPT = "prompt"
    OFFLOADING = "offloading"
    DECODE_SERVER = "decode-server"


def _run_suite(name: str, quick: bool, as_json: bool) -> None:
    """`name` is a module in `ebbtide.bench.suites`."""
    loading.require(as_json)
    from ebbtide.cli.bench import kernels

    kernels(name, quick, as_json)


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    quick: Annotated[bool, typer.Option("--quick", help="Time only Qwen3.5-9B's layer.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Time the kernels beside every installed peer, after checking all outputs."""
    if command := context.invoked_subcommand:
        if quick or as_json:
            context.fail(f"these options are for the kernels; those of {command} go after its name")
        return
    _run_suite("step", quick, as_json)


@app.command()
def deferred(
    quick: Annotated[bool, typer.Option("--quick", help="Time only the main shapes.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Time the deferred step beside vLLM and its ReplaySSM, with write-backs and commits."""
    _run_suite("deferred", quick, as_json)


@app.command()
def kda(quick: OneRankOption = False, as_json: JsonOption = False) -> None:
    """Time the deferred KDA step beside vLLM's kernels for GLM-5.3-Flash and Kimi-K3."""
    _run_suite("kda", quick, as_json)


@app.command()
def kda_prefill(quick: OneRankOption = False, as_json: JsonOption = False) -> None:
    """Time a prompt's KDA layer beside vLLM's kernels for GLM-5.3-Flash and Kimi-K3."""
    _run_suite("kda_prefill", quick, as_json)


@app.command()
def olmo(quick: QuickOption = False, as_json: JsonOption = False) -> None:
    """Time the deferred step beside vLLM's decode, for OLMo Hybrid's heads."""
    _run_suite("olmo", quick, as_json)


@app.command()
def prefill(quick: QuickOption = False, as_json: JsonOption = False) -> None:
    """Time GDN and KDA prefill beside FlashInfer and vLLM's FlashKDA."""
    _run_suite("prefill", quick, as_json)


@app.command()
def mamba(quick: QuickOption = False, as_json: JsonOption = False) -> None:
    """Time selective_state_update and each of its algorithms beside vLLM's and FlashInfer's."""
    _run_suite("mamba", quick, as_json)


@app.command()
def mamba_deferred(quick: QuickOption = False, as_json: JsonOption = False) -> None:
    """Time the deferred Mamba-2 step beside vLLM and ReplaySSM, with write-backs and commits."""
    _run_suite("mamba_deferred", quick, as_json)


@app.command()
def mamba_prefill(quick: QuickOption = False, as_json: JsonOption = False) -> None:
    """Time Mamba-2's prefill beside vLLM's conv and chunked scan."""
    _run_suite("mamba_prefill", quick, as_json)


@app.command()
def attention(quick: QuickOption = False, as_json: JsonOption = False) -> None:
    """Time FP8 paged attention beside vLLM's FlashAttention-3 and -4, and FlashInfer's XQA."""
    _run_suite("attention", quick, as_json)


@app.command()
def sglang(as_json: JsonOption = False) -> None:
    """Time decode, verify and prefill for GDN, KDA and Mamba-2 beside SGLang's kernels."""
    _run_suite("sglang", False, as_json)


def _size_option(description: str, usual: int, for_prompt: int) -> Any:
    default = f"{usual}, or {for_prompt} for prompt"
    return typer.Option(min=1, help=description, show_default=default)


@app.command(context_settings=TAKES_ENGINE_OPTIONS)
def engine(
    context: typer.Context,
    server: Annotated[
        Server, typer.Option("--engine", case_sensitive=False, help="The engine to time.")
    ] = Server.VLLM,
    model: Annotated[str | None, typer.Option(help=MODEL_HELP)] = None,
    shape: Annotated[
        str | None,
        typer.Option(
            help="A model's shape, with random weights: "
            "qwen3.5-0.8b, qwen3.5-9b, qwen3.5-27b, nemotron-3-nano-4b.",
            show_default="qwen3.5-9b",
        ),
    ] = None,
    scenario: Annotated[
        list[Scenario] | None,
        typer.Option(
            case_sensitive=False, help="It may be repeated.", show_default="plain and mtp"
        ),
    ] = None,
    requests: Annotated[int | None, _size_option("All sent at once.", 128, 1)] = None,
    input_tokens: Annotated[int | None, _size_option("Per request.", 16, 32_000)] = None,
    output_tokens: Annotated[int | None, _size_option("Per request.", 64, 1)] = None,
    repeats: Annotated[int, typer.Option(min=1, help="The median of these counts.")] = 15,
    turns: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Starts of each side, each with its repeats.",
            show_default="1 in vLLM, 2 in SGLang",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Time a whole model with and without ebbtide, and count the requests that fit.

    Other options go to the engine, in every run.
    """
    loading.require(as_json)
    from ebbtide.cli.bench import engine

    sizes = {"requests": requests, "input_tokens": input_tokens, "output_tokens": output_tokens}
    turns = turns or (2 if server is Server.SGLANG else 1)
    engine(context, server.value, model, shape, scenario or [], sizes, repeats, turns, as_json)
