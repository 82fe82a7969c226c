"""Each library's way to do a shape's work. A builder takes our op's arguments and gives a call.

The call updates `state` in place and returns the output. Whatever an engine could prepare once for
all layers is done outside it.
"""

import inspect
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from ebbtide.bench.shapes import Shape
from ebbtide.checks.draw import Arguments

Call = Callable[[], Tensor]
Builder = Callable[[Arguments], Call]
Recurrence = Callable[[Arguments, Tensor, Tensor], Tensor]  # takes q | k | v and an output


def installed(shape: Shape) -> dict[str, Builder]:
    layer, op = shape.work == "layer", shape.op
    builders: dict[str, Builder] = {"ebbtide": lambda arguments: lambda: op(**arguments)}
    if find_spec("vllm"):
        builders["vLLM"] = vllm_layer if layer else _vllm_recurrence
    if find_spec("flashinfer") and not layer:
        builders["FlashInfer"] = _flashinfer_recurrence
    return builders


def dense(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also resets the strides of axes of size 1."""
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _packed_qkv(a: Arguments) -> Tensor:
    """A view of q | k | v in the projection that holds them, or a copy if it is interleaved."""
    parts = [a[name] for name in "qkv"]
    if a["v"].ndim == 4:
        return torch.cat([part.flatten(1) for part in parts], 1)
    shape = (len(a["q"]), sum(part[0].numel() for part in parts))
    return a["q"].as_strided(shape, (a["q"].stride(0), 1))


def _vllm_core(a: Arguments, qkv: Tensor, out: Tensor) -> Tensor:
    """vLLM's Triton recurrence, for decode or verify."""
    from vllm.third_party.flash_linear_attention import ops

    g, beta, head_dim = a["g"], a["beta"], a["q"].shape[-1]
    if a["slots"].ndim == 1:
        ops.fused_recurrent_gated_delta_rule_packed_decode(
            *(qkv, g, beta, a["A_log"], a["dt_bias"], head_dim**-0.5),
            *(a["state"], out.unsqueeze(1), a["slots"], True),
        )
        return out
    heads = qkv.unflatten(1, (-1, head_dim))[None]
    q, k, v = heads.tensor_split((a["q"].shape[1], 2 * a["q"].shape[1]), 2)
    return ops.fused_sigmoid_gating_delta_rule_update(
        **{"A_log": a["A_log"], "a": g, "b": beta, "dt_bias": a["dt_bias"], "q": q, "k": k, "v": v},
        initial_state=a["state"],
        inplace_final_state=True,
        cu_seqlens=a["cu_seqlens"],
        ssm_state_indices=a["slots"],
        num_accepted_tokens=a["num_accepted"],
        use_qk_l2norm_in_kernel=True,
    )[0][0]


def _vllm_recurrence(a: Arguments) -> Call:
    a = a | {name: a[name].contiguous() for name in ("slots", "g", "beta")}
    qkv = _packed_qkv(a)
    return lambda: _vllm_core(a, qkv, a["out"])


def vllm_layer(
    a: Arguments, recurrence: Recurrence = _vllm_core, keep_input: bool = False
) -> Callable[..., Tensor]:
    """The kernels that vLLM picks for this layout and type.

    Its conv overwrites q, k and v, unless `keep_input`. The call may be given a `num_accepted`.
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
    packed, z = _packed_qkv(a), a["z"].flatten(1)
    a |= {name: a[name].flatten(1) for name in ("g", "beta")}
    convolved = packed.new_empty_strided(packed.shape, packed.stride()) if keep_input else None
    verify, drawn = slots.ndim == 2, a.get("num_accepted")
    routing = {"conv_state_indices": slots[:, 0] if verify else slots}
    is_fused = verify and core.dtype == torch.bfloat16 and a["v"].ndim == 3
    # Where vLLM has dependent launch, its fused verify and the conv before it both use it.
    has_pdl = "enable_pdl" in inspect.signature(ops.fused_gdn_decode_post_conv_mtp).parameters
    early = (
        {"enable_pdl": True}
        if is_fused and has_pdl and current_platform.is_arch_support_pdl()
        else {}
    )
    if verify:
        routing |= {"query_start_loc": a["cu_seqlens"], "max_query_len": slots.shape[1]}

    def call(num_accepted: Tensor | None = drawn) -> Tensor:
        qkv = causal_conv1d_update(
            *(packed, a["conv_state"], a["conv_weight"], None, "silu"),
            **routing | early,
            num_accepted_tokens=num_accepted,
            out=convolved,
        )
        if is_fused:
            ops.fused_gdn_decode_post_conv_mtp(
                *(qkv, a["g"], a["beta"], a["A_log"], a["dt_bias"], slots, a["cu_seqlens"]),
                *(num_accepted, a["state"], a["z"], a["norm_weight"], core),
                norm_eps=1e-6,
                **early,
            )
            return core if scale is None else ops.scaled_fp8_quant(core.flatten(1), scale)[0]
        x = recurrence(a | {"num_accepted": num_accepted}, qkv, core).flatten(1)
        fused_gdn_gated_rms_norm(
            x, z, a["norm_weight"], out, 1e-6, heads, head_dim, True, "silu", scale
        )
        return out

    return call


def _flashinfer_recurrence(a: Arguments) -> Call:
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
        wide = pool.dtype == torch.float32
        kernel = (gdn_decode if wide else gdn_decode_bf16_state).gated_delta_rule_mtp
        given["initial_state" if wide else "initial_state_source"] = pool

    def call() -> Tensor:
        kernel(**given)
        return given["output"]

    return call
