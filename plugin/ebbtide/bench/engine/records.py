"""What each engine is asked to do, and what it hands back."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from ebbtide.engines.vllm import versions
from ebbtide.harness.probe import Profile

DRAFTS = 3
CAPACITY_TOKENS = 1000  # A cache's capacity is counted in requests of this length.
UNTIMED_STAGES = 3  # start-up, warm-up and the profiled repeat


class Contender(StrEnum):
    EBBTIDE = "ebbtide"
    VLLM = "vLLM"
    SGLANG = "SGLang"
    REPLAYSSM = "ReplaySSM"


STOCK = {"vllm": Contender.VLLM, "sglang": Contender.SGLANG}  # by the engine's package
# The tokens that a step keeps, since random weights would reject all drafts. SGLang draws once for
# a whole batch, so only a whole number gives every contender the same steps.
SYNTHETIC_ACCEPTANCE = {Contender.VLLM: 2.8, Contender.SGLANG: 3}
MTP = {"method": "mtp", "num_speculative_tokens": DRAFTS}
SYNTHETIC_MTP = MTP | {
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_length": SYNTHETIC_ACCEPTANCE[Contender.VLLM],
}


class Scenario(StrEnum):
    PLAIN = "plain"
    MTP = "mtp"
    PROMPT = "prompt"  # One long prompt, with the FP8 cache.
    OFFLOADING = "offloading"
    DECODE_SERVER = "decode-server"


# These scenarios are MTP with a KV connector. The second fills states as a prefill server would.
CONNECTORS: dict[Scenario, tuple[str, dict[str, int]]] = {
    Scenario.OFFLOADING: ("OffloadingConnector", {"cpu_bytes_to_use": 8 << 30}),
    Scenario.DECODE_SERVER: ("DecodeBenchConnector", {"startup_fill": True}),
}


def with_baselines(named: set[Scenario]) -> list[Scenario]:
    """A connector's scenario brings MTP with it, to show what the connector costs."""
    wanted = named or {Scenario.PLAIN, Scenario.MTP}
    if not wanted.isdisjoint(CONNECTORS):
        wanted = wanted | {Scenario.MTP}
    return [scenario for scenario in Scenario if scenario in wanted]


def is_mamba(model_type: str) -> bool:
    return model_type.startswith("nemotron_h")


def contenders(
    scenario: Scenario, model_type: str, stock: Contender = Contender.VLLM
) -> list[Contender]:
    if scenario in (Scenario.PROMPT, *CONNECTORS):
        has_replayssm = False
    elif stock is Contender.SGLANG:
        has_replayssm = scenario is Scenario.MTP or not is_mamba(model_type)
    else:
        verifies = is_mamba(model_type) or versions.installed().replayssm_verifies_gdn
        has_replayssm = scenario is Scenario.PLAIN or verifies
    return [Contender.EBBTIDE, stock, *[Contender.REPLAYSSM] * has_replayssm]


@dataclass(frozen=True)
class Workload:
    requests: int = 128
    input_tokens: int = 16
    output_tokens: int = 64

    @classmethod
    def standard(cls, scenario: Scenario | None) -> "Workload":
        return cls(1, 32_000, 1) if scenario is Scenario.PROMPT else cls()

    @property
    def length(self) -> int:
        return self.input_tokens + self.output_tokens


class Figure(StrEnum):
    """Each value is the figure's key in a run's report."""

    SPEED = "tokens_per_second"
    ONE_REQUEST = "one_request_tokens_per_second"
    PROMPTS = "prompt_tokens_per_second"
    HOST = "host_microseconds"  # for a step
    GPU = "gpu_microseconds"
    ONE_REQUEST_HOST = "one_request_host_microseconds"
    ONE_REQUEST_GPU = "one_request_gpu_microseconds"
    CAPACITY = "requests_that_fit"


# The key of each repeat's seconds in a run's report, by the figure of their workload.
SECONDS = {
    Figure.SPEED: "seconds",
    Figure.ONE_REQUEST: "one_request_seconds",
    Figure.PROMPTS: "prompt_seconds",
}
# The figures for a step's host and GPU time, by the figure of their workload. Less is better.
STEP_FIGURES = {
    Figure.SPEED: (Figure.HOST, Figure.GPU),
    Figure.ONE_REQUEST: (Figure.ONE_REQUEST_HOST, Figure.ONE_REQUEST_GPU),
}
PROMPTS = Workload(requests=16, input_tokens=960, output_tokens=1)  # Each fits CAPACITY_TOKENS.


@dataclass(frozen=True)
class Job:
    model: str
    text: list[int] | None  # Prompts are cut from these tokens. It is None with random weights.
    workload: Workload
    repeats: int
    engine_options: list[str]
    scenario: Scenario
    contender: Contender
    tuned_settings: str | None = None  # A folder of launch settings for vLLM's kernels.
    tuned_batches: tuple[int, ...] = ()  # The batch sizes to tune for, beside the workload's.
    stock: Contender = Contender.VLLM  # the engine that runs it
    is_mamba: bool = False
    same_prompts: bool = False  # In vLLM's `batch_timer`, each batch draws the same, and may hit.

    @property
    def random_weights(self) -> bool:
        return self.text is None

    @property
    def has_drafts(self) -> bool:
        return self.scenario in (Scenario.MTP, *CONNECTORS)

    @property
    def workloads(self) -> dict[Figure, Workload]:
        """One request and prompts gain little from us, and are timed to catch a slowdown."""
        if self.scenario in (Scenario.PROMPT, *CONNECTORS):
            return {Figure.SPEED: self.workload}
        alone = replace(self.workload, requests=1)
        return {Figure.SPEED: self.workload, Figure.ONE_REQUEST: alone, Figure.PROMPTS: PROMPTS}

    def counted_tokens(self, figure: Figure) -> int:
        load = self.workloads[figure]
        counts_input = self.scenario is Scenario.PROMPT or figure is Figure.PROMPTS
        return load.requests * (load.input_tokens if counts_input else load.output_tokens)


@dataclass(frozen=True)
class Run:
    startup_seconds: float
    seconds: dict[Figure, list[float]]  # Each repeat's time.
    step_microseconds: dict[Figure, float]
    requests_that_fit: float
    cache_blocks: int
    block_tokens: int
    profile: Profile
    notes: list[str]  # Why ebbtide left each part to the engine, where it did.

    @staticmethod
    def pooled(turns: Sequence["Run"]) -> "Run":
        """The repeats of all of a contender's turns, with the last turn's cache and profile."""
        last = turns[-1]
        return replace(
            last,
            seconds={x: [s for turn in turns for s in turn.seconds[x]] for x in last.seconds},
            step_microseconds={
                x: statistics.median(turn.step_microseconds[x] for turn in turns)
                for x in last.step_microseconds
            },
        )
