"""Qwen's GDN layer, with decode and verify on our kernels and prefill on vLLM's."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fusion.quant_activation import (
    QuantizedActivation,
    get_input_quant_key,
)
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    _BA_PROJ_OVERLAP_MAX_TOKENS,
    QwenGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.models.qwen3_5.common.fused_gdn_gated_norm import fused_gdn_gated_rms_norm
from vllm.platforms import current_platform
from vllm.utils.multi_stream_utils import execute_in_parallel
from vllm.utils.torch_utils import _encode_layer_name
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from ebbtide.ops.delta import (
    FLOAT_TYPES,
    HEAD_DIMS,
    deferred_delta_step,
    fused_delta_step,
)
from ebbtide.ops.library import why_no_kernels
from ebbtide.vllm import contract
from ebbtide.vllm.gdn_batch import Prefills, Steps, split_batch, stepped_rows
from ebbtide.vllm.served_layer import ServedLayer, why_not_fused

FP8 = torch.float8_e4m3fn
Rows = TypeVar("Rows", Steps, Prefills)


def _run_on(
    rows: Rows,
    run: Callable[[Tensor, Tensor, Tensor, Rows], None],
    qkvz: Tensor,
    ba: Tensor,
    out: Tensor,
) -> None:
    own = out[rows.tokens]
    run(qkvz[rows.tokens], ba[rows.tokens], own, rows)
    if isinstance(rows.tokens, Tensor):  # `own` is then a copy
        out.view(torch.uint8)[rows.tokens] = own.view(torch.uint8)


class EbbtideGatedDeltaNet(QwenGatedDeltaNetAttention, ServedLayer):
    """Runs inside vLLM's packed core op, which is a graph split point and includes the norm."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.why_stock = self._why_stock()
        self._next_warm_up = 1

    @property
    def heads(self) -> dict[str, int]:
        return {
            "key_heads": self.num_k_heads // self.tp_size,
            "value_heads": self.num_v_heads // self.tp_size,
            "key_dim": self.head_k_dim,
            "value_dim": self.head_v_dim,
        }

    def stepped_rows(self, batch: Any, rows: int) -> npt.NDArray[np.bool_]:
        return stepped_rows(batch, rows)

    def _why_stock(self) -> str | None:
        attributes = contract.GDN_LAYER_ATTRIBUTES.split()
        attributes += ["_ba_events"] if getattr(self, "_ba_stream", None) else []
        if lacking := contract.why_lacking(self, "QwenGatedDeltaNetAttention", attributes):
            return lacking
        if self.use_replayssm:
            return "--use-replayssm has its own state layout"
        if self.head_k_dim not in HEAD_DIMS or self.head_v_dim not in HEAD_DIMS:
            return f"head sizes {self.head_k_dim} and {self.head_v_dim} are not among {HEAD_DIMS}"
        if unfused := why_not_fused(self):
            return unfused
        if any(dtype not in FLOAT_TYPES for dtype in self.get_state_dtype()):
            return f"the state's types are {self.get_state_dtype()}"
        return why_no_kernels(torch.device(current_platform.device_type))

    def forward_cuda(
        self, hidden_states: Tensor, qkvz_input: QuantizedActivation | None = None
    ) -> Tensor:
        if self.why_stock:
            return super().forward_cuda(hidden_states, qkvz_input)
        qkvz, ba = self._project(hidden_states, qkvz_input)

        # Where vLLM's norm would quantise for out_proj, ours does.
        quantise = (
            self._fused_gdn_gated_rms_norm is not None
            and get_input_quant_key(self.out_proj) == kFp8StaticTensorSym
        )
        shape = (qkvz.shape[0], self.num_v_heads // self.tp_size, self.head_v_dim)
        out = qkvz.new_empty(shape, dtype=FP8 if quantise else qkvz.dtype)
        torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(
            qkvz, ba, out, _encode_layer_name(self.prefix)
        )
        out = out.flatten(1)
        if quantise:
            scale = self.out_proj.input_scale
            out = QuantizedActivation(out, scale, qkvz.dtype, out.shape, kFp8StaticTensorSym)
        return self.out_proj(out)[0]

    def _project(self, hidden: Tensor, quantised: QuantizedActivation | None) -> list[Tensor]:
        """qkvz and ba, side by side in the cases where vLLM overlaps them."""

        def project_qkvz() -> Tensor:
            return self.in_proj_qkvz(hidden if quantised is None else quantised)[0]

        def project_ba() -> Tensor:
            return self.in_proj_ba(hidden)[0]

        if (
            self._ba_stream is None
            or hidden.shape[0] > _BA_PROJ_OVERLAP_MAX_TOKENS
            or not torch.cuda.is_current_stream_capturing()
        ):
            return [project_qkvz(), project_ba()]
        fork, *joins = self._ba_events
        qkvz, others = execute_in_parallel(
            project_qkvz, [project_ba], fork, joins, [self._ba_stream], enable=True
        )
        return [qkvz, *others]

    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor
    ) -> None:
        # vLLM's version can't read interleaved projections. A compile cache that was filled while
        # we served the layer may still send them here.
        if self.why_stock and not getattr(self, "gqa_interleaved_layout", False):
            return super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)
        by_layer = get_forward_context().attn_metadata
        batch = by_layer.get(self.prefix) if isinstance(by_layer, dict) else None
        if batch is None or self.why_stock:
            everything = Prefills(slice(batch and batch.num_actual_tokens), batch)
            return _run_on(everything, self._prefill, mixed_qkvz, ba, core_attn_out)
        steps, prefills = split_batch(batch)
        if steps:
            _run_on(steps, self._step, mixed_qkvz, ba, core_attn_out)
        if prefills:
            _run_on(prefills, self._prefill, mixed_qkvz, ba, core_attn_out)

    def _unpack(self, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        """Views of q, k, v, z, b and a. Interleaved ones keep an axis for the key head."""
        tokens, key_heads = qkvz.shape[0], self.num_k_heads // self.tp_size
        group = self.num_v_heads // self.num_k_heads
        keys, values = 2 * self.head_k_dim, 2 * group * self.head_v_dim
        if self.gqa_interleaved_layout:
            qk, vz = qkvz.view(tokens, key_heads, -1).split_with_sizes((keys, values), 2)
            return (
                *qk.view(tokens, key_heads, 2, -1).unbind(2),
                *vz.view(tokens, key_heads, 2, group, -1).unbind(2),
                *ba.view(tokens, key_heads, 2, group).unbind(2),
            )
        qk, vz = qkvz.split_with_sizes((key_heads * keys, key_heads * values), 1)
        return (
            *qk.view(tokens, 2, key_heads, -1).unbind(1),
            *vz.view(tokens, 2, key_heads * group, -1).unbind(1),
            *self.split_ba(ba),
        )

    def _step(self, qkvz: Tensor, ba: Tensor, out: Tensor, rows: Steps) -> None:
        q, k, v, z, b, a = self._unpack(qkvz, ba)
        conv_state, state = self.kv_cache
        step: Callable[..., Tensor] = fused_delta_step
        slots = rows.slots
        if self.log:
            log, layer, log_rows, _ = self.log
            slots = slots[:, 0] if slots.ndim == 2 else slots
            step = partial(
                deferred_delta_step, log=log, layer=layer, log_rows=log_rows[: len(slots)]
            )
        step(
            *(q, k, v, a, b, state),
            conv_state=conv_state if is_conv_state_dim_first() else conv_state.mT,
            conv_weight=self.conv1d.weight.squeeze(1),
            conv_bias=self.conv1d.bias,
            z=z,
            norm_weight=self.norm.weight,
            norm_eps=self.norm.eps,
            gate="sigmoid" if self.norm.activation == "sigmoid" else "silu",
            slots=slots,
            cu_seqlens=rows.cu_seqlens,
            num_accepted=rows.num_accepted,
            null_slot=NULL_BLOCK_ID,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            beta_scale=self.beta_scale,
            out_scale=self._scale_for(out),
            out=out.view(v.shape),
        )

    def _prefill(self, qkvz: Tensor, ba: Tensor, out: Tensor, rows: Prefills) -> None:
        if self.gqa_interleaved_layout:
            *parts, z, b, a = (x.flatten(1) for x in self._unpack(qkvz, ba))
            qkv = torch.cat(parts, 1)
        else:
            qkv, z = qkvz.tensor_split((-out.shape[1] * self.head_v_dim,), 1)
            b, a = self.split_ba(ba)
        core = qkvz.new_empty(out.shape) if out.dtype == FP8 else out

        context = get_forward_context()
        whole_batch = context.attn_metadata
        context.attn_metadata = {self.prefix: rows.metadata}
        try:
            self._forward_core(qkv, b, a, core)
        finally:
            context.attn_metadata = whole_batch
        if rows.metadata is None:  # a profile run, in which the core only warms its kernels up
            core.zero_()
            # The norm compiles a variant for each range of token counts.
            while (count := self._next_warm_up) < len(out):
                self._norm(core[:count], z[:count], out[:count])
                self._next_warm_up *= 2
        self._norm(core, z, out)

    def _norm(self, core: Tensor, z: Tensor, out: Tensor) -> None:
        fused_gdn_gated_rms_norm(
            *(core.flatten(1), z, self.norm.weight, out.flatten(1), self.norm.eps),
            *(*out.shape[1:], self.norm.norm_before_gate, self.norm.activation),
            scale=self._scale_for(out),
        )

    def _scale_for(self, out: Tensor) -> Tensor | None:
        return self.out_proj.input_scale if out.dtype == FP8 else None
