"""How a state is rounded to the type that stores it."""

import torch
from torch import Tensor

INT16_LEVELS = torch.iinfo(torch.int16).max


class Rounding:
    """Rounds to nearest, or with a seed stochastically: with the kernels' odds, not their bits."""

    def __init__(self, seed: Tensor | None) -> None:
        self._generator = None
        if seed is not None:
            mixed = int(seed) ^ int(seed) >> 32  # The CPU's generator reads only 32 bits.
            self._generator = torch.Generator(seed.device).manual_seed(mixed)

    def __call__(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        nearest = values.to(dtype)
        if self._generator is None or dtype.itemsize > 2:
            return nearest
        error = values - nearest
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
        draws = torch.rand(values.shape, generator=self._generator, device=values.device)
        return other.where(draws < error / (other.to(values.dtype) - nearest), nearest)


def quantise(values: Tensor) -> tuple[Tensor, Tensor]:
    """int16 levels, and a scale for each row."""
    scales = values.abs().amax(-1) / INT16_LEVELS
    scales = scales.masked_fill(scales < torch.finfo(torch.float32).tiny, 1)
    return (values / scales[..., None]).round().nan_to_num(0).short(), scales
