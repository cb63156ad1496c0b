"""From a value to msgpack."""

import datetime
import decimal
import struct
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Protocol

import msgpack
import numpy as np

from ckptds.codec import arrays, named_tuples, pandas_times, stdlib
from ckptds.codec.arrays import Array
from ckptds.codec.dtypes import describe_dtype
from ckptds.codec.envelope import Piece
from ckptds.codec.tags import MAX_DEPTH, MAX_LENGTH, MAX_NAMED_TUPLE_TYPES, Refusal, Tag, check_attributes, check_hashes
from ckptds.errors import NotSerializableError

# The bytes of a larger array go in chunks ahead of the value, where neither side has to pass them through msgpack.
INLINE_SIZE = 64 * 1024
CHUNK_SIZE = 2**30

TAGS = {tag: msgpack.ExtType(int(tag), b"") for tag in Tag}
_TUPLE = TAGS[Tag.TUPLE]  # Every snapshot is made of these, and looking up an enum member is not free.
_ALWAYS_NATIVE = frozenset({type(None), bool, float})
_USUALLY_NATIVE = _ALWAYS_NATIVE | {int, str, bytes}
_ONLY_STR = frozenset({str})


def pack_value(value: object) -> bytes:
    """Return `value` as one msgpack value. The bytes are the same in every process."""
    pieces = pack_pieces(value)
    if len(pieces) == 1 and isinstance(pieces[0], bytes):
        return pieces[0]
    return b"".join([piece if isinstance(piece, bytes) else piece.view() for piece in pieces])


def pack_pieces(value: object) -> list[bytes | Piece]:
    """Return what `pack_value` joins. Large arrays are not copied yet, but everything has been checked."""
    try:
        try:
            return Packer(_USUALLY_NATIVE).pack(value)
        except _RareLeaf:
            return Packer(_ALWAYS_NATIVE).pack(value)
    except Unpackable as error:
        raise NotSerializableError(error.message()) from None


class _RareLeaf(Exception):
    """msgpack met a huge integer, a lone surrogate or 4 GiB of bytes. Looking for those first would be slow."""


class Unpackable(Exception):
    """A refusal on its way out, collecting each container it leaves and the step that led into it."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.trail: list[tuple[object, str]] = []

    def message(self, name: str = "value") -> str:
        path, reason, entered = name, self.reason, set()
        for container, step in reversed(self.trail):
            if id(container) in entered:
                reason = "it contains itself"
                break
            entered.add(id(container))
            path += step
        return f"cannot encode {path if len(path) < 400 else path[:200] + '...' + path[-100:]}: {reason}."


class Chunk(Piece, Protocol):
    @property
    def size(self) -> int: ...


def chunk_pieces(chunks: Sequence[Chunk]) -> Iterator[bytes | Piece]:
    """All that goes ahead of a value with these chunks."""
    if chunks:
        yield struct.pack(">BI3B", 0xDD, len(chunks) + 2, 0xC7, 0, Tag.WITH_CHUNKS)
    for chunk in chunks:
        yield struct.pack(">BIB", 0xC9, chunk.size, Tag.CHUNK)
        yield chunk


class _Chunk:
    """Bytes `start` to `stop` of an array. One that needs a copy is copied only when its turn comes."""

    def __init__(self, array: Array, start: int, stop: int) -> None:
        self.array, self.start, self.stop, self.size = array, start, stop, stop - start

    def view(self) -> memoryview:
        row_size = self.array.nbytes // len(self.array)
        first, last = self.start // row_size, -(-self.stop // row_size)
        return arrays.canonical_bytes(self.array[first:last])[self.start - first * row_size :][: self.size]


class Packer:
    """Turns a value into a tree of what msgpack has types for. Leaves of a `native` type go in unexamined."""

    __slots__ = ("chunks", "named_tuple_types", "native")

    def __init__(self, native: frozenset[type]) -> None:
        self.native = native
        self.chunks: list[Chunk] = []
        self.named_tuple_types: set[tuple[str, tuple[str, ...]]] = set()

    def pack(self, value: object) -> list[bytes | Piece]:
        packed = self.dump(self.lower(value, 0))
        return [*chunk_pieces(self.chunks), packed] if self.chunks else [packed]

    def dump(self, tree: object) -> bytes:
        try:
            packed: bytes = msgpack.Packer().pack(tree)
        except (OverflowError, ValueError) as error:
            if self.native is _USUALLY_NATIVE:
                raise _RareLeaf from None
            raise Unpackable(f"msgpack cannot hold it ({error})") from None
        return packed

    def lower(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in self.native:
            return value
        try:
            return _LOWERERS.get(kind, type(self).other)(self, value, depth)
        except Refusal as refusal:
            raise Unpackable(str(refusal)) from None
        except RecursionError:
            raise Unpackable("it is nested too deep for what is left of Python's call stack") from None

    def other(self, value: Any, depth: int) -> Any:
        return _find_lowerer(value)(self, value, depth)

    def lower_all(self, container: Any, items: Collection[Any], depth: int, step: Callable[[Any, int], str]) -> Any:
        if depth >= MAX_DEPTH:
            raise Refusal(f"it is nested more than {MAX_DEPTH} deep")
        native = self.native
        if native.issuperset(map(type, items)):
            return items
        lowered: list[Any] = []
        try:
            for item in items:
                lowered.append(item if type(item) in native else self.lower(item, depth + 1))
        except Unpackable as error:
            error.trail.append((container, step(container, len(lowered))))
            raise
        return lowered

    def list_(self, value: list[Any], depth: int) -> Any:
        return self.lower_all(value, value, depth, _index_step)

    def tuple_(self, value: tuple[Any, ...], depth: int) -> Any:
        return [_TUPLE, *self.lower_all(value, value, depth, _index_step)]

    def named_tuple(self, value: Any, depth: int) -> Any:
        name, fields = type(value).__name__, tuple(value._fields)
        if getattr(value, "__dict__", None) or len(fields) != len(value):
            raise Refusal(f"this {name} holds more than its fields")
        named_tuples.note_written(type(value))
        self.named_tuple_types.add((name, fields))
        if len(self.named_tuple_types) > MAX_NAMED_TUPLE_TYPES:
            raise Refusal(f"the value has more than {MAX_NAMED_TUPLE_TYPES} types of named tuple")
        return [TAGS[Tag.NAMED_TUPLE], name, list(fields), *self.lower_all(value, tuple(value), depth, _field_step)]

    def dict_(self, value: dict[Any, Any], depth: int) -> Any:
        # Stock msgpack opens only maps whose keys are strings.
        if _ONLY_STR.issuperset(map(type, value)) and (str in self.native or all(map(_is_utf8, value))):
            items = value.values()
            lowered = self.lower_all(value, items, depth, _value_step)
            return value if lowered is items else dict(zip(value, lowered, strict=True))
        return [TAGS[Tag.DICT], *self.pairs(value, depth)]

    def ordered_dict(self, value: OrderedDict[Any, Any], depth: int) -> Any:
        # Attributes come along, since PyTorch keeps a state dict's layer versions in one.
        check_attributes(vars(value))
        [attributes] = self.lower_all(value, [vars(value) or None], depth, lambda *_: ".__dict__")
        return [TAGS[Tag.ORDERED_DICT], attributes, *self.pairs(value, depth)]

    def pairs(self, value: dict[Any, Any], depth: int) -> Any:
        check_hashes(value)
        return self.lower_all(value, list(chain.from_iterable(value.items())), depth, _pair_step)

    def set_(self, value: set[Any] | frozenset[Any], depth: int) -> Any:
        check_hashes(value)
        members = self.lower_all(value, value, depth, lambda *_: "{a member}")
        return [TAGS[Tag.SET if type(value) is set else Tag.FROZENSET], *sorted(members, key=self.dump)]

    def int_(self, value: int, depth: int) -> Any:
        if -(2**63) <= value < 2**64:
            return value
        return [TAGS[Tag.INT], value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True)]

    def str_(self, value: str, depth: int) -> Any:
        data = _within_limit(value.encode("utf-8", "surrogatepass"))
        return value if _is_utf8(value) else [TAGS[Tag.STR], data]

    def array(self, value: Array, depth: int) -> Any:
        array = np.asarray(value)
        description = self.description(array.dtype)
        return [TAGS[Tag.ARRAY], description, list(array.shape), self.content(value, array, depth, INLINE_SIZE)]

    def scalar(self, value: Any, depth: int) -> Any:
        array = np.asarray(value)
        if array.dtype.type is not type(value):
            raise Refusal(_subclass_reason(type(value), array.dtype.type))
        # Where both are 64 bits, long and long long have equal dtypes, yet are different scalar types.
        twin = [array.dtype.char] if type(value) in (np.longlong, np.ulonglong) else []
        # A scalar may be in a set, whose members are reordered, and chunks may not be.
        return [TAGS[Tag.SCALAR], self.description(array.dtype), self.content(value, array, depth, MAX_LENGTH), *twin]

    def description(self, dtype: Any) -> Any:
        description = describe_dtype(dtype)
        return description if type(description) is str else self.lower(description, 0)

    def content(self, value: object, array: Array, depth: int, inline_size: int) -> Any:
        """Return an array's bytes, the number of chunks that hold them, its items or its columns."""
        dtype = array.dtype
        if not dtype.hasobject:
            arrays.check_items(array)
            if array.nbytes <= inline_size:
                return array.tobytes() if arrays.is_dense(dtype) else arrays.canonical_bytes(array)
            return self.add_chunks(self.split(array))
        if dtype.names is not None:
            arrays.check_inflation(dtype)
            arrays.check_items(array)
            paths = dict(arrays.columns(array))
            return self.lower_all(value, list(paths.values()), depth, lambda _, index: list(paths)[index])
        items = array.reshape(-1).tolist()
        if dtype.kind == "T":
            return [item if type(item) is str else None for item in items]
        return self.lower_all(value, items, depth, _item_step)

    def split(self, array: Array) -> Iterable[Chunk]:
        flat = array.reshape(-1) if array.flags.c_contiguous else array.squeeze()
        starts = range(0, array.nbytes, CHUNK_SIZE)
        return [_Chunk(flat, start, min(start + CHUNK_SIZE, array.nbytes)) for start in starts]

    def add_chunks(self, chunks: Iterable[Chunk]) -> int:
        before = len(self.chunks)
        self.chunks += chunks
        return len(self.chunks) - before


def _is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _within_limit(data: Any) -> Any:
    if len(data) > MAX_LENGTH:
        raise Refusal(f"it is longer than {MAX_LENGTH} bytes. Use a uint8 array, which has no such limit")
    return data


def _index_step(container: object, index: int) -> str:
    return f"[{index}]"


def _field_step(container: Any, index: int) -> str:
    return f".{container._fields[index]}"


def _value_step(container: Iterable[object], index: int) -> str:
    return f"[{list(container)[index]!r:.80}]"


def _pair_step(container: Iterable[object], index: int) -> str:
    return _value_step(container, index // 2) if index % 2 else f"{{key {list(container)[index // 2]!r:.80}}}"


def _item_step(container: Array, index: int) -> str:
    return f"[{', '.join(map(str, np.unravel_index(index, container.shape))) or '()'}]"


_Lowerer = Callable[[Packer, Any, int], Any]


def _tagged(tag: Tag, fields: Callable[[Any], list[Any]]) -> _Lowerer:
    return lambda packer, value, depth: [TAGS[tag], *packer.lower(fields(value), 0)]


_LOWERERS: dict[type, _Lowerer] = {
    list: Packer.list_,
    tuple: Packer.tuple_,
    dict: Packer.dict_,
    OrderedDict: Packer.ordered_dict,
    **dict.fromkeys([set, frozenset], lambda packer, value, depth: packer.set_(value, depth)),
    int: Packer.int_,
    str: Packer.str_,
    bytes: lambda packer, value, depth: _within_limit(value),
    bytearray: lambda packer, value, depth: [TAGS[Tag.BYTEARRAY], _within_limit(value)],
    complex: _tagged(Tag.COMPLEX, lambda value: [value.real, value.imag]),
    np.ndarray: Packer.array,
    np.memmap: Packer.array,
    # Not as arrays, nor through numpy's own conversions: those drop trailing NULs.
    np.str_: _tagged(Tag.NUMPY_STR, lambda value: [str.__str__(value)]),
    np.bytes_: _tagged(Tag.NUMPY_BYTES, lambda value: [bytes.__getitem__(value, slice(None))]),
    datetime.date: _tagged(Tag.DATE, stdlib.date_fields),
    datetime.time: _tagged(Tag.TIME, stdlib.time_fields),
    datetime.datetime: _tagged(Tag.DATETIME, stdlib.datetime_fields),
    datetime.timedelta: _tagged(Tag.TIMEDELTA, stdlib.timedelta_fields),
    decimal.Decimal: _tagged(Tag.DECIMAL, stdlib.decimal_fields),
    **dict.fromkeys(stdlib.PATH_TYPES.values(), _tagged(Tag.PATH, stdlib.path_fields)),
}


def _find_lowerer(value: object) -> _Lowerer:
    kind = type(value)
    if isinstance(value, np.generic):
        return Packer.scalar
    if isinstance(value, tuple) and isinstance(getattr(kind, "_fields", None), tuple):
        return Packer.named_tuple
    if isinstance(value, np.dtype):
        return lambda packer, dtype, depth: [TAGS[Tag.DTYPE], packer.description(dtype)]
    if pandas_times.is_pandas_time(kind):
        return _tagged(Tag.PANDAS_TIME, pandas_times.time_fields)
    if any(base.__name__ == "MaskedArray" for base in kind.__mro__):
        raise Refusal("a masked array would lose its mask. Store its .data and .mask as two arrays")
    for base in kind.__mro__:
        if base in _LOWERERS or base is float:
            raise Refusal(_subclass_reason(kind, base))
    way_out = "a numpy array" if hasattr(kind, "__array__") else "numbers, strings, arrays, or containers of them"
    raise Refusal(f"{_type_name(kind)} is not a plain value. Convert it to {way_out}")


def _subclass_reason(kind: type, base: type) -> str:
    return f"{_type_name(kind)} would come back as {_type_name(base)}. Convert it to that first"


def _type_name(kind: type) -> str:
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
