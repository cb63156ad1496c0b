"""Packing a value of any size while holding only a little of it as bytes.

It goes over the value twice. The first pass checks everything, so that a refusal comes before a byte is written, and
finds the large arrays, which go ahead as chunks. The second packs the rest, a leaf at a time.
"""

import math
import struct
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import msgpack
import numpy as np

from ckptds.codec.arrays import Array, canonical_bytes
from ckptds.codec.envelope import Piece
from ckptds.codec.packing import INLINE_SIZE, TAGS, Packer, Unpackable, chunk_pieces, pack_value
from ckptds.codec.tags import Tag
from ckptds.errors import NotSerializableError

SLAB_SIZE = 8 * 2**20
"""The most of an array that is copied at once, when it has to be put in order or fetched from a device."""
_NUMBERS = frozenset({type(None), bool, int, float})
_RUN = 4096

Index = tuple[int | slice, ...]


class LazyBytes:
    """The content of another library's array, which is stored as a flat uint8 array.

    `fetch(index)` gives `array[index]` as a numpy array of any dtype, when that part is about to be written.
    """

    def __init__(self, shape: tuple[int, ...], itemsize: int, fetch: Callable[[Index], Array]) -> None:
        self.shape, self.itemsize, self.fetch = shape, itemsize, fetch


class _Slab(NamedTuple):
    fetch: Callable[[Index], Array]
    where: Index
    size: int

    def view(self) -> memoryview:
        return canonical_bytes(self.fetch(self.where))


class _Stretch(NamedTuple):
    data: memoryview

    def view(self) -> memoryview:
        return self.data


def _slabs(shape: tuple[int, ...], itemsize: int, fetch: Callable[[Index], Array], at: Index = ()) -> Iterator[_Slab]:
    """The parts of an array, in C order."""
    row = math.prod(shape[1:]) * itemsize
    if not shape or shape[0] * row <= SLAB_SIZE:
        yield _Slab(fetch, at, math.prod(shape) * itemsize)
    elif row > SLAB_SIZE and len(shape) > 1:
        for number in range(shape[0]):
            yield from _slabs(shape[1:], itemsize, fetch, (*at, number))
    else:
        step = max(SLAB_SIZE // row, 1)
        for start in range(0, shape[0], step):
            stop = min(start + step, shape[0])
            yield _Slab(fetch, (*at, slice(start, stop)), (stop - start) * row)


class Stream:
    """The pieces of a packed value. It can be read any number of times, so long as the value does not change.

    `convert` gets each part that the codec has no type for. It returns what to store in its place, or
    `NotImplemented`, or raises a `Refusal`. `name` stands for the value in messages.
    """

    def __init__(
        self, value: object, convert: Callable[[Any], Any] = lambda _: NotImplemented, name: str = "value"
    ) -> None:
        self._value, self._convert = value, convert
        checker = _Checker(convert)
        try:
            checker.lower(value, 0)
        except Unpackable as error:
            raise NotSerializableError(error.message(name)) from None
        self._chunks = checker.chunks

    def __iter__(self) -> Iterator[bytes | Piece]:
        yield from chunk_pieces(self._chunks)
        yield from _Writer(self._convert).pieces(self._value)


class _Converting(Packer):
    """Knows `LazyBytes` and `convert`, and cuts large arrays into slabs."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        super().__init__(_NUMBERS - {int})
        self.convert = convert

    def other(self, value: Any, depth: int) -> Any:
        if type(value) is LazyBytes:
            size = math.prod(value.shape) * value.itemsize
            content = self.add_chunks(_slabs(value.shape, value.itemsize, value.fetch)) if size else b""
            return [TAGS[Tag.ARRAY], "|u1", [size], content]
        if (converted := self.convert(value)) is NotImplemented:
            return super().other(value, depth)
        return self.lower(converted, depth)

    def split(self, array: Array) -> Any:
        return _slabs(array.shape, array.itemsize, lambda index: array[(*index, ...)])

    def set_(self, value: Any, depth: int) -> Any:
        """Whole, since members are sorted by their bytes."""
        return Packer(self.native).set_(value, depth)


class _Checker(_Converting):
    """Lowers everything, and keeps none of it. Keys and the items of arrays must need no converting."""

    def pairs(self, value: dict[Any, Any], depth: int) -> Any:
        Packer(self.native).lower_all(value, value.keys(), depth, lambda *_: "{a key}")
        return super().pairs(value, depth)

    def content(self, value: object, array: Array, depth: int, inline_size: int) -> Any:
        if array.dtype.hasobject:
            Packer(self.native).content(value, array, depth, inline_size)
        return super().content(value, array, depth, inline_size)

    def lower_all(self, container: Any, items: Collection[Any], depth: int, step: Callable[[Any, int], str]) -> Any:
        super().lower_all(container, (), depth, step)
        if not _NUMBERS.issuperset(map(type, items)):
            for number, item in enumerate(items):
                try:
                    self.lower(item, depth + 1)
                except Unpackable as error:
                    error.trail.append((container, step(container, number)))
                    raise
        return items


class _Shallow(Packer):
    """Lowers a container, and leaves its items as they are."""

    def lower_all(self, container: Any, items: Collection[Any], depth: int, step: Callable[[Any, int], str]) -> Any:
        return items


class _Writer:
    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self.leaves = _Converting(convert)
        self.containers = _Shallow(self.leaves.native)
        self.msgpack = msgpack.Packer()

    def pieces(self, value: Any) -> Iterator[bytes | Piece]:
        kind = type(value)
        if kind in (list, tuple, dict, OrderedDict) or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            yield from self.container(value)
        elif kind in (bytes, bytearray) and len(value) > INLINE_SIZE:
            if kind is bytearray:
                yield b"\x92" + self.msgpack.pack(TAGS[Tag.BYTEARRAY])
            yield struct.pack(">BI", 0xC6, len(value))
            yield _Stretch(memoryview(value))
        elif kind in _NUMBERS or kind is np.ndarray or (converted := self.leaves.convert(value)) is NotImplemented:
            yield self.msgpack.pack(self.leaves.lower(value, 0))
            self.leaves.chunks.clear()
        else:
            yield from self.pieces(converted)

    def container(self, value: Any) -> Iterator[bytes | Piece]:
        items = self.containers.lower(value, 0)
        if type(items) is dict:
            yield self.msgpack.pack_map_header(len(items))
            for key, item in items.items():
                yield self.msgpack.pack(key)
                yield from self.pieces(item)
            return
        yield self.msgpack.pack_array_header(len(items))
        tagged = type(value) is not list
        if tagged:
            yield self.msgpack.pack(items[0])
        for start in range(tagged, len(items), _RUN):
            run = items[start : start + _RUN]
            if _NUMBERS.issuperset(map(type, run)):
                yield pack_value(run)[len(self.msgpack.pack_array_header(len(run))) :]
            else:
                for item in run:
                    yield from self.pieces(item)
