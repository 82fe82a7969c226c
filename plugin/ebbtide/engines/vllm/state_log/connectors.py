"""Which KV connectors read only the pages that deferred writes keep exact.

Those pages are the blocks that have ended, and the live page of a request that has run nothing but
its prompt.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ebbtide.engines.vllm import api, versions
from ebbtide.engines.vllm.selection import settings_of

# These hand a prompt's live page to a decode server.
NIXL = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
MOONCAKE = ("MooncakeConnector", "MooncakePullConnector")
# These store blocks that have ended, and prompts' last pages.
STORES = (
    *("OffloadingConnector", "SimpleCPUOffloadConnector"),
    *("MooncakeStoreConnector", "LMCacheMPConnector"),
)
BENCHMARKS = ("DecodeBenchConnector", "PrefillBenchConnector")  # which read nothing
# With a module's path, a known name may be anyone's class. This one is what vLLM loads by default.
KNOWN_MODULES = {"LMCacheMPConnector": "lmcache.integration.vllm.lmcache_mp_connector"}


class Connector(NamedTuple):
    name: object
    module: object
    role: object
    options: Mapping[str, object]


def fallback_reason(config: api.VllmConfig) -> str | None:
    for connector in _connectors(config):
        if problem := _problem(connector, config):
            return f"the KV connector {connector.name} {problem}"
    return None


def needs_draft_blocks(config: api.VllmConfig) -> bool:
    """Mooncake pairs two servers' blocks by position, so ours must have those that stock has."""
    has_mooncake = any(connector.name in MOONCAKE for connector in _connectors(config))
    return has_mooncake and versions.verified_drafts(config) > 0


def wrap_add_request(
    stock: Callable[..., None], scheduler: api.Scheduler, request: api.Request
) -> None:
    """Ends a request that is handed to a decode server at its first token, while its page is exact.

    vLLM does the same for all but a few, such as those with prompt log-probabilities.
    """
    config = scheduler.vllm_config
    if (request.kv_transfer_params or {}).get("do_remote_decode") and scheduler.has_mamba_layers:
        settings = settings_of(config)
        hands_over = any(x.name in NIXL + MOONCAKE for x in _connectors(config))
        if settings and settings.deferred_state and hands_over and not fallback_reason(config):
            request.max_tokens = 1
    stock(scheduler, request)


def _problem(connector: Connector, config: api.VllmConfig) -> str | None:
    name, module, role, options = connector
    if name not in NIXL + MOONCAKE + STORES + BENCHMARKS:
        return "is unknown, and may read live states"
    if module and module != KNOWN_MODULES.get(str(name)):
        return f"from {module} is unknown, and may read live states"
    if name in NIXL and options.get("bidirectional_kv_xfer"):
        return "reads live states with bidirectional_kv_xfer"
    if name in MOONCAKE and options.get("transfer_mode") == "layerwise" and role != "kv_consumer":
        return "sends layerwise, before a step is committed"
    has_stages = config.parallel_config.pipeline_parallel_size > 1
    if name in STORES and has_stages and versions.verified_drafts(config):
        return "may store a block before every pipeline stage knows the accepted drafts"
    return None


def _connectors(config: api.VllmConfig) -> Iterator[Connector]:
    if transfer := config.kv_transfer_config:
        name, module = transfer.kv_connector, transfer.kv_connector_module_path
        yield from _leaves(
            Connector(name, module, transfer.kv_role, transfer.kv_connector_extra_config)
        )


def _leaves(connector: Connector) -> Iterator[Connector]:
    """A MultiConnector's children are plain dicts, which inherit nothing from it."""
    children = connector.options.get("connectors")
    if connector.name == "MultiConnector" and not connector.module and isinstance(children, list):
        for child in children:
            name, module = child.get("kv_connector"), child.get("kv_connector_module_path")
            options = child.get("kv_connector_extra_config") or {}
            yield from _leaves(Connector(name, module, child.get("kv_role"), options))
    elif connector.name is not None:
        yield connector
