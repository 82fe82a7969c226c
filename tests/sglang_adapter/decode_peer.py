"""A prefill server's client, which also plays its decode server, on SGLang's fake transfer."""

from unittest import mock

from scripts import WrongOutput
from sglang.srt.disaggregation import fake
from sglang.srt.disaggregation.base.conn import KVPoll
from traffic import Traffic

TOLERANCE = 1e-4  # only float32's rounding, since no log is involved


class PrefillTraffic(Traffic):
    FORCES_RETRACTION = False

    def run(self, wanted):
        traffic = self

        class Sender(fake.FakeKVSender):
            """A transfer lasts a few polls, and may read its slot at any of them."""

            slot = None

            def send(self, kv_indices, state_indices=None, **options):
                if state_indices:  # only the last chunk has them
                    super().send(kv_indices, state_indices, **options)
                    self.slot = int(state_indices[0][0])

            def poll(self):
                if self.slot is not None and self.conclude_state is None:
                    traffic._check(self.bootstrap_room, self.slot)
                    if traffic.random.random() < 0.6:
                        return KVPoll.Transferring
                    traffic.events["state sent"] += 1
                return super().poll()

        # SGLang's fake manager has only what a decode server asks of it.
        self.server.scheduler.disagg_prefill_bootstrap_queue.kv_manager.deferred_bootstrap = None
        with mock.patch.object(fake, "FakeKVSender", Sender):
            return super().run(wanted)

    def request(self, prompt, length, stops):
        """A prefill server gives only the first token."""
        request = super().request(prompt, 1, stops=False)
        request.sampling_params.max_new_tokens = length
        request.bootstrap_room = len(self.scripts) - 1
        return request

    def _check(self, room, slot):
        rid, script = list(self.scripts.items())[room]
        cache = self.server.cache
        exact = script.exact.slot_after(script.prompt_length, self.server.runner.model.family)
        for pool, expected in zip((cache.conv[0], cache.temporal), exact, strict=True):
            error = float((pool[:, slot] - expected).norm() / expected.norm())
            if not error <= TOLERANCE:
                raise WrongOutput(f"{rid} is off by {error:.2g} in the slot that is sent")
