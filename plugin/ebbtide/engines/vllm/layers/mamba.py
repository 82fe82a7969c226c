"""The Mamba-2 layer. Its projections and its gated norm stay vLLM's."""

import math

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ebbtide import selective_state_update
from ebbtide.engines.common.layers import MAMBA, RecurrentLayer
from ebbtide.engines.common.projections import Heads
from ebbtide.engines.common.rules import FallbackReasons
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
from ebbtide.engines.vllm.layers.mamba_batch import only_prompts, only_steps, split_batch
from ebbtide.engines.vllm.layers.mamba_metadata import backend_for
from ebbtide.engines.vllm.layers.served import REPLAYSSM_LAYOUT, Rounding, ServedLayer
from ebbtide.engines.vllm.state_log.plan import LogPlan
from ebbtide.ops.batch import NO_PROMPTS, PromptRows, StepRows
from ebbtide.ops.mamba import STATE_SIZES
from ebbtide.ops.mamba_batch import Weights, mamba_batch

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
        if self.use_flashinfer_prefill:
            return FallbackReasons(prefill="--mamba-prefill-backend is flashinfer")
        return FallbackReasons()

    def stepped_rows(self, batch: object, rows: int) -> npt.NDArray[np.bool_]:
        assert isinstance(batch, Mamba2AttentionMetadata)
        return np.arange(rows) < batch.num_decodes

    def follow_decision(self, decision: LogPlan | str) -> None:
        super().follow_decision(decision)
        if not self.is_deferred and self._needs_deferral and not self.fallback_reasons.step:
            reason = f"only deferred writes would be faster, and they are off: {decision}"
            self.fallback_reasons = self.fallback_reasons._replace(step=reason, verify=reason)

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
        prefills = not self.fallback_reasons.prefill
        return backend_for(self.has_one_slot, prefills) or super().get_attn_backend()

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        batch, reasons = self._batch(), self.fallback_reasons
        if reasons.prefill and (reasons.step or batch is None):
            super().conv_ssm_forward(projected_states, output)
        elif batch is None:  # a profile run, in which vLLM's layer would compile its scan
            output.zero_()
        else:
            assert isinstance(batch, Mamba2AttentionMetadata)
            self._serve(projected_states, output, batch)

    def _serve(self, projected: Tensor, out: Tensor, batch: Mamba2AttentionMetadata) -> None:
        steps, prompts = split_batch(batch)
        if prompts.tokens and self.fallback_reasons.prefill:
            with self._with_metadata(only_prompts(batch)):
                super().conv_ssm_forward(projected[steps.tokens :], out[steps.tokens :])
            prompts = NO_PROMPTS
        if steps.tokens and not self.log:
            if self.fallback_reasons.step:
                with self._with_metadata(only_steps(batch)):
                    super().conv_ssm_forward(projected, out)
            else:
                self._step(projected, out, steps, batch.state_indices_tensor_d)
            steps = steps._replace(slots=None)
        if steps.slots is not None or prompts.tokens:
            self._launch(projected, out, steps, prompts)

    def _launch(self, projected: Tensor, out: Tensor, steps: StepRows, prompts: PromptRows) -> None:
        conv = self.conv_weights, self.conv1d.bias
        weights = Weights(self.heads.key_heads, *conv, self.A, self.D, self.dt_bias)
        arguments = out, projected, self._pools(), weights, steps, prompts
        if self.log and steps.tokens:
            mamba_batch(*arguments, *self.log, **self.rounding())
        else:
            mamba_batch(*arguments)

    def _step(self, projected: Tensor, out: Tensor, rows: StepRows, slots: Tensor) -> None:
        """The step without a log. Like vLLM's, it writes a state after each token of a verify."""
        _, channels, dt = self.heads.mamba(projected[: rows.tokens])
        slots = slots[: rows.tokens] if rows.cu_seqlens is None else slots
        columns, dim = slots.shape[1], self.head_dim
        channels = causal_conv1d_update(
            *(channels, self._conv_state(), self.conv_weights, self.conv1d.bias, self.activation),
            conv_state_indices=slots,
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
            state_batch_indices=slots,
            dst_state_batch_indices=slots,
            pad_slot_id=NULL_BLOCK_ID,
            cu_seqlens=rows.cu_seqlens,
            num_accepted_tokens=rows.num_accepted,
            cache_steps=0 if rows.cu_seqlens is None else columns,
            out=out[: rows.tokens].view_as(x),
            **self.rounding(),
        )

    def _conv_state(self) -> Tensor:
        history = self.kv_cache[0]
        return history if is_conv_state_dim_first() else history.mT
