"""The requests that parity sends to an engine."""

import pytest
import torch

from ebbtide.harness import expectations
from ebbtide.parity import verdict, workload
from ebbtide.parity.records import Job, Sample


class Server:
    """A token's log-probability tells its place and its value, and a step adds `noise`."""

    def __init__(self, noise):
        self.noise, self.longest = noise, 0

    def sample(self, requests):
        samples = []
        for prompt, length, seed in requests:
            tokens = [(seed + n + self.noise) % 97 for n in range(length)]
            exact = self.score([prompt + tokens])[-length:]
            samples.append(Sample(prompt, tokens, [x + self.noise for x in exact]))
        return samples, 0

    def score(self, texts):
        self.longest = max(self.longest, *map(len, texts))
        return [-100.0 * n - token for text in texts for n, token in enumerate(text) if n]

    def observe(self, work):
        work()
        return expectations.Observation({}, [], [])


def test_stock_rescores_each_sampled_token_of_both_runs():
    sizes, server = ("", list(range(500)), 2000, 100, []), Server(noise=1)
    ours = workload.run(Server(noise=3), Job(*sizes, True), print)
    stock = workload.run(server, job := Job(*sizes, False, ours.samples), print)
    assert not ours.rescored
    assert server.longest < workload.longest_sequence(job)
    for run, scores, noise in zip((ours, stock), stock.rescored, (3, 1), strict=True):
        measured = verdict.figures(run, torch.tensor(scores))
        assert measured["mean_error"] == measured["max_error"] == noise


@pytest.mark.parametrize(("length", "scored"), [(5000, 1089), (250, 198), (100, 99)])
def test_perplexity_windows_cover_the_tokens_asked_for(length, scored):
    windows = Job("", list(range(length)), 1000, 100, [], False).windows()
    assert [token for window in windows for token in window[1:]] == list(range(1, scored + 1))
