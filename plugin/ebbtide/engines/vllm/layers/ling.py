"""Ling's KDA layer, which vLLM knows as Bailing V3's, on our kernels."""

import torch
from torch import Tensor

from ebbtide.engines.vllm.api import (
    BailingMoeV3KimiDeltaAttention,
    LinearBase,
    eager_break_during_capture,
    fused_kda_gate,
)
from ebbtide.engines.vllm.layers.delta import Projections
from ebbtide.engines.vllm.layers.delta_batch import Prefills
from ebbtide.engines.vllm.layers.kda import KdaLayer


class EbbtideLingDeltaAttention(KdaLayer, BailingMoeV3KimiDeltaAttention):
    """Runs inside vLLM's op, which is a graph split point, and takes the gates and norm into it."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Makes the three conv weights parts of one tensor, which a checkpoint then loads into."""
        super().__init__(*args, **kwargs)
        joined = torch.cat([conv.weight.data for conv in self._convs()])
        for conv, part in zip(self._convs(), joined.chunk(3), strict=True):
            conv.weight.data = part

    def _convs(self) -> tuple[LinearBase, ...]:
        return self.q_conv1d, self.k_conv1d, self.v_conv1d

    def _conv_weight(self) -> Tensor:
        """Joins the weights anew if something has moved them apart, as CPU offloading does."""
        q, k, v = (conv.weight for conv in self._convs())
        storage = q.untyped_storage()
        starts = [storage.data_ptr() + n * q.nbytes for n in range(3)]
        if storage.nbytes() == 3 * q.nbytes and [x.data_ptr() for x in (q, k, v)] == starts:
            return q.as_strided((3 * len(q), *q.shape[1:]), q.stride())
        return torch.cat([q, k, v])

    def _lower_bound(self) -> float | None:
        return self.lower_bound if self.safe_gate else None

    def forward(self, hidden_states: Tensor, positions: Tensor, output: Tensor) -> None:
        if self.fallback_reasons.step:
            return super().forward(hidden_states, positions, output)
        heads = self.local_num_heads
        if self.separate_b_proj:
            qkv, beta = self.qkv_proj(hidden_states)[0], self.b_proj(hidden_states)[0]
        else:
            qkv, beta = self.qkvb_proj(hidden_states)[0].split(3 * heads * self.head_dim, 1)
        g, z = (x(hidden_states)[0].unflatten(1, (heads, -1)) for x in (self.f_proj, self.g_proj))
        out = z.new_zeros(z.shape)
        # The op has no argument for z, so that takes the place of k and v.
        torch.ops.vllm.bailing_v3_kda_attention(qkv, z, z, g, beta, out, self.prefix)
        output.copy_(self.o_proj(out.flatten(1))[0])

    @eager_break_during_capture
    def _forward(
        self,
        q_proj_states: Tensor,
        k_proj_states: Tensor,
        v_proj_states: Tensor,
        g1: Tensor,
        beta: Tensor,
        core_attn_out: Tensor,
    ) -> None:
        if self.fallback_reasons.step:
            super()._forward(q_proj_states, k_proj_states, v_proj_states, g1, beta, core_attn_out)
        else:
            self._serve((q_proj_states, g1, beta, k_proj_states), core_attn_out)

    def _stock_prefill(self, inputs: Projections, out: Tensor, rows: Prefills | None) -> None:
        qkv, g, beta, z = inputs
        q, k, v = qkv.chunk(3, 1)
        gate = self.A_log, self.head_dim, self.dt_bias
        log_decay = fused_kda_gate(g.flatten(1), *gate, lower_bound=self._lower_bound())
        with self._with_metadata(rows and rows.with_conv_schedule):
            super()._forward(q, k, v, log_decay[None], beta.float().sigmoid()[None], out[None])
        out.copy_(self.o_norm(out, z))
