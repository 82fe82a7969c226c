"""What each engine is asked to do, and what it hands back."""

from dataclasses import dataclass
from enum import StrEnum

from ebbtide.cli.probe import Profile

DRAFTS = 3
SYNTHETIC_ACCEPTANCE = 2.8  # tokens a step; random weights would have every draft rejected
CAPACITY_TOKENS = 1000  # the length of the requests in which a cache is measured
UNTIMED_STAGES = 3  # start-up, warm-up and the profiled repeat
MTP = {"method": "mtp", "num_speculative_tokens": DRAFTS}
SYNTHETIC_MTP = MTP | {
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_length": SYNTHETIC_ACCEPTANCE,
}


class Scenario(StrEnum):
    PLAIN = "plain"
    MTP = "mtp"
    PROMPT = "prompt"  # a long one, with the FP8 cache


class Contender(StrEnum):
    EBBTIDE = "ebbtide"
    VLLM = "vLLM"
    REPLAYSSM = "ReplaySSM"


def contenders(scenario: Scenario, model_type: str) -> list[Contender]:
    """vLLM's ReplaySSM takes speculation for Nemotron-H's Mamba-2 layers, but not for GDN."""
    refused = scenario is Scenario.MTP and not model_type.startswith("nemotron_h")
    if refused or scenario is Scenario.PROMPT:
        return [Contender.EBBTIDE, Contender.VLLM]
    return list(Contender)


@dataclass(frozen=True)
class Workload:
    requests: int = 128
    input_tokens: int = 16
    output_tokens: int = 64

    @classmethod
    def standard(cls, scenario: Scenario | None) -> "Workload":
        return cls(1, 32_000, 1) if scenario is Scenario.PROMPT else cls()

    def counted_tokens(self, scenario: Scenario) -> int:
        each = self.input_tokens if scenario is Scenario.PROMPT else self.output_tokens
        return self.requests * each


@dataclass(frozen=True)
class Job:
    model: str
    text: list[int] | None  # tokenised, to draw prompts from; None with random weights
    workload: Workload
    repeats: int
    engine_options: list[str]
    scenario: Scenario
    contender: Contender
    tuned_settings: str | None = None  # a folder of launch settings for vLLM's kernels
    tuned_batches: tuple[int, ...] = ()  # that they cover, beside the workload's

    @property
    def random_weights(self) -> bool:
        return self.text is None


@dataclass(frozen=True)
class Run:
    startup_seconds: float
    seconds: list[float]  # of each timed repeat
    requests_that_fit: float
    cache_blocks: int
    block_tokens: int
    profile: Profile
    notes: list[str]  # why ebbtide left a part to the engine
