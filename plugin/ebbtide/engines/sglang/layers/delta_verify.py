"""SGLang's verify kernels for GDN and KDA, on `recurrent_delta_rule`, for when there is no log.

They subclass the Triton ones, since only for that class does SGLang keep each GDN token's update in
place of a snapshot. SGLang has another kernel for GDN's trees of drafts, but none for KDA's.
"""

from typing import Any

from torch import Tensor

from ebbtide.engines.sglang.api import TritonGDNKernel, TritonKDAKernel
from ebbtide.engines.sglang.state_log.pool_log import NULL_SLOT
from ebbtide.ops.delta import recurrent_delta_rule


def gates(
    a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, channels: int | None
) -> dict[str, Any]:
    """The ops' arguments for raw gates. KDA's come in several shapes, with `channels` to a head."""
    if channels is None:
        return {"g": a, "beta": b, "A_log": A_log, "dt_bias": dt_bias}
    heads = A_log.numel()
    return {
        "g": a.view(-1, heads, channels),
        "beta": b.view(-1, heads),
        "A_log": A_log.view(heads),
        "dt_bias": dt_bias.view(heads, channels),
    }


def _verify(call: dict[str, Any], has_channel_gate: bool) -> Tensor:
    """All requests have the same number of tokens. One that pads the batch has no slot."""
    q, k, v = (call[name][0] for name in "qkv")
    requests = len(q) // call["cache_steps"]
    channels = q.shape[-1] if has_channel_gate else None
    return recurrent_delta_rule(
        *(q, k, v),
        **gates(call["a"], call["b"], call["A_log"], call["dt_bias"], channels),
        lower_bound=call.get("lower_bound"),
        state=call["ssm_states"],
        slots=call["cache_indices"][:requests].int(),
        null_slot=NULL_SLOT,
        update_state=False,
        scratch_rows=call["intermediate_state_indices"][:requests].int(),
        scratch=call["intermediate_states_buffer"],
        scratch_updates=call.get("u_states_buffer"),
        scratch_keys=call.get("k_states_buffer"),
        scratch_log_decays=call.get("g_states_buffer"),
    )[None]


class EbbtideGDNKernel(TritonGDNKernel):
    def target_verify(self, **call: Any) -> Tensor:
        return _verify(call, has_channel_gate=False)


class EbbtideKDAKernel(TritonKDAKernel):
    def target_verify(self, **call: Any) -> Tensor:
        if call["retrieve_parent_token"] is not None:
            return super().target_verify(**call)
        return _verify(call, has_channel_gate=True)
