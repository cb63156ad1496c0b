"""What packing and unpacking agree on: the tags, and the limits.

What msgpack has no type for is an array whose first item is a tag: an extension value with no data.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Collection
from decimal import Decimal
from enum import IntEnum


class Tag(IntEnum):
    """Extension codes. They are part of the format; docs/format.md says what follows each."""

    TUPLE = 1
    DICT = 2
    ORDERED_DICT = 3
    SET = 4
    FROZENSET = 5
    NAMED_TUPLE = 6
    INT = 7
    COMPLEX = 8
    STR = 9
    BYTEARRAY = 10
    ARRAY = 11
    SCALAR = 12
    NUMPY_STR = 13
    NUMPY_BYTES = 14
    DTYPE = 15
    DATE = 16
    TIME = 17
    DATETIME = 18
    TIMEDELTA = 19
    DECIMAL = 20
    WITH_CHUNKS = 21
    CHUNK = 22  # Not a tag: the one extension that has data.
    PATH = 23
    PANDAS_TIME = 24


MAX_DEPTH = 200
MAX_LENGTH = 2**32 - 1  # msgpack's own, for one string or bytes object
# Each of these bounds work or memory that a few bytes of input could otherwise ask for.
MAX_NAMED_TUPLE_TYPES = 256
MAX_NAMED_TUPLE_FIELDS = 1024
MAX_EQUAL_HASHES = 1024

_QUICK_KEYS = frozenset({type(None), bool, int, float, str, bytes})


class Refusal(ValueError):
    """Part of a value is outside the format. The message completes "cannot encode x: " or "malformed: "."""


def check_attributes(names: Collection[object]) -> None:
    """Refuse attributes of an OrderedDict that would hide its methods."""
    if not all(type(name) is str and not hasattr(OrderedDict, name) for name in names):
        raise Refusal("an OrderedDict has an attribute that hides one of its own")


def check_hashes(keys: Collection[object]) -> None:
    """Refuse keys that would take quadratic time to put in a dict or a set."""
    if len(keys) <= MAX_EQUAL_HASHES and _QUICK_KEYS.issuperset(map(type, keys)):
        return
    if len(set(map(hash, keys))) == len(keys):
        return
    groups = defaultdict(list)
    for key in keys:
        groups[hash(key)].append(key)
    for group in groups.values():
        if len(group) > MAX_EQUAL_HASHES:
            raise Refusal(f"more than {MAX_EQUAL_HASHES} keys have the same hash")
        if len(group) > 1:
            _check_comparisons(group)


def _check_comparisons(parts: list[object]) -> None:
    """Comparing frozensets, or a decimal and an integer, can take as long as the square of their size."""
    size, slow = 0, False
    for part in parts:  # The list grows.
        size += 1 + (part.bit_length() // 8 if type(part) is int else 0)
        slow = slow or isinstance(part, frozenset | Decimal)
        if slow and size > MAX_EQUAL_HASHES:
            raise Refusal(
                f"keys that hold frozensets or decimals have the same hash, and more than {MAX_EQUAL_HASHES} parts"
            )
        if isinstance(part, tuple | frozenset):
            parts += part
