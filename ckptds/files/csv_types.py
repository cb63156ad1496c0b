"""Column names, and the `types` of read_csv. Types are kept by name, so that blobs can hold them."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Set
from functools import partial
from typing import Any

import numpy as np

_TRUTH = {"true": True, "false": False, "1": True, "0": False}
_NUMPY_NAMES = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
]


def _boolean(text: str) -> bool:
    try:
        return _TRUTH[text.strip().lower()]
    except KeyError:
        raise ValueError from None


def _bounded(kind: Any, lowest: int, highest: int, text: str) -> Any:
    if not lowest <= (number := int(text)) <= highest:
        raise ValueError
    return kind(number)


def _numpy_parser(name: str) -> Callable[[str], Any]:
    kind = np.dtype(name).type
    if issubclass(kind, np.integer):
        return partial(_bounded, kind, np.iinfo(kind).min, np.iinfo(kind).max)
    return lambda text: kind(float(text))


PARSERS: dict[str, Callable[[str], Any]] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": _boolean,
    "bool_": lambda text: np.bool_(_boolean(text)),
    **{name: _numpy_parser(name) for name in _NUMPY_NAMES},
}
"""Each raises `ValueError` for text that is not of its type."""


def column_names(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | Set) else (None,)
    if not all(isinstance(each, str) for each in names):
        raise TypeError(f"{name} must be a list of column names, but got {reprlib.repr(value)}")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{name} must name at least one column, and none twice, but got {reprlib.repr(value)}")
    return tuple(map(str, names))


def column_types(name: str, value: Any) -> dict[str, str] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping) or not all(isinstance(column, str) for column in value):
        raise TypeError(f"{name} must be a dict from column names to types, but got {reprlib.repr(value)}")
    return {str(column): _type_name(f"{name}[{column!r}]", value[column]) for column in sorted(value)} or None


def _type_name(name: str, kind: Any) -> str:
    found = None
    if isinstance(kind, str):
        found = str(kind)
    elif any(kind is builtin for builtin in (str, int, float, bool)):
        found = kind.__name__
    elif isinstance(kind, np.dtype) or (isinstance(kind, type) and issubclass(kind, np.generic)):
        found = np.dtype(kind).name.replace("bool", "bool_")
    if found not in PARSERS:
        raise TypeError(
            f"{name} must be str, int, float, bool or a numpy integer, float or bool type, but got "
            f"{reprlib.repr(kind)}. For anything else, convert the column in a map."
        )
    return found
