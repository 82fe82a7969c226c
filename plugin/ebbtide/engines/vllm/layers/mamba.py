"""The Mamba-2 layer, with decode and verify on our kernels and prefill on vLLM's."""

import math

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ebbtide import deferred_mamba_step, selective_state_update
from ebbtide.engines.common.layers import MAMBA, RecurrentLayer
from ebbtide.engines.common.projections import Heads
from ebbtide.engines.common.rules import NO_KERNEL, FallbackReasons, all_with_engine
from ebbtide.engines.common.table import REPLACES
from ebbtide.engines.vllm import api, versions
from ebbtide.engines.vllm.api import (
    NULL_BLOCK_ID,
    AttentionBackend,
    Mamba2AttentionMetadata,
    MambaMixer2,
    causal_conv1d_update,
    get_current_vllm_config,
    is_conv_state_dim_first,
)
from ebbtide.engines.vllm.layers.mamba_batch import Steps, split_batch
from ebbtide.engines.vllm.layers.mamba_metadata import DeferredBackend
from ebbtide.engines.vllm.layers.served import REPLAYSSM_LAYOUT, LayerLog, Rounding, ServedLayer
from ebbtide.engines.vllm.state_log.plan import LogPlan
from ebbtide.ops.mamba import STATE_SIZES

DEFAULT_PHILOX_ROUNDS = 10
STATE_ALIGNMENT = 16  # bytes


class EbbtideMambaMixer2(MambaMixer2, ServedLayer):
    """Runs inside vLLM's `mamba_mixer2` op, which is a graph split point."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._choose_kernels()
        # For one token, vLLM's update is about as fast as ours, and faster at small batches.
        config = get_current_vllm_config()
        drafts = versions.verified_drafts(config)
        self._needs_deferral = not (drafts or self.mamba_config.enable_stochastic_rounding)

    def _describe(self, dtype: torch.dtype) -> RecurrentLayer:
        groups = self.n_groups // self.tp_size
        return RecurrentLayer(
            family=MAMBA,
            heads=Heads(groups, self.tped_dt_size, self.ssm_state_size, self.head_dim),
            dtype=dtype,
            pool_dtypes=self.get_state_dtype(),
            conv_width=self.conv_kernel_size,
            conv_activation=self.activation,
            drafts=self.num_spec,
        )

    def _engine_fallback_reasons(self, config: "api.VllmConfig") -> FallbackReasons:
        if self.use_replayssm:
            return FallbackReasons(step=REPLAYSSM_LAYOUT)
        if self.ssm_state_size not in STATE_SIZES:  # in vLLM, we serve only sizes that have a log
            return FallbackReasons(f"ebbtide has no kernel for state size {self.ssm_state_size}")
        # A page holds the conv history and then the state.
        history_bytes = math.prod(self.get_state_shape()[0]) * self.get_state_dtype()[0].itemsize
        if history_bytes % STATE_ALIGNMENT:
            return FallbackReasons(f"its state isn't aligned to {STATE_ALIGNMENT} bytes")
        return FallbackReasons(prefill=NO_KERNEL)

    def stepped_rows(self, batch: object, rows: int) -> npt.NDArray[np.bool_]:
        assert isinstance(batch, Mamba2AttentionMetadata)
        return np.arange(rows) < batch.num_decodes

    def follow_decision(self, decision: LogPlan | str) -> None:
        super().follow_decision(decision)
        if not self.is_deferred and self._needs_deferral and not self.fallback_reasons.step:
            self.fallback_reasons = all_with_engine(
                f"only deferred writes would be faster, and they are off: {decision}"
            )

    def step_detail(self) -> str:
        notes = ["stochastic rounding"] if self.mamba_config.enable_stochastic_rounding else []
        if (backend := self.mamba_config.backend.name.lower()) == "flashinfer":
            notes.append(REPLACES.format(f"--mamba-backend {backend}"))
        return "; ".join(notes)

    def rounding(self) -> Rounding:
        """The seed is drawn on the device, so each replay of a graph has a new one."""
        options = self.mamba_config
        if not options.enable_stochastic_rounding:
            return {}
        return {
            "rand_seed": torch.randint(2**32, (1,), device=self.kv_cache[1].device),
            "philox_rounds": options.stochastic_rounding_philox_rounds or DEFAULT_PHILOX_ROUNDS,
        }

    def get_attn_backend(self) -> type[AttentionBackend]:
        """vLLM's runner calls this again after the cache is planned, when deferral is decided."""
        return DeferredBackend if self.has_one_slot else super().get_attn_backend()

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        batch = self._batch()
        if (
            self.fallback_reasons.step
            or not isinstance(batch, Mamba2AttentionMetadata)
            or not batch.num_decodes
        ):
            super().conv_ssm_forward(projected_states, output)
            return

        steps, prefills = split_batch(batch)
        projected = projected_states[: steps.tokens]
        out = output[: steps.tokens].view(steps.tokens, -1, self.head_dim)
        if self.log:
            self._deferred_step(projected, out, steps, self.log)
        else:
            self._step(projected, out, steps)
        if prefills:
            with self._with_metadata(prefills):
                super().conv_ssm_forward(projected_states[steps.tokens :], output[steps.tokens :])

    def _deferred_step(self, projected: Tensor, out: Tensor, rows: Steps, own: LayerLog) -> None:
        _, channels, dt = self.heads.mamba(projected)
        x, B, C = self.heads.xbc(channels)
        deferred_mamba_step(
            *(x, dt, self.A, B, C, self.kv_cache[1]),
            log=own.log,
            layer=own.layer,
            log_rows=own.rows[: rows.slots.shape[0]],
            conv_state=self._conv_state(),
            conv_weight=self.conv_weights,
            conv_bias=self.conv1d.bias,
            D=self.D,
            dt_bias=self.dt_bias,
            slots=rows.live_slots,
            cu_seqlens=rows.cu_seqlens,
            num_accepted=rows.num_accepted,
            null_slot=NULL_BLOCK_ID,
            arrivals=own.arrivals,
            out=out,
            **self.rounding(),
        )

    def _step(self, projected: Tensor, out: Tensor, rows: Steps) -> None:
        """The step without a log. Like vLLM's, it writes a state after each token of a verify."""
        _, channels, dt = self.heads.mamba(projected)
        columns, dim = rows.slots.shape[1], self.head_dim
        channels = causal_conv1d_update(
            *(channels, self._conv_state(), self.conv_weights, self.conv1d.bias, self.activation),
            conv_state_indices=rows.slots,
            num_accepted_tokens=rows.num_accepted,
            query_start_loc=rows.cu_seqlens,
            max_query_len=columns,
        )
        x, B, C = self.heads.xbc(channels)
        A = self.A.view(-1, 1, 1).expand(-1, dim, self.ssm_state_size)
        selective_state_update(
            *(self.kv_cache[1], x, dt.unsqueeze(2).expand_as(x), A, B, C),
            D=self.D.unsqueeze(1).expand(-1, dim),
            dt_bias=self.dt_bias.unsqueeze(1).expand(-1, dim),
            dt_softplus=True,
            state_batch_indices=rows.slots,
            dst_state_batch_indices=rows.slots,
            pad_slot_id=NULL_BLOCK_ID,
            cu_seqlens=rows.cu_seqlens,
            num_accepted_tokens=rows.num_accepted,
            cache_steps=0 if rows.cu_seqlens is None else columns,
            out=out,
            **self.rounding(),
        )

    def _conv_state(self) -> Tensor:
        history = self.kv_cache[0]
        return history if is_conv_state_dim_first() else history.mT
