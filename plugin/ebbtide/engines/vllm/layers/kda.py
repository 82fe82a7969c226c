"""What vLLM's KDA layers share, which is all but their projections."""

from abc import abstractmethod

import torch
from torch import Tensor

from ebbtide.engines.common.layers import KDA, RecurrentLayer
from ebbtide.engines.common.projections import Heads
from ebbtide.engines.common.table import REPLACES
from ebbtide.engines.vllm import api, versions
from ebbtide.engines.vllm.layers.delta import DeltaLayer, Projections, named_kernel
from ebbtide.ops.delta_batch import Packed, Weights

# With it, vLLM plans a batch's checkpoints for that kernel, in a way that we can't split.
FLASHINFER_PREFILL = "--kda-prefill-backend flashinfer plans its batches together with the steps"


class KdaLayer(DeltaLayer):
    """Its projections are q | k | v before the conv, the raw g and beta, and z."""

    # From vLLM's layer.
    A_log: Tensor
    conv_size: int
    dt_bias: Tensor
    head_dim: int
    local_num_heads: int
    o_norm: "api.FusedRMSNormGated"

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._named_decode = named_kernel(api.get_current_vllm_config(), "kda_decode_backend")

    @abstractmethod
    def _conv_weight(self) -> Tensor:
        """Of q | k | v, as `[channels, 1, width]`."""

    @abstractmethod
    def _lower_bound(self) -> float | None: ...

    def _describe(self, dtype: torch.dtype) -> RecurrentLayer:
        return RecurrentLayer(
            family=KDA,
            heads=Heads(self.local_num_heads, self.local_num_heads, self.head_dim, self.head_dim),
            dtype=dtype,
            pool_dtypes=self.get_state_dtype(),
            conv_width=self.conv_size,
            conv_activation="silu",  # whatever the model's activation is
            drafts=versions.verified_drafts(api.get_current_vllm_config()),
        )

    def _step_fallback_reason(self, config: "api.VllmConfig") -> str | None:
        if named_kernel(config, "kda_prefill_backend") == "flashinfer":
            return FLASHINFER_PREFILL
        return super()._step_fallback_reason(config)

    def step_detail(self) -> str:
        named = self._named_decode
        return REPLACES.format(f"--kda-decode-backend {named}") if named else ""

    def _packed(self, inputs: Projections) -> Packed:
        qkv, g, beta, z = inputs
        return Packed(qkv, g, beta, z)

    def _weights(self, out: Tensor) -> Weights:
        norm = self.o_norm
        return Weights(
            key_heads=self.local_num_heads,
            conv_weight=self._conv_weight(),
            conv_bias=None,
            A_log=self.A_log.view(-1),
            dt_bias=self.dt_bias.view(-1, self.head_dim),
            lower_bound=self._lower_bound(),
            beta_scale=1.0,
            norm_weight=norm.weight,
            norm_eps=norm.eps,
            sigmoid_gate=norm.activation == "sigmoid",
            out_scale=None,
        )
