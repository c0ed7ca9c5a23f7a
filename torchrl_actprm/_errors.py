"""The package's error and warning types, and the argument checks that raise them."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, get_args


class ActPRMError(ValueError):
    """A mistake in a user's input. The message names the cause and, where there is one, a fix."""


class ActPRMWarning(UserWarning):
    """The work goes on, but more slowly or less usefully than the user may expect."""


class ErrorHint(str):
    """Advice attached to an error that is no bug, such as a lack of memory. No traceback shows."""

    @classmethod
    def given(cls, error: BaseException) -> bool:
        return any(isinstance(note, cls) for note in getattr(error, "__notes__", ()))


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that a terminal obeys none of them."""
    controls = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def require(module: str, *, extra: str | None = None) -> None:
    """Refuse to go on without an extra's library. By default, the extra has the library's name."""
    if find_spec(module) is None:
        remedy = f'pip install "torchrl_actprm[{extra or module}]"'
        raise ActPRMError(f"{module} is not installed; run: {remedy}")


@contextmanager
def at(place: str) -> Iterator[None]:
    """Put a place before the message of a mistake."""
    try:
        yield
    except ActPRMError as error:
        raise ActPRMError(f"{place}: {error}") from error


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Refuse a value that is not finite or lies outside ``[low, high]``. ``None`` passes."""
    if isinstance(value, str):
        raise ActPRMError(f"{name} must be a number, not {value!r}")
    if value is not None and not (low <= value <= high and abs(value) != math.inf):
        wanted = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ActPRMError(f"{name} must be {wanted}, not {value}")


def check_choice(name: str, value: object, literal: Any) -> None:
    """Refuse a value that the ``Literal`` type does not list."""
    if value not in get_args(literal):
        raise ActPRMError(f"{name} must be one of {', '.join(get_args(literal))}, not {value!r}")
