"""GDN's decode and verify in vLLM and FlashInfer."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from ebbtide.bench.layers import dense
from ebbtide.bench.suite import Call
from ebbtide.checks.draw import Arguments

NORM_EPS = 1e-6
Recurrence = Callable[[Arguments, Tensor, Tensor], Tensor]  # It takes q | k | v and an output.


def packed(a: Arguments, *names: str) -> Tensor:
    """A copy of these arguments side by side, as one projection would give them."""
    return torch.cat([a[name].flatten(1) for name in names], 1)


def projected_qkv(a: Arguments) -> Tensor:
    """A view of q | k | v in the projection that holds them, or a copy if it is interleaved."""
    if a["v"].ndim == 4:
        return packed(a, *"qkv")
    shape = (len(a["q"]), sum(a[name][0].numel() for name in "qkv"))
    return a["q"].as_strided(shape, (a["q"].stride(0), 1))


def _triton_recurrence(a: Arguments, qkv: Tensor, out: Tensor) -> Tensor:
    from vllm.third_party.flash_linear_attention import ops

    g, beta, head_dim = a["g"], a["beta"], a["q"].shape[-1]
    beta_scale = a.get("beta_scale", 1.0)
    if a["slots"].ndim == 1 and beta_scale == 1:
        ops.fused_recurrent_gated_delta_rule_packed_decode(
            *(qkv, g, beta, a["A_log"], a["dt_bias"], head_dim**-0.5),
            *(a["state"], out.unsqueeze(1), a["slots"], True),
        )
        return out
    parts = qkv.tensor_split((a["q"][0].numel(), 2 * a["q"][0].numel()), 1)
    q, k = (x.unflatten(1, (-1, head_dim))[None] for x in parts[:2])
    v = parts[2].unflatten(1, a["state"].shape[1:3])[None]
    return ops.fused_sigmoid_gating_delta_rule_update(
        **{"A_log": a["A_log"], "a": g, "b": beta, "dt_bias": a["dt_bias"], "q": q, "k": k, "v": v},
        initial_state=a["state"],
        inplace_final_state=True,
        cu_seqlens=a["cu_seqlens"],
        ssm_state_indices=a["slots"],
        num_accepted_tokens=a["num_accepted"],
        use_qk_l2norm_in_kernel=True,
        beta_scale=beta_scale,
    )[0][0]


def vllm_recurrence(a: Arguments) -> Call:
    a = a | {name: a[name].contiguous() for name in ("slots", "g", "beta")}
    qkv = projected_qkv(a)
    return lambda: _triton_recurrence(a, qkv, a["out"])


def vllm_layer(
    a: Arguments, recurrence: Recurrence = _triton_recurrence, keep_input: bool = False
) -> Call:
    """The conv, recurrence and norm that vLLM picks for this layout and type.

    vLLM's conv overwrites q, k and v, which overflow over many steps unless `keep_input` is set.
    """
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
    from vllm.models.qwen3_5.common.fused_gdn_gated_norm import fused_gdn_gated_rms_norm
    from vllm.platforms import current_platform

    a = a | {"slots": a["slots"].contiguous()}
    slots, scale, out = a["slots"], a.get("out_scale"), a["out"].flatten(1)
    heads, head_dim = a["state"].shape[1:3]
    core = a["q"].new_empty((len(out), heads, head_dim))
    # torch.compile would fuse the copies that an interleaved layout needs, so they aren't timed.
    inputs, z = projected_qkv(a), a["z"].flatten(1)
    a |= {name: a[name].flatten(1) for name in ("g", "beta")}
    convolved = inputs.new_empty_strided(inputs.shape, inputs.stride()) if keep_input else None
    slot_per_token, drawn = slots.ndim == 2, a.get("num_accepted")
    routing = {"conv_state_indices": slots[:, 0] if slot_per_token else slots}
    if (tokens := len(out) // len(slots)) > 1:
        routing |= {"query_start_loc": a["cu_seqlens"], "max_query_len": tokens}
    is_fused = slot_per_token and core.dtype == torch.bfloat16 and a["v"].ndim == 3
    # Where vLLM has dependent launch, its fused verify and the conv before it both use it.
    has_pdl = "enable_pdl" in inspect.signature(ops.fused_gdn_decode_post_conv_mtp).parameters
    uses_pdl = is_fused and has_pdl and current_platform.is_arch_support_pdl()
    pdl = {"enable_pdl": True} if uses_pdl else {}

    def call(num_accepted: Tensor | None = drawn) -> Tensor:
        qkv = causal_conv1d_update(
            *(inputs, a["conv_state"], a["conv_weight"], None, "silu"),
            **routing | pdl,
            num_accepted_tokens=num_accepted,
            out=convolved,
        )
        if is_fused:
            ops.fused_gdn_decode_post_conv_mtp(
                *(qkv, a["g"], a["beta"], a["A_log"], a["dt_bias"], slots, a["cu_seqlens"]),
                *(num_accepted, a["state"], a["z"], a["norm_weight"], core),
                norm_eps=NORM_EPS,
                **pdl,
            )
            return core if scale is None else ops.scaled_fp8_quant(core.flatten(1), scale)[0]
        x = recurrence(a | {"num_accepted": num_accepted}, qkv, core).flatten(1)
        fused_gdn_gated_rms_norm(
            x, z, a["norm_weight"], out, NORM_EPS, heads, head_dim, True, "silu", scale
        )
        return out

    return call


def olmo_decode(a: Arguments) -> Call:
    """vLLM's packed decode can't scale beta, so OLMo runs the general kernel on dense copies.

    This makes fewer copies than the model does, and has Qwen3.5's fused norm.
    """
    starts = torch.arange(len(a["slots"]) + 1, device=a["slots"].device).int()
    return vllm_layer(a | {"cu_seqlens": starts}, keep_input=True)


def flashinfer_recurrence(a: Arguments) -> Call:
    from flashinfer import gdn_decode
    from flashinfer.gdn_kernels import gdn_decode_bf16_state

    slots, pool = dense(a["slots"]), a["state"]
    ours = {"q": "q", "k": "k", "v": "v", "a": "g", "b": "beta", "output": "out"}
    given: Arguments = {
        name: dense(a[own].unflatten(0, (len(slots), -1))) for name, own in ours.items()
    }
    given |= {"A_log": a["A_log"], "dt_bias": a["dt_bias"]}
    if slots.ndim == 1:
        kernel = gdn_decode.gated_delta_rule_decode_pretranspose
        given |= {"state": None, "initial_state": pool, "initial_state_indices": slots}
    else:
        start = slots.gather(1, a["num_accepted"].long()[:, None] - 1)[:, 0]
        given |= {"initial_state_indices": start, "ssm_state_indices": slots}
        given["disable_state_update"] = False
        is_fp32 = pool.dtype == torch.float32
        kernel = (gdn_decode if is_fp32 else gdn_decode_bf16_state).gated_delta_rule_mtp
        given["initial_state" if is_fp32 else "initial_state_source"] = pool

    def call() -> Tensor:
        kernel(**given)
        return given["output"]

    return call
