"""Assertions shared by the op tests."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ebbtide import (
    deferred_delta_step,
    deferred_mamba_step,
    fused_delta_step,
    prefill_delta_rule,
    prefill_mamba,
    recurrent_delta_rule,
    selective_state_update,
)
from ebbtide.checks import oracle
from ebbtide.checks.mamba_cases import MambaCase

OPS = {"recurrent": recurrent_delta_rule, "step": fused_delta_step, "deferred": deferred_delta_step}
DELTA_OPS = OPS | dict.fromkeys(("prefill", "layer_prefill"), prefill_delta_rule)
SLOT_PER_TOKEN = ["recurrent", "step"]
MAMBA_OPS = {"update": selective_state_update, "deferred": deferred_mamba_step}
MAMBA_OPS["prefill"] = prefill_mamba
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
# A log entry is the product of two values that were each rounded to fp16.
LOG_ROUNDING = torch.finfo(torch.float16).eps


class RecordOp(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.call = func, args, kwargs


def draw(kind, case, device):
    ops = MAMBA_OPS if isinstance(case, MambaCase) else DELTA_OPS
    return ops[kind], getattr(case, kind)(device)


def small_heads(device):
    """Narrows a DeltaCase on the CPU, whose reference runs the same code for any head size."""
    return {"key_dim": 16, "value_dim": 16} if device == "cpu" else {}


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def changed(name, change):
    """Makes a bad argument out of good ones."""
    return lambda arguments: {name: change(arguments[name])}


def misaligned(state):
    return state.new_zeros(state.numel() + 1)[1:].view(state.shape)


def storage_bytes(tensor):
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def snapshot(arguments):
    """Copies all memory behind the arguments, padding included."""
    tensors = {
        name: x for name, x in oracle.by_name(arguments).items() if isinstance(x, torch.Tensor)
    }
    return {name: storage_bytes(x).clone() for name, x in tensors.items()}


def restore(arguments, saved):
    for name, content in saved.items():
        storage_bytes(oracle.by_name(arguments)[name]).copy_(content)


def assert_same_bytes(arguments, saved):
    for name, content in saved.items():
        assert torch.equal(storage_bytes(oracle.by_name(arguments)[name]), content), (
            f"{name} differs"
        )


def assert_repeatable(op, arguments, repeats, check=None):
    """Each run from the same memory leaves the same bytes. If given, `check` does the first run."""
    before = snapshot(arguments)
    if check:
        check(arguments)
    else:
        op(**arguments)
    first = snapshot(arguments)
    for _ in range(repeats):
        restore(arguments, before)
        op(**arguments)
        assert_same_bytes(arguments, first)


def assert_correct(op, arguments, share=oracle.ARITHMETIC_ERROR, measure=None):
    """The op matches float64, and changes no byte that the reference leaves alone."""
    before = snapshot(arguments)
    exact = oracle.expected(op, arguments)
    tensors = oracle.by_name(arguments)
    old = {name: tensors[name].double().clone() for name in exact}
    op(**arguments)

    results = {name: tensors[name].clone() for name in exact}
    for name, result in results.items():
        error = (measure or partial(oracle.error_in_tolerances, share=share))(result, exact[name])
        assert error <= 1, f"{name} is {error:.3g} tolerances from float64"
        kept = exact[name] == old[name]
        assert torch.equal(result.double()[kept], old[name][kept]), f"{name} changed elsewhere"

    # With the written views put back, the rest of their storage must be as it was.
    after = snapshot(arguments)
    for name in exact:
        view = tensors[name]
        original = before[name].view(view.dtype)
        view.copy_(original.as_strided(view.shape, view.stride(), view.storage_offset()))
    assert_same_bytes(arguments, before)
    restore(arguments, after)


def assert_passes_torchs_checks(function, arguments):
    """Checks the schema and the fake implementation of the op that `function` calls."""
    with RecordOp() as recorded:
        function(**arguments)
    op, args, _ = recorded.call
    finite = [x.nan_to_num() if torch.is_tensor(x) else x for x in args]
    checks = "test_schema", "test_faketensor"
    assert set(torch.library.opcheck(op, finite, test_utils=checks).values()) == {"SUCCESS"}
