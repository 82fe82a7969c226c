"""Pays for the log out of the memory that SGLang divides between its states and its KV cache.

SGLang sizes its pools before it builds any backend, so the log is foreseen from the loaded model.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch

from ebbtide.engines.common.layers import GDN, KDA, RecurrentLayer
from ebbtide.engines.common.rules import first_reason
from ebbtide.engines.common.settings import Settings
from ebbtide.engines.common.table import DEFERRAL_PART, Part
from ebbtide.engines.sglang import api
from ebbtide.engines.sglang.layers import delta_choice, mamba_step
from ebbtide.engines.sglang.selection import current_settings
from ebbtide.engines.sglang.state_log import deferral
from ebbtide.ops.library import unsupported_device_reason

HAS_NO_SNAPSHOTS = "ebbtide_has_no_snapshots"  # the attribute of a runner whose verify needs a log


def wrap_init_configurator(
    stock: Callable[..., None], runner: api.ModelRunner, *args: object, **kwargs: object
) -> None:
    stock(runner, *args, **kwargs)
    configurator, settings = runner.kv_cache_configurator, current_settings()
    if not settings or runner.is_draft_worker or not configurator.mambaish_config:
        return
    states = configurator.mambaish_config.mamba2_cache_params
    if not (layers := _logged_layers(runner, states, settings)):
        return
    row_bytes = _row_bytes(layers, states, settings)
    if deferral.verify_tokens():
        configurator.__class__ = _configurator_for(row_bytes)
        configurator.allocate_intermediate_ssm = False
        setattr(runner, HAS_NO_SNAPSHOTS, True)
    else:  # SGLang has a row for each request that its slots allow.
        slots_for_a_request = configurator._calculate_mamba_ratio()
        configurator.extra_mamba_cache_bytes_per_req += math.ceil(row_bytes / slots_for_a_request)


def require_log(runner: api.ModelRunner, parts: Iterable[Part]) -> None:
    """Once the snapshots' memory is given away, SGLang's own verify can't run."""
    fallback_reason = first_reason(x.fallback_reason for x in parts if x.name == DEFERRAL_PART)
    if fallback_reason and HAS_NO_SNAPSHOTS in vars(runner):
        raise RuntimeError(
            f"ebbtide: the cache was sized for a log, which can't serve: {fallback_reason}. "
            """Start with EBBTIDE_SETTINGS='{"deferred_state": false}'"""
        )


def _logged_layers(
    runner: api.ModelRunner, states: api.Mamba2CacheParams, settings: Settings
) -> list[RecurrentLayer]:
    """Empty if the server will have no log."""
    device = torch.device(runner.device)
    if unsupported_device_reason(device):
        return []
    if api.get_parallel().tp_size > 1:
        # All ranks must size their pools alike, so no GPU's own self-check may count here.
        device = torch.device("cpu")
    with runner.model_context():
        layers = mamba_step.loggable_layers(runner, settings, device)
        family = KDA if states.is_kda else GDN
        layers = layers or delta_choice.loggable_layers(runner, settings, device, family)
    pool = len(states.layers), len(states.shape.conv)
    return [] if not layers or deferral.fallback_reason(runner, layers, settings, *pool) else layers


def _row_bytes(
    layers: list[RecurrentLayer], states: api.Mamba2CacheParams, settings: Settings
) -> int:
    """What a running request has beside its slots: its log, and a conv history for each draft."""
    history = math.prod(states.shape.conv[0]) * states.dtype.conv.itemsize
    log = deferral.allocate(layers[0], settings, layers=len(layers), rows=1, device="meta")
    return log.nbytes + len(layers) * deferral.verify_tokens() * history


def _configurator_for(row_bytes: int) -> type[api.KVCacheConfigurator]:
    """Sizes the pools as SGLang does for GDN's own verify, which has no snapshots either.

    What they would take goes to slots until those no longer limit the running requests, and the
    rest to the KV cache.
    """

    class LoggedConfigurator(api.KVCacheConfigurator):
        __slots__ = ()

        def _linear_lossless_verify_enabled(self) -> bool:
            return True

        def _spec_intermediate_bytes(self, rows: int, *snapshot_sizes: object) -> int:
            return rows * row_bytes

        def _handle_max_mamba_cache(self, gibibytes: float) -> float:
            # A decode server also has rows for the states in transit, which SGLang doesn't count.
            gibibytes -= self._req_pool_pre_alloc_size() * row_bytes / 2**30
            self.allocate_intermediate_ssm = True  # or SGLang would charge a verify nothing
            try:
                return super()._handle_max_mamba_cache(gibibytes)
            finally:
                self.allocate_intermediate_ssm = False

    return LoggedConfigurator
