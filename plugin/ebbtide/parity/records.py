"""The input and the result of one engine's run, which pass between processes."""

from dataclasses import dataclass, field

from ebbtide.harness.expectations import Expectation

STAGES_PER_RUN = 4  # A run announces at most this many stages, apart from rescoring.
SHORTEST_PROMPT = 16


@dataclass(frozen=True)
class Sample:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]  # of `tokens`, as the engine reported them while sampling


@dataclass(frozen=True)
class Job:
    model: str
    text: list[int]  # tokenised
    tokens: int  # how many to sample, and how many to score for perplexity
    longest_prompt: int
    engine_options: list[str]
    selected: bool  # whether the engine runs with ebbtide
    to_rescore: list[Sample] | None = None  # ebbtide's samples, when stock is the reference

    def windows(self) -> list[list[int]]:
        """Splits the text for perplexity. Windows overlap by one, as a first token has no score."""
        size = self.longest_prompt
        starts = range(0, min(self.tokens, len(self.text) - size + 1), size - 1)
        return [self.text[start : start + size] for start in starts]


@dataclass
class Run:
    samples: list[Sample] = field(default_factory=list)
    text_logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0  # of prompts, served from the prefix cache
    kernels: dict[str, int] = field(default_factory=dict)  # launches in a short profiled batch
    expectations: list[Expectation] = field(default_factory=list)
    # The prefill's log-probabilities for the tokens of `to_rescore`, and for those of `samples`.
    rescored: list[list[float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why ebbtide left a part to the engine
