"""Views of a layer's packed projections, as the ops take them."""

from typing import NamedTuple

from torch import Tensor


class Heads(NamedTuple):
    """A layer's heads on this rank. In Mamba-2, groups are the key heads and dstate is key_dim."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    def qkv(self, packed: Tensor) -> tuple[Tensor, ...]:
        """Splits `[tokens, q | k | v]`."""
        qk, v = packed.tensor_split((2 * self.key_heads * self.key_dim,), 1)
        q, k = qk.view(len(packed), 2, self.key_heads, self.key_dim).unbind(1)
        return q, k, v.view(len(packed), self.value_heads, self.value_dim)

    def qkvz(self, packed: Tensor) -> tuple[Tensor, ...]:
        """Splits Qwen3.5's `[tokens, q | k | v | z]`."""
        tokens, channels = packed.shape
        if self.key_dim == self.value_dim:  # two calls to torch, where the general case takes six
            heads = packed.view(tokens, channels // self.key_dim, self.key_dim)
            counts = self.key_heads, self.key_heads, self.value_heads, self.value_heads
            return heads.split_with_sizes(counts, 1)
        qkv, z = packed.tensor_split((-self.value_heads * self.value_dim,), 1)
        return *self.qkv(qkv), z.view(tokens, self.value_heads, self.value_dim)

    def interleaved(self, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        """Qwen3-Next's q, k, v, a, b and z. They are packed by key head, and keep that axis."""
        leading, group = (len(qkvz), self.key_heads), self.value_heads // self.key_heads
        width = qkvz.shape[1] // self.key_heads  # torch can't infer it where there are no tokens
        qk, vz = qkvz.view(*leading, width).tensor_split((2 * self.key_dim,), 2)
        q, k = qk.view(*leading, 2, self.key_dim).unbind(2)
        v, z = vz.view(*leading, 2, group, self.value_dim).unbind(2)
        b, a = ba.view(*leading, 2, group).unbind(2)
        return q, k, v, a, b, z

    def mamba(self, packed: Tensor) -> tuple[Tensor, ...]:
        """Mamba-2's z, the conv's channels, and dt. z is empty if it was projected apart."""
        channels = self.value_heads * self.value_dim + 2 * self.key_heads * self.key_dim
        z = packed.shape[1] - channels - self.value_heads
        return packed.split_with_sizes((z, channels, self.value_heads), 1)

    def xbc(self, channels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Splits Mamba-2's `[tokens, x | B | C]`."""
        tokens = channels.shape[0]
        x, grouped = channels.tensor_split((self.value_heads * self.value_dim,), 1)
        B, C = grouped.view(tokens, 2, self.key_heads, self.key_dim).unbind(1)
        return x.view(tokens, self.value_heads, self.value_dim), B, C
