"""KDA's decode and verify, as vLLM runs them on Hopper for GLM-5.3-Flash and Kimi-K3.

Neither model is compiled, so its norm is a Triton kernel.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from ebbtide.bench.layers import dense
from ebbtide.bench.peers.gdn import NORM_EPS, packed, projected_qkv
from ebbtide.bench.steps import Stack, Workload, with_one_slot
from ebbtide.bench.suite import Call
from ebbtide.checks.draw import Arguments

# It takes the conv's q | k | v and the previous step's `num_accepted`, and writes the layer's out.
Recurrence = Callable[[Tensor, Tensor | None], object]


def split_heads(a: Arguments, qkv: Tensor) -> tuple[Tensor, ...]:
    """Views of q, k and v, each `[1, tokens, heads, size]`."""
    return qkv.unflatten(1, (3, *a["q"].shape[1:]))[None].unbind(2)


def gated_norm(a: Arguments, out: Tensor) -> Tensor:
    from vllm.third_party.flash_linear_attention.ops.kda import rms_norm_gated

    return rms_norm_gated(out, a["z"], a["norm_weight"], None, "sigmoid", eps=NORM_EPS)


def glm_triton(a: Arguments) -> Call:
    from vllm.models.glm5next.nvidia.ops.third_party.kda import fused_recurrent_kda

    one_token_each = torch.arange(len(a["slots"]) + 1, device=a["slots"].device).int()
    run = partial(
        fused_recurrent_kda,
        g=a["g"][None],
        beta=a["beta"][None],
        initial_state=a["state"],
        cu_seqlens=a.get("cu_seqlens", one_token_each),
        ssm_state_indices=a["slots"],
        out=a["out"][None],
        sigmoid_beta=True,
        a_log=a["A_log"],
        g_bias=a["dt_bias"],
        compute_gate=True,
        lower_bound=a["lower_bound"],
    )
    return _layer(a, lambda qkv, accepted: run(*split_heads(a, qkv), num_accepted_tokens=accepted))


def kimi_triton(a: Arguments) -> Call:
    """Decode writes the output in place here, which spares it a copy that the model makes."""
    from vllm.models.kimi_k3.nvidia.ops.third_party import kda

    given = _kimi_arguments(a) | {"initial_state": a["state"]}
    if a["slots"].ndim == 1:
        decode = partial(kda.fused_recurrent_kda_packed_decode, **given, state_indices=a["slots"])
        return _layer(a, lambda qkv, accepted: decode(qkv))
    given |= {"cu_seqlens": a["cu_seqlens"], "ssm_state_indices": a["slots"]}
    run = partial(kda.fused_recurrent_kda, **given)
    return _layer(a, lambda qkv, accepted: run(*split_heads(a, qkv), num_accepted_tokens=accepted))


def kimi_fused_decode(a: Arguments) -> Call:
    """One CUDA kernel, with its own copies of the conv's and the norm's weights."""
    from vllm import _custom_ops as ops

    run = partial(
        ops.fused_kda_decode,
        **_kimi_arguments(a),
        x=projected_qkv(a),
        weight=a["conv_weight"].unflatten(0, (3, -1)).mT.contiguous(),
        bias=None,
        conv_state=a["conv_state"],
        state_indices=a["slots"],
        state=a["state"],
        output_gate=a["z"],
        norm_weight=a["norm_weight"].float(),
        norm_eps=NORM_EPS,
    )
    return lambda num_accepted: run()[0]


def recoverssm_stack(work: Workload) -> Stack:
    """Verify leaves the state alone, and a commit folds the accepted tokens into every layer's."""
    from vllm.models.kimi_k3.nvidia.ops import recoverssm

    layers, (heads, size, _) = work.draw(with_one_slot), work.case.state_shape
    routing = {"state_indices": layers[0]["slots"], "query_start_loc": layers[0]["cu_seqlens"]}
    # The commit also moves the conv history, so the conv always starts from its first column.
    ones = torch.ones_like(layers[0]["slots"])

    def build(a: Arguments) -> tuple[Call, SimpleNamespace]:
        records = recoverssm.KDARecoverSSMRecords.allocate(
            work.batch, heads, work.tokens, size, work.case.dtype, a["state"].device
        )
        given = _kimi_arguments(a) | routing | {"checkpoint_state": a["state"], "records": records}
        verify = partial(recoverssm.kda_recoverssm_verify, **given, spec_query_len=work.tokens)
        call = _layer(a, lambda qkv, accepted: verify(*split_heads(a, qkv)))
        return lambda num_accepted: call(ones), _module(a, recoverssm_records=records)

    calls, modules = zip(*map(build, layers), strict=True)
    context = recoverssm.KDARecoverSSMCommitContext.create(
        modules, spec_query_len=work.tokens, max_num_reqs=work.batch
    )
    return Stack(layers, calls, lambda num_accepted: context.commit(num_accepted, **routing))


def glm_specialised(a: Arguments) -> Call:
    """The CuTe kernel of GLM's specialised decode, which also projects `low_rank_g` to g.

    The kernel is compiled for the model's layouts, so the layer's inputs move into those.
    """
    from vllm.models.glm5next.nvidia.specialized_decode.kda import KdaStage

    names, tokens = ("q", "k", "v", "beta", "low_rank_g"), len(a["q"]) // len(a["slots"])
    projected = packed(a, *names, "low_rank_g")  # The last part is the output gate's, and unread.
    parts = projected.split([a[name][0].numel() for name in (*names, "low_rank_g")], 1)
    a |= {name: x.view_as(a[name]) for name, x in zip(names, parts, strict=False)}
    a["z"] = dense(a["z"])
    module = _module(
        a,
        in_proj_qkvbfg_a=_Projected(projected),
        g_b_proj=_Projected(a["z"].flatten(1)),
        f_b_proj=SimpleNamespace(weight=a["g_weight"]),
        conv1d=SimpleNamespace(weight=a["conv_weight"][:, None]),
        o_norm=SimpleNamespace(weight=a["norm_weight"], eps=NORM_EPS),
        o_proj=lambda out: (out,),
        kda_lower_bound=a["lower_bound"],
    )
    stage = KdaStage(module, [len(projected)], tokens)
    stage.prepare_caches(module.kv_cache)
    slots = dict.fromkeys(
        ("spec_state_indices_tensor", "non_spec_state_indices_tensor"), a["slots"]
    )
    return lambda num_accepted: stage.run(
        projected, SimpleNamespace(**slots, num_accepted_tokens=num_accepted), tokens
    )


class _Projected:
    """Takes the place of a linear layer, whose result is already there and isn't timed."""

    def __init__(self, result: Tensor) -> None:
        self.result, self.weight = result, result.new_empty(result.shape[1], 0)

    def __call__(self, x: Tensor) -> tuple[Tensor]:
        return (self.result,)


def _module(a: Arguments, **more: object) -> SimpleNamespace:
    """What vLLM's helpers read from a model's layer."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    conv_state = a["conv_state"] if is_conv_state_dim_first() else a["conv_state"].mT
    return SimpleNamespace(
        kv_cache=(conv_state, a["state"]),
        local_num_heads=a["q"].shape[1],
        head_dim=a["q"].shape[2],
        A_log=a["A_log"],
        dt_bias=a["dt_bias"].flatten(),
        gate_lower_bound=a["lower_bound"],
        **more,
    )


def _kimi_arguments(a: Arguments) -> Arguments:
    given = {"raw_g": a["g"][None], "raw_beta": a["beta"][None], "out": a["out"][None]}
    return given | {name: a[name] for name in ("A_log", "dt_bias", "lower_bound")}


def _layer(a: Arguments, recurrence: Recurrence) -> Call:
    """Puts vLLM's conv and norm around a recurrence."""
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update

    inputs, slots = projected_qkv(a), a["slots"].view(len(a["slots"]), -1)[:, 0]
    given: Arguments = {"conv_state_indices": slots, "out": torch.empty_like(inputs)}
    if (tokens := len(inputs) // len(slots)) > 1:
        given |= {"query_start_loc": a["cu_seqlens"], "max_query_len": tokens}
    conv = partial(causal_conv1d_update, inputs, a["conv_state"], a["conv_weight"], None, "silu")

    def call(num_accepted: Tensor | None) -> Tensor:
        recurrence(conv(**given, num_accepted_tokens=num_accepted), num_accepted)
        return gated_norm(a, a["out"])

    return call
