"""The releases of vLLM that we support, and what differs between them."""

from typing import NamedTuple

from ebbtide.engines.common.engine import Engine
from ebbtide.engines.vllm import api


class Release(NamedTuple):
    planner: str  # the function with which the engine core plans the cache
    verified_drafts: str  # the config's count of drafts that the target model has room for
    replayssm_verifies_gdn: bool

    def names(self) -> list[str]:
        return [
            f"vllm.v1.engine.core:{self.planner}",
            f"vllm.config.vllm:VllmConfig.{self.verified_drafts}",
        ]


RELEASES = {  # oldest first
    "0.35": Release("get_kv_cache_configs", "num_speculative_tokens", replayssm_verifies_gdn=False),
    "0.36": Release(
        "plan_kv_cache", "num_spec_tokens_for_verification", replayssm_verifies_gdn=True
    ),
}


def release_of(version: str) -> Release:
    """An untested version is taken to be like the newest."""
    minor = ".".join(version.split(".")[:2])
    return RELEASES.get(minor, list(RELEASES.values())[-1])


VLLM = Engine(
    "vLLM",
    "vllm",
    supported=">=0.35,<0.37",
    tested=("0.35.0", "0.36.0"),
    names=lambda version: api.NAMES + release_of(version).names(),
    behaviours=api.BEHAVIOURS,
)


def installed() -> Release:
    return release_of(VLLM.version())


def verified_drafts(config: "api.VllmConfig") -> int:
    return int(getattr(config, installed().verified_drafts))
