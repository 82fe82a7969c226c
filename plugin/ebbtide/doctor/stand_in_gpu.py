"""Makes torch and ebbtide's extension answer as they would on a card. It lasts for the process."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ebbtide.doctor.cards import Card, Code

META = torch.device("meta")


class Idle:
    """A stream or an event. Layers make them as they are built, and use them only as they run."""

    cuda_stream, device = 0, META

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def _do_nothing(self, *args: object) -> None:
        pass

    record = wait = wait_stream = wait_event = synchronize = _do_nothing


class WithoutMemory(TorchFunctionMode):
    """Puts the tensors that are meant for the GPU on the meta device, and pins no host memory."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.cuda:
            return args[0].to(META)
        if func is torch.Tensor.to:
            args = [META if _is_gpu(argument) else argument for argument in args]
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = META
        if kwargs.pop("pin_memory", False) and func is torch.zeros:
            func = torch.empty  # Staging buffers can take gigabytes, and nothing reads them here.
        return func(*args, **kwargs)


def _is_gpu(device: object) -> bool:
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return type(device) is int


def present(card: Card, code: Code) -> None:
    major, minor = card.capability
    properties = SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        total_memory=int(card.gibibytes * 2**30),
        multi_processor_count=card.multiprocessors,
        is_integrated=False,
        warp_size=32,
    )
    set_answers(
        torch.cuda,
        is_available=True,
        current_device=0,
        get_device_properties=properties,
        get_device_capability=card.capability,
        get_device_name=card.name,
        is_current_stream_capturing=False,
        current_stream=Idle(),
        stream=nullcontext(),
        set_stream=None,
        synchronize=None,
    )
    set_answers(torch.accelerator, current_device_index=0, current_stream=Idle(), synchronize=None)
    set_answers(
        torch.ops.ebbtide,
        _compiled_compute=code.compute,
        _has_warpgroup_mma=code.has_warpgroup_mma,
    )
    for module in (torch, torch.cuda):
        vars(module).update(Stream=Idle, Event=Idle)


def set_answers(owner: object, **answers: object) -> None:
    for name, answer in answers.items():
        setattr(owner, name, _returning(answer))


def _returning(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer
