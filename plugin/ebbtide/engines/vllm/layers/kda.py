"""Kimi-Linear's KDA layer, on our kernels."""

from functools import cached_property

from torch import Tensor

from ebbtide.engines.common.projections import Heads
from ebbtide.engines.common.rules import why_not_fused
from ebbtide.engines.vllm.api import KimiGatedDeltaNetAttention, eager_break_during_capture
from ebbtide.engines.vllm.layers.delta import DeltaLayer, Projections
from ebbtide.engines.vllm.layers.delta_batch import Prefills
from ebbtide.ops.delta_batch import Packed, Weights


class EbbtideKimiDeltaAttention(KimiGatedDeltaNetAttention, DeltaLayer):
    """Replaces what lies between vLLM's projections, which is a break in its piecewise graphs."""

    has_channel_gate = True

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._choose_kernels("kda_prefill")

    @cached_property
    def heads(self) -> Heads:
        return Heads(self.local_num_heads, self.local_num_heads, self.head_dim, self.head_dim)

    def _why_unfit(self) -> str | None:
        # Its conv has SiLU whatever the model's activation is.
        return why_not_fused(self.conv_size, "silu", self.num_spec)

    @eager_break_during_capture
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        if self.why_stock:
            super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)
        else:
            self._serve((mixed_qkv, g1[0], beta[0], g2), core_attn_out[0])

    def _packed(self, inputs: Projections) -> Packed:
        qkv, g, beta, z = inputs
        return Packed(qkv, g, beta, z)

    def _weights(self, out: Tensor) -> Weights:
        conv, norm = self.conv1d, self.o_norm
        return Weights(
            key_heads=self.local_num_heads,
            conv_weight=conv.weight,
            conv_bias=conv.bias,
            A_log=self.A_log,
            dt_bias=self.dt_bias.view(-1, self.head_dim),
            lower_bound=self.gate_lower_bound,
            beta_scale=1.0,
            norm_weight=norm.weight,
            norm_eps=norm.eps,
            sigmoid_gate=norm.activation == "sigmoid",
            out_scale=None,
        )

    def _stock_prefill(self, inputs: Projections, out: Tensor, rows: Prefills | None) -> None:
        qkv, g, beta, z = inputs
        with self._as_the_batch(rows and rows.scheduled):
            super()._forward(qkv, g[None], z, beta[None], out[None])
