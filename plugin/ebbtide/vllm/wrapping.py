"""Runs our code around a method of vLLM's."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def precede(owner: type, name: str, hook: Callable[..., object]) -> None:
    surround(owner, name, lambda *args, **kwargs: nullcontext(hook(*args, **kwargs)))


@functools.cache  # so that a hook is attached once
def surround(owner: type, name: str, hook: Callable[..., AbstractContextManager[Any]]) -> None:
    """`hook` gets the method's arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        with hook(*args, **kwargs):
            return method(*args, **kwargs)

    setattr(owner, name, hooked)
