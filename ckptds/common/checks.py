"""Argument checks. Each takes the argument's name and value, and returns the value in its one canonical form."""

import math
import operator
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ckptds.codec.values import pack_value
from ckptds.errors import NotSerializableError

Check = Callable[[str, Any], Any]

AUTOTUNE = -1


def anything(name: str, value: Any) -> Any:
    return value


def integer(minimum: int | None = None, maximum: int | None = None) -> Check:
    def check(name: str, value: Any) -> int:
        try:
            if isinstance(value, bool | np.bool_):
                raise TypeError
            number = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, but got {reprlib.repr(value)}") from None
        if minimum is not None and number < minimum:
            raise ValueError(f"{name} must be at least {minimum}, but got {number}")
        if maximum is not None and number > maximum:
            raise ValueError(f"{name} must be at most {maximum}, but got {number}")
        return number

    return check


whole = integer()
natural = integer(0)
positive = integer(1)


def optional(check: Check, default: Any = None) -> Check:
    return lambda name, value: default if value is None else check(name, value)


seed = optional(whole, 0)


def tunable(name: str, value: Any) -> int:
    """A positive count, or AUTOTUNE."""
    return AUTOTUNE if whole(name, value) == AUTOTUNE else int(positive(name, value))


def amount(name: str, value: Any) -> int | float:
    """A finite number that is not negative, such as a count of tokens or of seconds."""
    if type(value) is not int:
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if type(value) not in (int, float):
            raise TypeError(f"{name} must be a number, but got {reprlib.repr(value)}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but got {value}")
    number: int | float = value
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, but got {reprlib.repr(value)}")
    return bool(value)


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be callable, but got {reprlib.repr(value)}")
    return value


def one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, but got {reprlib.repr(value)}")
        return value

    return check


def plain(name: str, value: Any) -> Any:
    """Anything that the codec can store."""
    if value is not None:
        try:
            pack_value(value)
        except NotSerializableError as error:
            raise TypeError(f"{name} must be a plain value: {error}") from None
    return value
