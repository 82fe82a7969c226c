"""The gated delta rule, for GDN (a gate per head) and KDA (a gate per key channel)."""

from typing import Literal

import torch
from torch import Tensor

from ebbtide.ops.library import register_reference
from ebbtide.ops.log import StateLog
from ebbtide.reference import deferred
from ebbtide.reference import delta as reference

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
KEY_DIMS = (16, 32, 64, 96, 128, 256)
VALUE_DIMS = (16, 32, 64, 128, 192, 256)
MAX_LOGGED_GATE_CHANNELS = 128  # the longest keys that a log takes with a gate for each channel
CONV_WIDTHS = (2, 3, 4)
MAX_STEP_TOKENS = reference.MAX_STEP_TOKENS

register_reference("recurrent_delta_rule", reference.recurrent_delta_rule)
register_reference("prefill_delta_rule", reference.prefill_delta_rule)
register_reference("fused_delta_step", reference.fused_delta_step)
register_reference("deferred_delta_step", deferred.deferred_delta_step)


def recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    num_accepted: Tensor | None = None,
    null_slot: int = -1,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    scale: float | None = None,
    l2_norm: bool = True,
    update_state: bool = True,
    scratch: Tensor | None = None,
    scratch_rows: Tensor | None = None,
    scratch_updates: Tensor | None = None,
    scratch_keys: Tensor | None = None,
    scratch_log_decays: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Runs `S = exp(g) S; S += beta (v - S k) k'; o = S q` over each sequence's tokens.

    Args:
        q, k: `[tokens, key_heads, K]`.
        v: `[tokens, value_heads, V]`.
        g: Log decay, `[tokens, value_heads]` or `[tokens, value_heads, K]`.
        beta: `[tokens, value_heads]`.
        state: The pool, `[pool_slots, value_heads, V, K]`.
        slots: int32. `[sequences]` updates those slots in place. `[sequences, columns]` starts
            from column `num_accepted - 1` and stores the state after token t in column t.
        cu_seqlens: int32 `[sequences + 1]`. By default, sequences have equal lengths.
        null_slot: A slot that marks padding, as negative ones do.
        A_log: `[value_heads]`. When given, g and beta are raw, and the gates are computed here.
        dt_bias: Added to a raw g; shaped as one token of it.
        lower_bound: Selects KDA's bounded gate.
        scale: Multiplies q; `K ** -0.5` by default.
        update_state: False leaves the pool as it is.
        scratch: `[rows, max_tokens, value_heads, V, K]`, for the state after each token.
        scratch_rows: int32 `[sequences]`, each sequence's row of `scratch`.
        scratch_updates, scratch_keys, scratch_log_decays: In place of `scratch`, these receive each
            token's terms of `S = exp(log_decay) S + update key'`. They need GDN's gate. They are
            float32 `[rows, max_tokens, value_heads]`, with a last axis of V for the updates and K
            for the keys.

    Returns:
        `out`, shaped as v. docs/reference/ops.md has the gate formulas, layouts and padding rules.
    """
    if out is None:
        out = v.new_empty(v.shape)
    torch.ops.ebbtide.recurrent_delta_rule.default(
        *(out, state, q, k, v, g, beta, slots, cu_seqlens, num_accepted, A_log, dt_bias),
        *(lower_bound, beta_scale, _query_scale(q, scale), l2_norm, null_slot),
        *(update_state, scratch, scratch_rows, scratch_updates, scratch_keys, scratch_log_decays),
    )
    return out


def prefill_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
    null_slot: int = -1,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    scale: float | None = None,
    l2_norm: bool = True,
    algorithm: Literal["auto", "chunked", "recurrent"] = "auto",
    conv_state: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gate: Literal["silu", "sigmoid"] = "silu",
    out_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`recurrent_delta_rule` for prompts, chunked on tensor cores where the GPU and shapes allow.

    Args:
        slots: int32 `[sequences]`, the slots that are updated in place.
        has_initial_state: bool `[sequences]`. Where it is false, the state starts from zeros.
        checkpoint_offsets: int32 `[sequences]`. The state after that many tokens is stored too.
        checkpoint_slots: int32 `[sequences]`, where those states go.
        algorithm: "chunked" needs Hopper, bf16 and heads of 128, and rounds its operands to bf16.
        conv_state: With `conv_weight`, adds the conv of `fused_delta_step`, and its `conv_bias`.
        z: With `norm_weight`, adds the gated norm of `fused_delta_step`, and its `out_scale`.
    """
    out = _output(out, v, out_scale)
    torch.ops.ebbtide.prefill_delta_rule.default(
        *(out, state, q, k, v, g, beta, slots, cu_seqlens, A_log, dt_bias),
        *(lower_bound, beta_scale, _query_scale(q, scale), l2_norm, null_slot),
        *(has_initial_state, checkpoint_offsets, checkpoint_slots, algorithm),
        *(z, norm_weight, norm_eps, _is_sigmoid(gate), out_scale),
        *(conv_state, conv_weight, conv_bias),
    )
    return out


def fused_delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    z: Tensor,
    norm_weight: Tensor,
    norm_eps: float = 1e-6,
    gate: Literal["silu", "sigmoid"] = "silu",
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    num_accepted: Tensor | None = None,
    null_slot: int = -1,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    scale: float | None = None,
    l2_norm: bool = True,
    out_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A layer's decode or verify step, of up to 16 tokens a sequence, in one launch.

    q, k and v pass through a causal conv and SiLU, then `recurrent_delta_rule`, whose arguments
    mean the same here. The result is `rms_norm(o) * norm_weight * gate(z)`.

    Args:
        conv_state: `[pool_slots, channels, columns]`, with channels ordered q, k, v.
        conv_weight: `[channels, width]`.
        conv_bias: `[channels]`.
        z: Shaped as v.
        norm_weight: `[V]`.
        out_scale: One float32. When given, the result is divided by it and stored as FP8 e4m3.
    """
    out = _output(out, v, out_scale)
    torch.ops.ebbtide.fused_delta_step.default(
        *(out, state, q, k, v, g, beta, slots, cu_seqlens, num_accepted, A_log, dt_bias),
        *(lower_bound, beta_scale, _query_scale(q, scale), l2_norm, null_slot),
        *(conv_state, conv_weight, conv_bias, z, norm_weight, norm_eps, _is_sigmoid(gate)),
        out_scale,
    )
    return out


def deferred_delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    log: StateLog,
    layer: int = 0,
    log_rows: Tensor | None = None,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    z: Tensor,
    norm_weight: Tensor,
    norm_eps: float = 1e-6,
    gate: Literal["silu", "sigmoid"] = "silu",
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    num_accepted: Tensor | None = None,
    null_slot: int = -1,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    scale: float | None = None,
    l2_norm: bool = True,
    out_scale: Tensor | None = None,
    conv_scratch: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`fused_delta_step` on a checkpoint and a log, which rarely has to write the state.

    Step each of the log's layers once, with the same lengths, and then call `commit_log`.

    Args:
        state: The pool of checkpoints.
        log: Receives an entry for each token, so its capacity limits a sequence's new tokens.
        layer: Which of the log's layers this is.
        log_rows: int32 `[sequences]`. By default, sequence n uses row n.
        slots: int32 `[sequences]`. A verify too needs only one slot for each sequence.
        num_accepted: int32 `[sequences]`, how many tokens of the previous step were accepted. Pass
            it whenever tokens may be rejected: it selects the conv history to start from.
        conv_scratch: `[log's rows, channels, columns]`, in place of `num_accepted`. It receives
            the conv history after each token, and `conv_state` is only read.
    """
    out = _output(out, v, out_scale)
    torch.ops.ebbtide.deferred_delta_step.default(
        *(out, state, q, k, v, g, beta, slots, cu_seqlens, num_accepted, A_log, dt_bias),
        *(lower_bound, beta_scale, _query_scale(q, scale), l2_norm, null_slot),
        *(conv_state, conv_weight, conv_bias, z, norm_weight, norm_eps, _is_sigmoid(gate)),
        *(out_scale, *log, log_rows, layer, conv_scratch),
    )
    return out


def _output(out: Tensor | None, v: Tensor, out_scale: Tensor | None) -> Tensor:
    if out is not None:
        return out
    return v.new_empty(v.shape, dtype=v.dtype if out_scale is None else torch.float8_e4m3fn)


def _is_sigmoid(gate: str) -> bool:
    if gate not in ("silu", "sigmoid"):
        raise ValueError(f"ebbtide: gate must be 'silu' or 'sigmoid', got {gate!r}")
    return gate == "sigmoid"


def _query_scale(q: Tensor, scale: float | None) -> float:
    if scale is not None:
        return scale
    # A malformed q is left for the op to refuse.
    return max(int(q.shape[-1]), 1) ** -0.5 if q.ndim else 1.0
