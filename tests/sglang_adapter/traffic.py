"""A seeded client, which sends a scheduler requests, aborts, pauses and flushes at random."""

import random
from array import array
from unittest import mock

import numpy as np
from scripts import Scripts
from sglang.srt.environ import envs
from sglang.srt.managers import io_struct, scheduler
from sglang.srt.sampling.sampling_params import SamplingParams
from tiny_model import VOCABULARY

STOP = 0  # the model's end of text
OVERRUN = 12  # tokens past an answer's end, for the steps that are in flight by then
MOST_OPEN, LONGEST_PROMPT, LONGEST_ANSWER = 6, 90, 45
LEAST_TURNS, MOST_TURNS = 100, 2000  # of the scheduler's loop


class Traffic:
    PAUSES = ("in_place", "retract", "retract")
    FORCES_RETRACTION = True

    def __init__(self, server, seed):
        self.server, self.random = server, random.Random(seed)
        self.scripts = Scripts(server.runner)
        self.events = self.scripts.events
        self._aborted, self._finished = set(), []
        if worker := server.scheduler.draft_worker:
            worker.ngram_corpus.batch_get = self._draft

    def run(self, wanted):
        """Goes on until the `wanted` kinds of event have occurred, and gives each kind's count."""
        self.send(self._polls(wanted))
        return +self.events

    def send(self, polls):
        self.server.serve(polls, self._receive)

    def _polls(self, wanted):
        for turn in range(MOST_TURNS):
            if turn >= LEAST_TURNS and all(self.events[kind] for kind in wanted):
                break
            yield from self._turn()
        for _ in range(MOST_TURNS):
            if self._open():
                yield []
        assert not self._open()
        yield from [[]] * 3  # an idle scheduler checks its pools for leaks

    def _open(self):
        return [rid for rid, script in self.scripts.items() if not script.is_over]

    def _turn(self):
        draw, open_requests = self.random.random(), self._open()
        if not open_requests or (draw < 0.15 and len(open_requests) < MOST_OPEN):
            yield [self._random_request() for _ in range(self.random.choice((1, 1, 1, 2, 4)))]
        elif draw > 0.97:
            self._aborted.add(rid := self.random.choice(open_requests))
            yield [io_struct.AbortReq(rid=rid)]
        elif draw > 0.94 and self.FORCES_RETRACTION:
            with (
                mock.patch.multiple(scheduler, TEST_RETRACT=True, TEST_RETRACT_INTERVAL=1),
                envs.SGLANG_TEST_RETRACT.override(True),
                envs.SGLANG_TEST_RETRACT_INTERVAL.override(1),
            ):
                yield []
        elif draw > 0.925:
            yield from self._pause()
        else:
            yield []

    def _pause(self):
        """SGLang flushes only when nothing runs, as after it has retracted every request."""
        mode = self.random.choice(self.PAUSES)
        yield [io_struct.PauseGenerationReqInput(mode=mode)]
        if mode == "retract" and self.random.random() < 0.7:
            yield [io_struct.FlushCacheReqInput()]
        yield [io_struct.ContinueGenerationReqInput(torch_empty_cache=False)]

    def _tokens(self, count):
        return self.random.choices(range(STOP + 1, VOCABULARY), k=count)

    def _prompt(self):
        """A new text, the next turn of a recent conversation, or a branch off any recent text."""
        draw, shared = self.random.random(), []
        if draw < 0.55 and self._finished:
            shared = self._finished.pop()
        elif draw < 0.8 and self.scripts:
            text = self.random.choice(list(self.scripts.values())[-4:]).text
            shared = text[: self.random.randrange(len(text))]
        if shared and len(shared) < LONGEST_PROMPT:
            return shared + self._tokens(self.random.randint(1, 6))
        return self._tokens(self.random.randint(1, 40))

    def _random_request(self):
        longest = 6 if self.random.random() < 0.25 else LONGEST_ANSWER
        length = self.random.randint(1, longest)
        return self.request(self._prompt(), length, stops=self.random.random() < 0.5)

    def request(self, prompt, length, stops):
        """If its answer `stops` with the end of text, the scheduler can't foresee its length."""
        rid, answer, limit = f"request {len(self.scripts):04}", self._tokens(length), length
        if stops:
            answer[-1], limit = STOP, length + OVERRUN
        text = prompt + answer + self._tokens(OVERRUN)
        self.scripts.add(rid, text, len(prompt), len(prompt) + len(answer))
        sampling = SamplingParams(max_new_tokens=limit, temperature=0)
        sampling.normalize(None)
        unused = ("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
        return io_struct.TokenizedGenerateReqInput(
            **dict.fromkeys(unused),
            rid=rid,
            input_ids=array("q", prompt),
            sampling_params=sampling,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            stream=True,
        )

    def _draft(self, rids, tails, lengths):
        """Chains that follow each text for a random count of tokens, from its last one."""
        size, chains = self.server.scheduler.draft_worker.draft_token_num, []
        for rid, length in zip(rids, lengths, strict=True):
            chain = self.scripts[rid].text[length - 1 :][:size]
            right = self.random.randint(1, size)
            chains += chain[:right] + [(token + 1) % VOCABULARY for token in chain[right:]]
        return np.array(chains), np.tile(np.tri(size, dtype=np.int64).ravel(), len(rids))

    def _receive(self, message):
        if isinstance(message, io_struct.FlushCacheReqOutput):
            self.events["flush"] += message.success
        elif isinstance(message, io_struct.AbortReq):
            self._end(message.rid, "abort")
        elif isinstance(message, io_struct.BatchTokenIDOutput):
            for row, rid in enumerate(message.rids):
                self.scripts[rid].received += io_struct.row_output_ids(message, row)
                if reason := message.finished_reasons[row]:
                    self._end(rid, reason["type"])

    def _end(self, rid, reason):
        script = self.scripts[rid]
        script.is_over = True
        answer = script.text[script.prompt_length : script.final_length]
        if reason == "abort":
            assert rid in self._aborted
            self.events["abort after a step"] += script.reached > script.prompt_length
        else:
            assert script.received == answer
            self.events[f"finish by {reason}"] += 1
        self._finished.append(script.text[: script.prompt_length] + script.received)


class EarlyTraffic(Traffic):
    """Some results are handled before the next launch, as grammars and logit processors ask."""

    def run(self, wanted):
        def is_early(last_batch):
            return last_batch is not None and self.random.random() < 0.4

        self.server.scheduler.should_process_last_batch_early = is_early
        return super().run(wanted)
