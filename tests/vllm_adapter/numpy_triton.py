"""Runs the source of vLLM's integer Triton kernels on NumPy, for tests that launch thousands.

Triton's interpreter checks types at every operation, which would be most of a step's time. Here
every value is an int64. test_toy_worker.py holds the results against that interpreter's.
"""

import inspect
import itertools
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace

import numpy as np
import torch
from triton._C.libtriton import interpreter as memory
from triton.runtime.interpreter import InterpretedFunction


class Integers(np.ndarray):
    def to(self, kind):
        return Pointers(self, kind.element) if isinstance(kind, PointerType) else self

    def __floordiv__(self, divisor):
        """Triton rounds towards zero."""
        return np.floor_divide(self - np.fmod(self, divisor), divisor)


def integers(values):
    return np.asarray(values, np.int64).view(Integers)


@dataclass
class PointerType:
    element: np.dtype


@dataclass
class Pointers:
    addresses: Integers
    element: np.dtype

    def __add__(self, offsets):
        return Pointers(self.addresses + offsets * self.element.itemsize, self.element)

    def __getitem__(self, axes):
        return Pointers(self.addresses[axes], self.element)

    def access(self, values, mask):
        """The addresses, values and mask, as Triton's loads and stores take them."""
        shape = self.addresses.shape
        return (
            self.addresses.view(np.uint64),
            np.full(shape, integers(values).astype(self.element)),
            np.full(shape, mask, np.bool_),
        )


def load(pointers, mask=True, other=0):
    addresses, others, mask = pointers.access(other, mask)
    return integers(memory.load(addresses, mask, others, pointers.element))


def store(pointers, values, mask=True):
    memory.store(*pointers.access(values, mask))


_program = [0, 0, 0]
LANGUAGE = SimpleNamespace(
    arange=lambda start, end: integers(np.arange(start, end)),
    cdiv=lambda a, b: (a + b - 1) // b,
    load=load,
    maximum=np.maximum,
    minimum=np.minimum,
    pointer_type=PointerType,
    program_id=lambda axis: integers(_program[axis]),
    store=store,
    where=lambda *arguments: integers(np.where(*arguments)),
    **{name: np.dtype(name) for name in ("int32", "int64", "uint8", "uint16", "uint32", "uint64")},
)


def on_numpy(jitted):
    """The plain function behind `triton.jit`, with `tl` and the functions it calls replaced."""
    function = jitted.fn
    names = function.__globals__ | {"tl": LANGUAGE}
    for name in function.__code__.co_names:
        if isinstance(names.get(name), InterpretedFunction):
            names[name] = on_numpy(names[name])
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


def as_argument(value):
    if isinstance(value, torch.Tensor):
        return Pointers(integers(value.data_ptr()), value.numpy().dtype)
    return value


class Kernel:
    def __init__(self, jitted):
        self.function = on_numpy(jitted)
        self.parameters = inspect.signature(self.function).parameters

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            args = list(map(as_argument, args))
            kwargs = {name: as_argument(x) for name, x in kwargs.items() if name in self.parameters}
            for program in itertools.product(*map(range, (*grid, 1, 1)[:3])):
                _program[:] = program
                self.function(*args, **kwargs)

        return launch
