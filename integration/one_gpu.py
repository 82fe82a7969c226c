"""A vLLM worker that puts all ranks on one GPU, so that tests of several ranks need no more.

NCCL refuses two ranks on a GPU, so they exchange tensors through the host. A CUDA graph can't hold
such an exchange, which leaves graphs only to pipelines.
"""

import os

import torch
import torch.distributed as dist
from vllm.config import ParallelConfig, PassConfig
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.platforms import current_platform
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.pp_utils import PPHandler

WITHOUT_NCCL = {
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_PP_TRANSPORT": "nccl",  # which is torch's sends and receives, on whichever backend
}
send, receive = dist.isend, dist.irecv
post_receives = getattr(PPHandler, "_post_recvs", None)  # vLLM 0.35 never puts one off


class Transfer:
    """A send or a receive of a GPU tensor's copy on the host."""

    def __init__(self, start, tensor, *args, **kwargs):
        self.copy, self.destination = tensor.cpu(), tensor if start is receive else None
        self.pending = start(self.copy, *args, **kwargs)

    def is_completed(self):
        return not self.pending or self.pending.is_completed()

    def wait(self):
        pending, self.pending = self.pending, None
        if pending:
            pending.wait()
            if self.destination is not None:
                self.destination.copy_(self.copy)
        return True


def through_the_host(start):
    def transfer(tensor, *args, **kwargs):
        if tensor.is_cuda:
            return Transfer(start, tensor, *args, **kwargs)
        return start(tensor, *args, **kwargs)

    return transfer


def from_every_rank(group, tensor):
    tensors = [None] * group.world_size
    dist.all_gather_object(tensors, tensor.cpu(), group=group.cpu_group)
    return [x.to(tensor.device) for x in tensors]


def gather_tokens(group, tensors, dim=0, sizes=None):
    if torch.is_tensor(tensors):
        return torch.cat(from_every_rank(group, tensors), dim)
    return [gather_tokens(group, tensor, dim) for tensor in tensors]


def scatter_sums(group, tensor, dim, sizes, output=None):
    total = sum(from_every_rank(group, tensor))
    parts = total.split(sizes, dim) if sizes else total.chunk(group.world_size, dim)
    own = parts[group.rank_in_group]
    return own if output is None else output.copy_(own)


class Worker(gpu_worker.Worker):
    def __init__(self, *args, **kwargs):
        os.environ.update(WITHOUT_NCCL)
        ParallelConfig.get_local_gpu_index = lambda *args, **kwargs: 0
        type(current_platform).dist_backend = "gloo"
        PassConfig.default_fi_allreduce_fusion_max_size_mb = dict  # No all-reduce joins a norm.
        dist.isend, dist.irecv = through_the_host(send), through_the_host(receive)
        CudaCommunicator.all_gatherv = gather_tokens
        CudaCommunicator._reduce_scatterv = scatter_sums
        # A broadcast on gloo blocks its sender, so a stage must not put off receiving it.
        PPHandler._post_recvs = lambda handler, _: post_receives(handler, len(handler.queue))
        super().__init__(*args, **kwargs)
