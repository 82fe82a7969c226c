"""Lets one process be any rank of a vLLM engine, with process groups that connect to nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch.distributed as distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.distributed import parallel_state

BACKEND = "fake"


class LoneCoordinator(parallel_state.GroupCoordinator):
    """Knows its ranks, but has no communicator or message queue."""

    def __init__(
        self, group_ranks: list[list[int]], local_rank: int, group_name: str, **unused: object
    ) -> None:
        super().__init__(group_ranks, local_rank, BACKEND, False, group_name=group_name)


@contextmanager
def first_rank_of(stage: int, parallel: Any) -> Iterator[None]:
    """`parallel` is the current config's `ParallelConfig`."""
    rank = stage * parallel.world_size // parallel.pipeline_parallel_size
    size = parallel.world_size_across_dp
    distributed.init_process_group(BACKEND, rank=rank, world_size=size, store=FakeStore())
    new_group = distributed.new_group
    with (
        mock.patch.object(distributed, "new_group", lambda ranks, **_: new_group(ranks)),
        mock.patch.object(parallel_state, "GroupCoordinator", LoneCoordinator),
        mock.patch.object(parallel, "enable_elastic_ep", False),  # its groups meet over TCP
    ):
        parallel_state._WORLD = parallel_state.init_world_group(list(range(size)), 0, BACKEND)
        parallel_state._NODE_COUNT = parallel.nnodes
        parallel_state.initialize_model_parallel(
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
        )
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
