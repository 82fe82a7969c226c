"""A client of a server with HiCache, which also decides when each load from the host lands."""

from functools import partial
from unittest import mock

from cpu_transfers import load_states
from sglang.srt.managers.cache_controller import LayerLoadingEvent
from sglang.srt.mem_cache.pool_host import mamba
from traffic import Traffic


class HostTraffic(Traffic):
    """A load has its own stream. So it may land at once, or only when its layer waits for it."""

    def __init__(self, server, seed):
        super().__init__(server, seed)
        self._late = []

    def send(self, polls):
        with (
            mock.patch.object(mamba, "transfer_kv_mamba_pf_lf", self._load),
            mock.patch.object(LayerLoadingEvent, "wait", self._wait),
        ):
            super().send(polls)

    def _load(self, **copy):
        self.scripts.loaded_slots.update(copy["dst_indices"].tolist())
        land = partial(load_states, **copy)
        if self.random.random() < 0.5:
            self._late.append((copy["layer_id"], land))
        else:
            land()

    def _wait(self, layer):
        while self._late and self._late[0][0] <= layer:
            self._late.pop(0)[1]()

    def _prompt(self):
        """Often returns to an old conversation, whose state has had time to leave the device."""
        if self._finished and self.random.random() < 0.7:
            self._finished.append(self._finished.pop(0))
        return super()._prompt()
