"""A decode server's client, which also plays its prefill server, on SGLang's fake transfer."""

from unittest import mock

from sglang.srt.disaggregation import decode, fake
from sglang.srt.mem_cache.memory_pool import MambaPool
from traffic import Traffic


class DecodeTraffic(Traffic):
    PAUSES = ("in_place",)  # after a pause that retracts, SGLang would call the prefill server

    def run(self, wanted):
        traffic, load = self, MambaPool.load_cpu_copy

        class Receiver(fake.FakeKVReceiver):
            def __init__(self, mgr, bootstrap_addr, bootstrap_room):
                super().__init__(mgr, bootstrap_addr, bootstrap_room)
                self.script = list(traffic.scripts.values())[bootstrap_room]

            def send_metadata(self, kv_indices, aux_index, state_indices, **options):
                super().send_metadata(kv_indices, aux_index, state_indices, **options)
                traffic._deliver(self.script, int(state_indices[0][0]))

        def restore(*args):
            self.events["backup restored"] += 1
            load(*args)

        def first_token(request):
            return self.scripts[request.rid].text[len(request.origin_input_ids)]

        with (
            mock.patch.object(decode, "_bootstrap_addr", return_value=None),
            mock.patch.object(fake, "FakeKVReceiver", Receiver),
            mock.patch.object(decode, "_generate_fake_prefill_handoff_output_id", first_token),
            mock.patch.object(MambaPool, "load_cpu_copy", restore),
        ):
            return super().run(wanted)

    def request(self, *args, **kwargs):
        request = super().request(*args, **kwargs)
        request.bootstrap_room = len(self.scripts) - 1
        return request

    def _deliver(self, script, slot):
        """Writes to the pool's memory, as a transfer does, with no call that a hook could see."""
        cache, length = self.server.cache, script.prompt_length
        exact = script.exact.slot_after(length, self.server.runner.model.family)
        cache.conv[0][:, slot], cache.temporal[:, slot] = exact
        script.reached = script.extended_to = length


class UnforcedDecodeTraffic(DecodeTraffic):
    """Only a full pool retracts its requests."""

    FORCES_RETRACTION = False
