"""Turns what an engine raises into a message for the user."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ebbtide.harness.reports import CommandError

OUR_PREFIX = "ebbtide: "


@contextmanager
def explained(what_failed: str) -> Iterator[None]:
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        cause = " ".join(_cause(error).split())
        is_ours = cause.startswith(OUR_PREFIX)
        message = cause.removeprefix(OUR_PREFIX) if is_ours else f"{what_failed}: {cause}"
        raise CommandError(message) from None


def _cause(error: BaseException) -> str:
    if callable(errors := getattr(error, "errors", None)):  # pydantic's, whose text has all inputs
        return "; ".join(_problem(x["loc"], x["msg"]) for x in errors())
    if not str(error).strip():  # as from a bare assert
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} in {place.name}, at `{place.line}`"
    if isinstance(error, ValueError | OSError | AssertionError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _problem(field: tuple[object, ...], message: str) -> str:
    message = message.removeprefix("Value error, ").removeprefix("Assertion failed, ")
    return f"{'.'.join(map(str, field))}: {message}" if field else message
