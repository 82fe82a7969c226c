"""Drop-ins for the forward pass of flash-linear-attention (FLA), over `prefill_delta_rule`."""

from typing import Any

import torch
from torch import Tensor

from ebbtide.ops.delta import prefill_delta_rule
from ebbtide.ops.drop_in import refuse_gradient, require_packing, require_rank, require_same_tokens
from ebbtide.reference.delta import log_decay_of

Result = tuple[Tensor, Tensor | None]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """Gated DeltaNet, as FLA's function of this name, with no backward pass.

    Args:
        q, k: `[batch, tokens, key_heads, K]`.
        v: `[batch, tokens, value_heads, V]`.
        g, beta: `[batch, tokens, value_heads]`. g is the log decay.
        initial_state: `[sequences, value_heads, K, V]`, or `[..., V, K]` with `state_v_first`.
        cu_seqlens: `[sequences + 1]`, for a batch of one that holds several sequences.
        kwargs: With `use_gate_in_kernel`, g is raw, and goes with `A_log` and `dt_bias`.

    Returns:
        The output, shaped as v, and the last states in float32 if `output_final_state`.
    """
    _refuse_unserved(cp_context, return_intermediate_states, kwargs)
    require_rank("g", g, 3)
    gate = {}
    if kwargs.get("use_gate_in_kernel"):
        if kwargs.get("A_log") is None:
            raise ValueError("ebbtide: use_gate_in_kernel needs A_log")
        gate = {"A_log": kwargs["A_log"], "dt_bias": kwargs.get("dt_bias")}
    return _run(
        *(q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel),
        *(use_beta_sigmoid_in_kernel, allow_neg_eigval, cu_seqlens),
        v_first=state_v_first or kwargs.get("transpose_state_layout", False),
        **gate,
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """Kimi Delta Attention, as FLA's function of this name, with no backward pass.

    It is `chunk_gated_delta_rule` with g as `[batch, tokens, value_heads, K]`. With
    `use_gate_in_kernel`, `A_log` may be left out, and `lower_bound` selects the bounded gate.
    """
    _refuse_unserved(cp_context, return_intermediate_states, kwargs)
    require_rank("g", g, 4)
    gate: dict[str, Any] = {}
    if use_gate_in_kernel:
        if safe_gate and lower_bound is None:
            raise ValueError("ebbtide: safe_gate with use_gate_in_kernel needs lower_bound")
        A_log, bias = kwargs.get("A_log"), kwargs.get("dt_bias")
        if bias is not None and bias.shape == (g.shape[2] * g.shape[3],):
            bias = bias.reshape(g.shape[2:])
        gate["A_log"] = g.new_zeros(g.shape[2]) if A_log is None else A_log.flatten()
        gate |= {"dt_bias": bias, "lower_bound": lower_bound}
    return _run(
        *(q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel),
        *(use_beta_sigmoid_in_kernel, allow_neg_eigval, cu_seqlens),
        v_first=state_v_first or kwargs.get("transpose_state_layout", False),
        **gate,
    )


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    l2_norm: bool,
    raw_beta: bool,
    doubled_beta: bool,
    cu_seqlens: Tensor | None,
    *,
    v_first: bool,
    **gate: Any,
) -> Result:
    refuse_gradient(q, k, v, g, beta, initial_state, *gate.values())
    if doubled_beta and not raw_beta:
        raise ValueError("ebbtide: allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        require_rank(name, tensor, 4)
    require_rank("beta", beta, 3)
    require_same_tokens(q=q, k=k, v=v, g=g, beta=beta)
    if cu_seqlens is not None:
        require_packing(cu_seqlens, len(q))
    sequences = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    state = _working_state(initial_state, (sequences, *v.shape[2:], q.shape[3]), v_first, v.device)
    shape = v.shape
    q, k, v, g, beta = (x.flatten(0, 1) for x in (q, k, v, g, beta))

    # FLA can take g or beta raw by itself, but the op takes both raw or neither.
    if gate and not raw_beta:
        no_tokens = [x[:0] for x in (q, k, v, g, beta, state)]
        prefill_delta_rule(*no_tokens, **gate)  # An empty call checks the gate's arguments.
        g, gate = log_decay_of(g.float(), **gate).view(g.shape), {}
    elif raw_beta and not gate:
        beta = beta.float().sigmoid()
    out = prefill_delta_rule(
        *(q, k, v, g, beta, state),
        cu_seqlens=None if cu_seqlens is None else cu_seqlens.int(),
        beta_scale=2.0 if doubled_beta else 1.0,
        scale=scale,
        l2_norm=l2_norm,
        **gate,
    ).view(shape)
    if not output_final_state:
        return out, None
    return out, state if v_first else state.mT.contiguous()


def _working_state(
    initial: Tensor | None, shape: tuple[int, ...], v_first: bool, device: torch.device
) -> Tensor:
    state = torch.empty(shape, dtype=torch.float32, device=device)
    if initial is None:
        return state.zero_()
    as_given = state if v_first else state.mT
    if initial.shape != as_given.shape:
        raise ValueError(
            f"ebbtide: initial_state must have shape {list(as_given.shape)}, "
            f"got {list(initial.shape)}"
        )
    as_given.copy_(initial)
    return state


def _refuse_unserved(cp_context: object, intermediate_states: bool, kwargs: dict[str, Any]) -> None:
    asked = {
        "cp_context": cp_context is not None,
        "return_intermediate_states": intermediate_states,
        "head_first": kwargs.get("head_first"),
    }
    for name, wanted in asked.items():
        if wanted:
            raise NotImplementedError(f"ebbtide: {name} isn't supported")
