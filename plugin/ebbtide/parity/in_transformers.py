"""One parity run in transformers, with Qwen3.5's GDN layers on our op. It needs no GPU."""

import math
import random
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from ebbtide.harness.child import Announce
from ebbtide.harness.expectations import Expectation
from ebbtide.harness.reports import CommandError
from ebbtide.ops.delta import MAX_STEP_TOKENS, fused_delta_step
from ebbtide.parity import models
from ebbtide.parity.records import Job, Run, Sample

BATCH, PROMPT, ANSWER = 16, 32, 256
OP_NAME = "ebbtide::fused_delta_step"


def refuse_options(engine_options: list[str]) -> None:
    if engine_options:
        raise CommandError(
            f"--engine transformers takes no options, got {' '.join(engine_options)}"
        )


def unusable_reason(config: Any) -> str | None:
    if not config.model_type.startswith("qwen3_5"):
        return f"--engine transformers needs a Qwen3.5 model, and this is {config.model_type}"
    return None


class _GdnForward:
    """Replaces a GDN layer's forward. An input of several tokens is a prompt, with new states."""

    def __init__(self, layer: Any, run: Run) -> None:
        self.layer, self.run = layer, run

    def __call__(self, hidden_states: Tensor, **_: object) -> Tensor:
        layer, (batch, length) = self.layer, hidden_states.shape[:2]
        if length > 1:
            shape = (batch, layer.num_v_heads, layer.head_v_dim, layer.head_k_dim)
            self.state = hidden_states.new_zeros(shape, dtype=torch.float32)
            history = layer.conv_kernel_size - 1
            self.conv_state = hidden_states.new_zeros((batch, layer.conv_dim, history))
        pieces = hidden_states.split(MAX_STEP_TOKENS, 1)
        return layer.out_proj(torch.cat([self._step(piece) for piece in pieces], 1))

    def _step(self, hidden: Tensor) -> Tensor:
        layer, flat = self.layer, hidden.flatten(0, 1)
        q, k, v = layer.in_proj_qkv(flat).tensor_split((layer.key_dim, 2 * layer.key_dim), 1)
        q, k = (x.unflatten(1, (-1, layer.head_k_dim)) for x in (q, k))
        v, z = (x.unflatten(1, (-1, layer.head_v_dim)) for x in (v, layer.in_proj_z(flat)))
        out = fused_delta_step(
            *(q, k, v, layer.in_proj_a(flat), layer.in_proj_b(flat), self.state),
            conv_state=self.conv_state,
            conv_weight=layer.conv1d.weight.squeeze(1),
            z=z,
            norm_weight=layer.norm.weight,
            norm_eps=layer.layer_norm_epsilon,
            A_log=layer.A_log,
            dt_bias=layer.dt_bias,
        )
        self.run.kernels[OP_NAME] = self.run.kernels.get(OP_NAME, 0) + 1
        return out.view(*hidden.shape[:2], -1)


@torch.no_grad()
def run(job: Job, announce: Announce) -> Run:
    announce("starting")
    model, result = models.load(job.model, torch.bfloat16), Run()
    if torch.cuda.is_available():
        model.cuda()
    layers = [m for m in model.modules() if type(m).__name__.startswith("Qwen3_5")]
    layers = [layer for layer in layers if hasattr(layer, "in_proj_qkv")]
    for layer in layers if job.selected else ():
        layer.forward = _GdnForward(layer, result)
        result.expectations.append(Expectation("GDN layers", [OP_NAME]))

    announce("sampling")
    rng, generator = random.Random(0), torch.Generator(model.device).manual_seed(0)
    length = min(PROMPT, job.longest_prompt)
    starts = [rng.randint(0, len(job.text) - length) for _ in range(math.ceil(job.tokens / ANSWER))]
    prompts = torch.tensor([job.text[start : start + length] for start in starts])
    for batch in prompts.to(model.device).split(BATCH):
        result.samples += _sample(model, batch, generator)

    announce("perplexity")
    windows = [Sample(window[:1], window[1:], []) for window in job.windows()]
    result.text_logprobs = models.score(model, windows).tolist()

    if job.to_rescore is not None:
        announce("rescoring")
        both = job.to_rescore, result.samples
        result.rescored = [models.score(model, samples).tolist() for samples in both]
    return result


def _sample(model: Any, prompts: Tensor, generator: torch.Generator) -> list[Sample]:
    # The cache's argument has two names across transformers' versions. Positions are passed too,
    # since our layers leave their part of the cache empty and transformers would miscount.
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    tokens, logprobs, newest, cache = [], [], prompts, None
    for end in range(prompts.shape[1], prompts.shape[1] + ANSWER):
        positions = torch.arange(end - newest.shape[1], end).to(newest).expand_as(newest)
        step = model(
            newest, position_ids=positions, use_cache=True, logits_to_keep=1, **{keyword: cache}
        )
        distribution, cache = step.logits[:, -1].float().log_softmax(1), getattr(step, keyword)
        newest = distribution.exp().multinomial(1, generator=generator)
        tokens.append(newest)
        logprobs.append(distribution.gather(1, newest))
    columns = prompts, torch.cat(tokens, 1), torch.cat(logprobs, 1)
    return [Sample(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
