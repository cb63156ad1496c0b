"""What packing and unpacking agree on: the tags, and the limits.

What msgpack has no type for is an array whose first item is a tag: an extension value with no data.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection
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


MAX_DEPTH = 200
MAX_LENGTH = 2**32 - 1  # msgpack's own, for one string or bytes object
# Each of these bounds work or memory that a few bytes of input could otherwise ask for.
MAX_NAMED_TUPLE_TYPES = 256
MAX_NAMED_TUPLE_FIELDS = 1024
MAX_EQUAL_HASHES = 1024


class Refusal(ValueError):
    """Part of a value is outside the format. The message completes "cannot encode x: " or "malformed: "."""


def check_attributes(names: Collection[object]) -> None:
    """Refuse attributes of an OrderedDict that would hide its methods."""
    if not all(type(name) is str and not hasattr(OrderedDict, name) for name in names):
        raise Refusal("an OrderedDict has an attribute that hides one of its own")


def check_hashes(keys: Collection[object]) -> None:
    """Refuse keys that would take quadratic time to put in a dict or a set."""
    if len(keys) > MAX_EQUAL_HASHES and max(Counter(map(hash, keys)).values()) > MAX_EQUAL_HASHES:
        raise Refusal(f"more than {MAX_EQUAL_HASHES} keys have the same hash")
