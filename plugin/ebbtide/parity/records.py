"""What an engine is asked to do, and what it hands back."""

from dataclasses import dataclass, field

from ebbtide.harness.promises import Promise

STAGES = 5
SHORTEST_PROMPT = 16


@dataclass(frozen=True)
class Sample:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]  # the engine's, of each token that it sampled


@dataclass(frozen=True)
class Job:
    model: str
    text: list[int]  # tokenised
    tokens: int  # how many to sample, and how many to score for perplexity
    longest_prompt: int
    engine_options: list[str]
    selected: bool
    to_rescore: list[Sample] | None = None  # another run's, where this one is the reference

    def windows(self) -> list[list[int]]:
        """Equal stretches of the text, which hold `tokens` tokens if the text is long enough."""
        size = self.longest_prompt
        starts = range(0, min(self.tokens, len(self.text) - size + 1), size - 1)
        return [self.text[start : start + size] for start in starts]


@dataclass
class Run:
    samples: list[Sample] = field(default_factory=list)
    text_logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0  # of prompts, served from the prefix cache
    kernels: dict[str, int] = field(default_factory=dict)  # launches in a short profiled batch
    promises: list[Promise] = field(default_factory=list)
    # The prefill's log-probabilities for the tokens of `to_rescore`, and for those of `samples`.
    rescored: list[list[float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why ebbtide left a part to the engine
