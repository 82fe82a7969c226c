"""Steers a server along texts that were chosen beforehand, and checks its every forward pass.

Rounding could change a sampled token, and with it the rest of a run. So the logits are made to
pick the text's next token, and it is the layers' outputs that are held against the oracle's.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from tiny_model import VOCABULARY
from tiny_oracle import Exact, recompute

from ebbtide.ops.log import MAX_ENTRIES

# Of a token's outputs. The log's entries are float16, and a single lost token costs far more.
TOLERANCE = 1e-2


class WrongOutput(AssertionError):
    pass


@dataclass
class Script:
    text: list[int]  # the prompt, the answer, and tokens for the steps that overrun it
    prompt_length: int
    final_length: int
    exact: Exact
    received: list[int] = field(default_factory=list)
    is_over: bool = False
    reached: int = 0  # the tokens that its state has certainly taken in
    extended_to: int = 0  # where its last extend ended
    is_from_host: bool = False  # whether HiCache loaded its slot for its latest forward


class Scripts(dict):
    """Each request's script, by its ID."""

    def __init__(self, runner):
        self.events, self.worst_error = Counter(), 0.0
        self._runner, self._forward = runner, runner.forward
        self._prefilled = set()  # the prefixes whose last token an extend has computed
        self._owners = {}
        self.loaded_slots = set()  # from the host, for the next forward
        runner.forward = self._checked_forward

    def add(self, rid, text, prompt_length, final_length):
        self[rid] = Script(text, prompt_length, final_length, recompute(self._runner.model, text))

    def _checked_forward(self, batch, *args, **kwargs):
        mode, size = batch.forward_mode, batch.batch_size
        is_extend = mode.is_extend_without_speculative()
        lengths = batch.extend_seq_lens_cpu if is_extend else [len(batch.input_ids) // size] * size
        tokens, positions = batch.input_ids.split(lengths), batch.positions.split(lengths)
        slots = self._runner.req_to_token_pool.get_mamba_indices(batch.req_pool_indices)
        self._count_reuse(batch, slots)
        self._note_loads(batch, slots)
        result = self._forward(batch, *args, **kwargs)
        outputs, chosen = result.logits_output.next_token_logits.split(lengths), []
        for rid, given, places, own in zip(batch.rids, tokens, positions, outputs, strict=True):
            script, start, end = self[rid], int(places[0]), int(places[-1]) + 1
            pairs = zip(given.tolist(), script.text[start:end], strict=True)
            right = int(np.cumprod([a == b for a, b in pairs]).sum())
            assert right >= (1 if mode.is_target_verify() else len(given))
            self._compare(rid, mode, start, own[:right])
            (self._count_extend if is_extend else self._count_step)(script, start, start + right)
            if mode.is_target_verify():
                self.events[f"{right - 1} drafts accepted"] += 1
            script.reached = start + right
            chosen += script.text[end if is_extend else start + 1 : end + 1]
        self.events["mixed batch"] += mode.is_mixed()
        if result.can_run_graph:
            self.events["padded graph"] += self._runner.decode_cuda_graph_runner.bs > size
        elif not is_extend:
            self.events["eager step"] += 1
        logits = F.one_hot(torch.tensor(chosen), VOCABULARY).float()
        result.logits_output.next_token_logits = logits
        return result

    def _compare(self, rid, mode, start, outputs):
        exact = self[rid].exact.outputs[start : start + len(outputs)]
        errors = ((outputs - exact).norm(dim=1) / exact.norm(dim=1)).nan_to_num(torch.inf)
        error, token = float(errors.max()), start + int(errors.argmax())
        self.worst_error = max(self.worst_error, error)
        if error > TOLERANCE:
            raise WrongOutput(
                f"{rid} is off by {error:.2g} at token {token}, in {mode.name} from token {start}"
            )

    def _count_extend(self, script, start, end):
        if start != script.reached or not start:
            self.events["resumed after retraction"] += script.reached > script.prompt_length
            if start:
                kind = "prefilled" if tuple(script.text[:start]) in self._prefilled else "decoded"
                self.events[f"hit on a {kind} state"] += 1
                self.events[f"{kind} state loaded back"] += script.is_from_host
        elif start < script.prompt_length:
            self.events["later chunk"] += 1
        else:
            self.events["extend after a step"] += start > script.extended_to
        self._prefilled.update(tuple(script.text[: n + 1]) for n in range(start, end))
        script.extended_to = end

    def _count_step(self, script, start, end):
        self.events["more steps than a log holds"] += end - script.extended_to > MAX_ENTRIES
        self.events["step past the end"] += start + 1 >= script.final_length

    def _note_loads(self, batch, slots):
        for rid, slot in zip(batch.rids, slots.tolist(), strict=True):
            self[rid].is_from_host = slot in self.loaded_slots
        self.loaded_slots.clear()

    def _count_reuse(self, batch, slots):
        for kind, places in (("row", batch.req_pool_indices), ("slot", slots)):
            for rid, place in zip(batch.rids, places.tolist(), strict=True):
                self.events[f"{kind} reused"] += self._owners.get((kind, place), rid) != rid
                self._owners[kind, place] = rid
