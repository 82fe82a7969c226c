"""The checks that our drop-ins for other libraries' functions share."""

import torch
from torch import Tensor


def needs_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in values
    )


def refuse_gradient(*values: object) -> None:
    if needs_gradient(*values):
        raise RuntimeError("ebbtide: there is no backward pass; call this under torch.no_grad()")


def require_rank(name: str, tensor: object, rank: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"ebbtide: {name} must be a tensor, got {type(tensor).__name__}")
    if tensor.ndim != rank:
        raise ValueError(
            f"ebbtide: {name} must have {rank} dimensions, got shape {list(tensor.shape)}"
        )


def require_same_tokens(**tensors: Tensor) -> None:
    """Each is `[batch, tokens, ...]`, and must agree with the first."""
    (first, like), *others = tensors.items()
    for name, tensor in others:
        if tensor.shape[:2] != like.shape[:2]:
            raise ValueError(
                f"ebbtide: {name} must have {first}'s batch and tokens, {list(like.shape[:2])}, "
                f"got shape {list(tensor.shape)}"
            )


def require_packing(cu_seqlens: Tensor, batch: int) -> None:
    require_rank("cu_seqlens", cu_seqlens, 1)
    if cu_seqlens.is_floating_point() or not len(cu_seqlens):
        raise ValueError("ebbtide: cu_seqlens must be integers, one more than the sequences")
    if batch != 1:
        raise ValueError(f"ebbtide: cu_seqlens needs a batch of 1, got {batch}")
