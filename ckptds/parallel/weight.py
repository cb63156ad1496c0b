"""A quick guess at an element's size, which keeps read-ahead small when elements are large."""

from itertools import islice
from typing import Any

_SAMPLE = 16
_STREAM_BYTES = 4 << 20


def weigh(value: Any, depth: int = 4) -> int:
    """Roughly how many bytes `value` holds. At least 1."""
    if issubclass(type(value), str | bytes | bytearray):
        return len(value) + 1
    if issubclass(type(value), tuple | list | dict) and value and depth:
        sample = list(islice(value.values() if isinstance(value, dict) else value, _SAMPLE))
        return sum(weigh(item, depth - 1) for item in sample) * len(value) // len(sample)
    try:
        size = value.nbytes if hasattr(type(value), "nbytes") else None
    except (RuntimeError, AttributeError):  # A sparse tensor does not say.
        size = None
    return size + 1 if type(size) is int else 32


def capacity_for(weight: int, most: int) -> int:
    """How many elements of this weight one inner dataset may read ahead."""
    return max(2, min(most, _STREAM_BYTES // weight))
