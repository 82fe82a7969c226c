"""Assertions shared by the op tests."""

import torch

from ebbtide import deferred_delta_step, fused_delta_step, recurrent_delta_rule
from ebbtide.checks import oracle

OPS = {"recurrent": recurrent_delta_rule, "step": fused_delta_step, "deferred": deferred_delta_step}
SLOT_PER_TOKEN = ["recurrent", "step"]


def draw(kind, case, device):
    return OPS[kind], getattr(case, kind)(device)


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


def assert_correct(op, arguments, share=oracle.ARITHMETIC_ERROR):
    """The op matches float64, and changes no byte that the reference leaves alone."""
    before = snapshot(arguments)
    exact = oracle.expected(op, arguments)
    tensors = oracle.by_name(arguments)
    old = {name: tensors[name].double().clone() for name in exact}
    op(**arguments)

    results = {name: tensors[name].clone() for name in exact}
    for name, result in results.items():
        error = oracle.error_in_tolerances(result, exact[name], share)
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
