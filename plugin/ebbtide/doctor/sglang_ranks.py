"""Lets one process be any rank of an SGLang server, with process groups that connect to nothing."""

from typing import Any
from unittest import mock

import torch.distributed as distributed
from sglang.srt import runtime_context
from sglang.srt.distributed import bootstrap, parallel_state
from torch.testing._internal.distributed.fake_pg import FakeStore

from ebbtide.doctor.stand_in_gpu import set_answers

BACKEND = "fake"


class LoneCoordinator(parallel_state.GroupCoordinator):
    """Knows its ranks, but has no communicator or message queue."""

    def __init__(self, **options: object) -> None:
        super().__init__(**options | {name: False for name in options if name.startswith("use_")})


def become_first_rank_of(stage: int, arguments: Any) -> None:
    """Takes a scheduler's role, which attaches the adapter's patches. It lasts for the process."""
    rank = runtime_context.spawn_world_rank(arguments, tp_rank=0, pp_rank=stage)
    ranks = runtime_context.SpawnRanks(world_rank=rank, dp_rank=0, gpu_id=0)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    parallel = runtime_context.get_parallel()
    size = parallel.tp_size * parallel.pp_size
    distributed.init_process_group(BACKEND, rank=rank, world_size=size, store=FakeStore())
    set_answers(parallel_state, in_the_same_node_as=[True])  # or NVML is asked about the links
    new_group = distributed.new_group
    with (
        mock.patch.object(distributed, "new_group", lambda ranks, **_: new_group(ranks)),
        mock.patch.object(parallel_state, "GroupCoordinator", LoneCoordinator),
    ):
        bootstrap._init_parallel_groups(
            backend=BACKEND, dist_init_method="", server_args=arguments, gpu_id=0
        )
