"""Digests of in-memory data that are the same in every process, whatever the layout, dict order or hash seed.

What is hashed is part of the blob format.
"""

import contextlib
import struct
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np
import xxhash

from ckptds.codec.values import pack_value
from ckptds.errors import NotSerializableError

MAX_BYTES = 16 * 2**20
"""Arrays and strings that are larger than this, together, are sampled."""
MAX_ITEMS = 65_536
"""Longer containers are sampled."""
_BLOCKS, _BLOCK_BYTES = 256, 4096
MAX_NESTING = 32
SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def content_digest(value: Any, max_items: int = MAX_ITEMS) -> str:
    return _Hasher(max_items, {}).digest(value, MAX_BYTES, 0).hex()


def examine(value: Any) -> tuple[str, bool]:
    """`content_digest`, and whether it passed over something that `identity.data` would see."""
    hasher = _Hasher(MAX_ITEMS, {})
    digest = hasher.digest(value, MAX_BYTES, 0).hex()
    sampled_early = hasher.sampled and hasher.array_bytes <= MAX_BYTES
    return digest, hasher.met_objects or hasher.visits_left <= 0 or sampled_early


def array_digest(array: Any, budget: int) -> bytes:
    """Of an array, which is sampled if it has more than `budget` bytes."""
    return _Hasher(MAX_ITEMS, {}).digest(array, max(budget, _BLOCK_BYTES), 0)


class LazyArray:
    """An array that is read in pieces. Its digest is that of the same array in memory.

    Besides these, it has `flat`, which takes an index or a slice, and `[name]` for a field of its records.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    size: int
    nbytes: int


def evenly(length: int, count: int) -> Sequence[int]:
    """Up to `count` indices spread over `range(length)`, with the first and the last among them."""
    return range(length) if length <= count else [i * (length - 1) // (count - 1) for i in range(count)]


class _Hasher:
    def __init__(self, max_items: int, ranks: dict[int, tuple[bytes, Any]]) -> None:
        self.ranks = ranks
        self.max_items = max_items
        self.visits_left = 8 * max_items  # Bounds the work on deep, shared or cyclic containers.
        self.array_bytes = 0
        self.sampled = self.met_objects = False

    def digest(self, value: Any, budget: int, depth: int) -> bytes:
        self.visits_left -= 1
        if isinstance(value, np.ndarray | LazyArray):
            parts = self._array(value, budget, depth)
        elif isinstance(value, list | tuple | dict | set | frozenset):
            parts = [b"%s %d" % (container_name(value), len(value))]
            if depth < MAX_NESTING and self.visits_left > 0:
                parts += self._container(value, budget, depth + 1)
        else:
            parts = [self._scalar(value)]
        return xxhash.xxh3_64_digest(b"".join(parts))

    def _container(self, value: Any, budget: int, depth: int) -> list[bytes]:
        if isinstance(value, list | tuple):
            return self._items(value, budget, depth)
        keys = sorted(value) if set(map(type, value)) in ({str}, {int}) else sorted(value, key=self._rank)
        parts = self._items(keys, budget, depth)
        return parts + self._items([value[key] for key in keys], budget, depth) if isinstance(value, dict) else parts

    def _rank(self, key: Any) -> bytes:
        """A key's own digest, to sort by. It is kept, or each level of nested sets would double the work."""
        if id(key) not in self.ranks:
            self.ranks[id(key)] = _Hasher(MAX_ITEMS, self.ranks).digest(key, MAX_BYTES, 0), key
        return self.ranks[id(key)][0]

    def _items(self, items: Any, budget: int, depth: int) -> list[bytes]:
        chosen = [items[i] for i in evenly(len(items), self.max_items)]
        if SCALARS.issuperset(map(type, chosen)):
            with contextlib.suppress(OverflowError, ValueError):
                return [xxhash.xxh3_64_digest(msgpack.packb(item)) for item in chosen]
        return [self.digest(item, max(budget // len(chosen), _BLOCK_BYTES), depth) for item in chosen]

    def _array(self, array: Any, budget: int, depth: int) -> list[bytes]:
        dtype = array.dtype
        parts = [repr(array.shape).encode()]
        if dtype.names:
            for name in dtype.names:
                parts.append(name.encode(errors="surrogatepass") + self.digest(array[name], budget, depth + 1))
            return parts
        parts.append(str(dtype).encode())
        contiguous = isinstance(array, np.ndarray) and array.flags.c_contiguous
        flat = array.reshape(-1) if contiguous and dtype.itemsize else array.flat
        if dtype.hasobject or dtype.kind == "T":
            return parts + (self._items(flat, budget, depth + 1) if depth < MAX_NESTING else [])
        blocks = [slice(None)]
        self.array_bytes += array.nbytes
        if array.nbytes > budget:
            self.sampled = True
            size = max(_BLOCK_BYTES // dtype.itemsize, 1)
            count = min(_BLOCKS, max(budget // _BLOCK_BYTES, 2))
            blocks = [slice(start, start + size) for start in evenly(array.size - size + 1, count)]
        for block in blocks:
            piece = flat[block]
            if dtype.char in "gG":  # Long doubles carry padding bytes that may hold anything.
                piece = piece.astype(np.complex128)
            parts.append(xxhash.xxh3_64_digest(piece.tobytes()))
        return parts

    def _scalar(self, value: Any) -> bytes:
        if (packed := packed_scalar(value)) is not None:
            return packed
        self.met_objects = True
        return type(value).__qualname__.encode()


def container_name(value: Any) -> bytes:
    kind = next(kind for kind in (list, tuple, dict, set, frozenset) if isinstance(value, kind))
    return (kind.__name__ + "".join(getattr(type(value), "_fields", ()))).encode()


def packed_scalar(value: Any) -> bytes | None:
    """None for an object that the codec of format 1 cannot store, whatever the codec has learnt since."""
    if type(value).__module__ not in ("builtins", "datetime", "decimal") and not isinstance(
        value, np.generic | np.dtype
    ):
        return None
    if type(value) is float:
        return b"float" + struct.pack("<d", value)
    if type(value) is range:
        return pack_value(("range", value.start, value.stop, value.step))
    try:
        return pack_value(value)
    except NotSerializableError:
        return None
