"""Checks one call of each kind of kernel against float64.

`python -m ebbtide.checks.kernels FAMILY DEVICE` runs a family's checks, and stops at the first that
fails. It prints each name before running it, so that the caller knows which one crashed or hung.
"""

import sys
from collections.abc import Callable
from dataclasses import replace

import torch

from ebbtide import (
    commit_log,
    deferred_delta_step,
    deferred_mamba_step,
    export_states,
    flush_log,
    fused_delta_step,
    recurrent_delta_rule,
    selective_state_update,
)
from ebbtide.checks import (
    attention_oracle,
    mamba_prefill_oracle,
    oracle,
    prefill_oracle,
    split_oracle,
)
from ebbtide.checks.attention_cases import AttentionCase
from ebbtide.checks.delta_cases import DeltaCase
from ebbtide.checks.draw import NULL_SLOT, Arguments
from ebbtide.checks.mamba_cases import MambaCase
from ebbtide.ops.log import MAX_ENTRIES, fold_step
from ebbtide.reference import log as reference_log

_DECODE = DeltaCase(lengths=(1,), key_heads=16)
_VERIFY = replace(_DECODE, lengths=(4, 2, 4, 1), slot_columns=4)
_KDA_DECODE = replace(_DECODE, group=1, decay="bounded")
_KDA_VERIFY = replace(_VERIFY, group=1, decay="bounded")
_KDA_LONG_VERIFY = replace(_KDA_VERIFY, lengths=(8, 5), slot_columns=8)
_UNUSUAL = DeltaCase(lengths=(3, 5), group=3, key_dim=64, value_dim=32, dtype=torch.float16)
_OLMO_VERIFY = replace(_VERIFY, key_heads=2, group=1, key_dim=96, value_dim=192)
_LARGEST = replace(_UNUSUAL, key_heads=1, group=2, key_dim=256, value_dim=256)
_MAMBA_DECODE = MambaCase(lengths=(1, 1, 1), group=12)
_MAMBA_VERIFY = replace(_MAMBA_DECODE, lengths=(4, 2, 4, 1), slot_columns=4)
_MAMBA_UNUSUAL = replace(_MAMBA_VERIFY, group=3, dim=64, dstate=256, state_dtype=torch.float16)
_NARROW_VERIFY = replace(_VERIFY, state_dtype=torch.bfloat16)
_NARROW_KDA = replace(_KDA_LONG_VERIFY, state_dtype=torch.float16)
_NARROW_MAMBA = replace(_MAMBA_VERIFY, state_dtype=torch.float16)
_STEPS: dict[str, tuple[Callable[..., torch.Tensor], Callable[[torch.device], Arguments]]] = {
    "GDN decode": (fused_delta_step, _DECODE.step),
    "GDN verify": (fused_delta_step, _VERIFY.step),
    "GDN verify, FP8 out": (fused_delta_step, replace(_VERIFY, fp8=True).step),
    "KDA verify": (fused_delta_step, _KDA_VERIFY.step),
    "OLMo verify": (fused_delta_step, _OLMO_VERIFY.step),
    "step, heads of 256": (fused_delta_step, _LARGEST.step),
    "step, other shapes": (fused_delta_step, _UNUSUAL.step),
    "deferred decode": (deferred_delta_step, _DECODE.deferred),
    "deferred verify": (deferred_delta_step, _VERIFY.deferred),
    "KDA deferred decode": (deferred_delta_step, _KDA_DECODE.deferred),
    "KDA deferred verify": (deferred_delta_step, _KDA_VERIFY.deferred),
    "KDA deferred verify, 7 drafts": (deferred_delta_step, _KDA_LONG_VERIFY.deferred),
    "deferred verify, 16-bit state": (deferred_delta_step, _NARROW_VERIFY.deferred),
    "KDA deferred verify, 16-bit state": (deferred_delta_step, _NARROW_KDA.deferred),
    "OLMo deferred verify": (deferred_delta_step, _OLMO_VERIFY.deferred),
    "deferred, heads of 256": (deferred_delta_step, _LARGEST.deferred),
    "deferred, other shapes": (deferred_delta_step, _UNUSUAL.deferred),
    "recurrence": (recurrent_delta_rule, DeltaCase(lengths=(40, 3)).recurrent),
    "recurrence, other shapes": (recurrent_delta_rule, _UNUSUAL.recurrent),
    "recurrence, storing terms": (recurrent_delta_rule, DeltaCase((4, 4)).recurrent_with_terms),
    "Mamba-2 decode": (selective_state_update, _MAMBA_DECODE.update),
    "Mamba-2 verify": (selective_state_update, _MAMBA_VERIFY.update),
    "Mamba-2, other shapes": (selective_state_update, _MAMBA_UNUSUAL.update),
    "Mamba-2 deferred decode": (deferred_mamba_step, _MAMBA_DECODE.deferred),
    "Mamba-2 deferred verify": (deferred_mamba_step, _MAMBA_VERIFY.deferred),
    "Mamba-2 deferred, 16-bit state": (deferred_mamba_step, _NARROW_MAMBA.deferred),
    "Mamba-2 deferred, other shapes": (deferred_mamba_step, _MAMBA_UNUSUAL.deferred),
}
_PROMPTS = DeltaCase(lengths=(150, 17))
_PREFILLS = {
    "GDN prefill": _PROMPTS.prefill,
    "KDA prefill": replace(_PROMPTS, decay="bounded").prefill,
    "prefill with the conv and the norm": replace(_PROMPTS, key_heads=12).layer_prefill,
    "the same for KDA": replace(_PROMPTS, decay="channel", group=1).layer_prefill,
    "the same for short prompts": DeltaCase(lengths=(5, 3)).layer_prefill,
}
# A long prompt is cut into segments, and in a batch of many each warp takes two blocks.
_MAMBA_PROMPTS = MambaCase(lengths=(1100, 17), groups=1, group=2, dim=64, dstate=64)
_MAMBA_PREFILLS = {
    "Mamba-2 prefill": _MAMBA_PROMPTS,
    "Mamba-2 prefill, many prompts": replace(_MAMBA_PROMPTS, lengths=(70, 3, *[0] * 300)),
    "Mamba-2 prefill, fp16": replace(
        _MAMBA_PROMPTS, lengths=(70,), dstate=256, dtype=torch.float16
    ),
}
ATTENTION = {
    "attention decode and verify": AttentionCase(((1, 2000), (4, 17)), head_size=256),
    "attention prefill": AttentionCase(((150, 150), (20, 1500))),
}
_FLUSHES: dict[str, Callable[[torch.device], Arguments]] = {
    "commit and flush": _VERIFY.deferred,
    "KDA commit and flush": _KDA_VERIFY.deferred,
    "OLMo commit and flush": _OLMO_VERIFY.deferred,
    "commit and flush, heads of 256": replace(_LARGEST, slot_columns=5).deferred,
    "Mamba-2 commit and flush": _MAMBA_VERIFY.deferred,
}
_FOLDS: dict[str, Callable[[torch.device], Arguments]] = {
    "verify and fold": _VERIFY.deferred,
    "KDA verify and fold": _KDA_VERIFY.deferred,
    "Mamba-2 verify and fold": _MAMBA_VERIFY.deferred,
}
# These sequences' logs have every length, so some write back.
_DECODES, _VERIFIES = (
    tuple((n + 1) % (most + 1) for n in range(MAX_ENTRIES + 1)) for most in (1, 3)
)
_SPLIT_GDN = DeltaCase(_VERIFIES, key_heads=1, slot_columns=3, split=True)
_SPLIT_MAMBA = MambaCase(_VERIFIES, groups=1, group=3, slot_columns=3, split=True)
SPLIT_STEPS: dict[str, Callable[[torch.device], Arguments]] = {
    "split decode": replace(_SPLIT_GDN, lengths=_DECODES, slot_columns=1).deferred,
    "split verify": _SPLIT_GDN.deferred,
    "KDA split verify": replace(_SPLIT_GDN, key_heads=2, group=1, decay="bounded").deferred,
    "Mamba-2 split decode": replace(_SPLIT_MAMBA, lengths=_DECODES, slot_columns=1).deferred,
    "Mamba-2 split verify": _SPLIT_MAMBA.deferred,
}
_PORTABLE = (*_STEPS, *_FLUSHES, *_FOLDS)
NAMES = (*_PORTABLE, *SPLIT_STEPS, *_PREFILLS, *_MAMBA_PREFILLS, *ATTENTION)
_WIDE = [name for name in _PORTABLE if name.startswith("OLMo") or name.endswith("heads of 256")]
_MAMBA = [name for name in _PORTABLE if name.startswith("Mamba-2")]
# The checks that an engine runs at start-up. A failure costs only the layers of that family.
FAMILIES = {
    "delta": [name for name in _PORTABLE if name not in _WIDE + _MAMBA],
    "wide delta": _WIDE,
    "mamba": _MAMBA,
    "mamba prefill": list(_MAMBA_PREFILLS),
}


def error(name: str, device: torch.device) -> float:
    """Runs the named check, and gives its error as a share of the limit, so up to 1 passes."""
    if name in ATTENTION:
        return attention_oracle.error(ATTENTION[name].draw(device))
    if name in _PREFILLS:
        return prefill_oracle.error(_PREFILLS[name](device))
    if name in _MAMBA_PREFILLS:
        return mamba_prefill_oracle.error(_MAMBA_PREFILLS[name].prefill(device))
    if name in SPLIT_STEPS:
        return _split_error(SPLIT_STEPS[name](device))
    if name in _FLUSHES:
        return _flush_error(_FLUSHES[name](device))
    if name in _FOLDS:
        return _fold_error(_FOLDS[name](device))
    op, draw = _STEPS[name]
    return max(oracle.errors(op, draw(device)).values())


def _deferred_op(a: Arguments) -> Callable[..., torch.Tensor]:
    return deferred_delta_step if "q" in a else deferred_mamba_step


def _split_error(a: Arguments) -> float:
    """The first step splits the checkpoints, and the second finds them split."""
    first = split_oracle.error(_deferred_op(a), a)
    commit_log(a["log"], log_rows=a["log_rows"], num_accepted=a.get("num_accepted"))
    return max(first, split_oracle.error(_deferred_op(a), a))


def _flush_error(a: Arguments) -> float:
    """Steps, commits, exports one sequence into the unused null slot, and flushes."""
    log, rows, slots, accepted = (a[x] for x in ("log", "log_rows", "slots", "num_accepted"))
    spare, rewind = slots.new_full((1,), NULL_SLOT), slots.new_ones(1)
    _deferred_op(a)(**a)
    state, cursors = a["state"].double(), log.cursors.clone()
    keys, updates, scales, decays = (x.double() for x in log[:-1])
    exact = keys, updates, scales, decays, cursors
    reference_log.commit_log(cursors, rows, accepted)
    reference_log.write_log_states([state], *exact, rows[:1], slots[:1], spare, rewind, -1)
    reference_log.write_log_states([state], *exact, rows, slots, None, None, -1)
    commit_log(log, log_rows=rows, num_accepted=accepted)
    export_states(log, [a["state"]], spare, rewind=rewind, log_rows=rows[:1], slots=slots[:1])
    flush_log(log, [a["state"]], log_rows=rows, slots=slots)
    return max(map(oracle.error_in_tolerances, (a["state"], log.cursors), (state, cursors)))


def _fold_error(a: Arguments) -> float:
    """SGLang's verify: the conv's history goes to a scratch, and the step is folded at once."""
    log, slots, last = a["log"], a["slots"], a["cu_seqlens"].diff() - 1
    log.cursors.zero_()
    scratch = a["conv_state"].mT.new_zeros(len(log.cursors), *a["conv_state"].mT.shape[1:]).mT
    rows = torch.arange(len(slots), dtype=slots.dtype, device=slots.device)
    step = a | {"num_accepted": None, "conv_scratch": scratch, "log_rows": rows}
    errors = list(oracle.errors(_deferred_op(a), step).values())
    state = a["state"].double()
    keys, updates, scales, decays = (x.double() for x in log[:-1])
    reference_log.fold_step([state], keys, updates, scales, decays, slots, last, None, None, -1)
    fold_step(log, [a["state"]], slots, last)
    return max(oracle.error_in_tolerances(a["state"], state), *errors)


def _main(family: str, device: str) -> None:
    for name in FAMILIES[family]:
        print(name, flush=True)
        if not (share := error(name, torch.device(device))) <= 1:
            sys.exit(f"its error against float64 is {share:.3g} times the limit")


if __name__ == "__main__":
    _main(*sys.argv[1:])
