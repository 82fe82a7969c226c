"""Spares vLLM's scheduler its visits to every cache group while a request decodes inside a block.

A hybrid model has several groups, so those visits take most of the scheduler's time. They change
nothing until the request nears the end of a block. docs/design/adapters.md has the argument.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from ebbtide.engines.vllm import api
from ebbtide.engines.vllm.api import FullAttentionManager, KVCacheManager, MambaManager

NO_TOKENS = range(0)


class SkippingCacheManager(KVCacheManager):
    # For each request, the counts of tokens at which vLLM's manager would do nothing.
    _quiet: WeakKeyDictionary[api.Request, range]
    _block_sizes: set[int]

    @classmethod
    def adopt(cls, manager: KVCacheManager) -> None:
        """Other kinds of group, such as a sliding window's, also free blocks between their ends."""
        groups = manager.coordinator.single_type_managers
        kinds = {type(group) for group in groups}
        if type(manager) is KVCacheManager and kinds <= {FullAttentionManager, MambaManager}:
            manager.__class__ = cls  # in place, since the scheduler has shared the object
            assert isinstance(manager, cls)
            manager._quiet = WeakKeyDictionary()
            manager._block_sizes = {group.block_size for group in groups}

    def allocate_slots(
        self,
        request: api.Request,
        num_new_tokens: int,
        *args: object,
        num_lookahead_tokens: int = 0,
        **kwargs: object,
    ) -> api.KVCacheBlocks | None:
        is_running = not (args or kwargs)  # An admission, even after a preemption, has more.
        settled = request.num_computed_tokens - request.num_in_flight_tokens
        furthest = request.num_computed_tokens + num_new_tokens + num_lookahead_tokens
        quiet = self._quiet.get(request, NO_TOKENS)
        if is_running and settled in quiet and furthest in quiet:
            return self.empty_kv_cache_blocks

        blocks = super().allocate_slots(
            request, num_new_tokens, *args, num_lookahead_tokens=num_lookahead_tokens, **kwargs
        )
        quiet = NO_TOKENS
        if is_running and blocks is self.empty_kv_cache_blocks:
            quiet = self._rest_of_block(request, settled)
        self._quiet[request] = quiet if furthest in quiet else NO_TOKENS
        return blocks

    def cache_blocks(self, request: api.Request, num_computed_tokens: int) -> None:
        if num_computed_tokens not in self._quiet.get(request, NO_TOKENS):
            super().cache_blocks(request, num_computed_tokens)

    def _rest_of_block(self, request: api.Request, settled: int) -> range:
        """Empty unless the prefill is over, and all earlier blocks have had their hashes."""
        if settled < max(request.num_prompt_tokens + 1, request.num_tokens - 1):
            return NO_TOKENS
        if any(
            settled % size <= self.block_pool.num_hash_lookahead_tokens
            for size in self._block_sizes
        ):
            return NO_TOKENS
        return range(settled, min(settled - settled % size + size for size in self._block_sizes))
