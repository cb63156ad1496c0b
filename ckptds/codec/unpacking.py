"""From msgpack to a value, trusting nothing: a checksum shows that bytes arrived, not who wrote them."""

import struct
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import msgpack
import numpy as np

from ckptds.codec import arrays, named_tuples, pandas_times, stdlib
from ckptds.codec.dtypes import build_dtype, checked_shape
from ckptds.codec.spans import BytesLike, FileSpan, Span, as_view, load
from ckptds.codec.tags import MAX_DEPTH, MAX_NAMED_TUPLE_TYPES, Refusal, Tag, check_attributes, check_hashes
from ckptds.errors import CorruptBlobError

_TAGS = {int(tag): tag for tag in Tag if tag != Tag.CHUNK}
_WITH_CHUNKS = bytes([0xC7, 0, Tag.WITH_CHUNKS])
_CHUNK_HEAD = struct.Struct(">BIB")
_FLAT = frozenset({type(None), bool, int, float, str, bytes})
_UNCHECKED_SIZE = 1024


def unpack_value(data: "BytesLike | FileSpan") -> Any:
    """Return the value that `pack_value` packed. It shares no memory with `data`."""
    span = data if isinstance(data, FileSpan) else as_view(data)
    try:
        return _Unpacker().unpack(span)
    except (CorruptBlobError, MemoryError, OSError):  # The last two say nothing about the data.
        raise
    except (msgpack.StackError, RecursionError):
        raise CorruptBlobError(f"the data is malformed: it is nested more than {MAX_DEPTH} deep.") from None
    except Refusal as refusal:
        raise CorruptBlobError(f"the data is malformed: {refusal}.") from None
    except Exception as error:  # msgpack, numpy and the standard library each have their ways to reject a field.
        raise CorruptBlobError(f"the data is malformed: {type(error).__name__}: {str(error)[:200]!r}.") from error


def check_claimed_lengths(data: bytes | memoryview) -> None:
    """Raise msgpack's error if items are missing, unless `data` is too small for that to matter.

    msgpack reserves room for as many items as each open array claims, which can be 8,192 times the input.
    """
    if len(data) > _UNCHECKED_SIZE:
        scanner = msgpack.Unpacker(max_buffer_size=len(data))
        scanner.feed(data)
        scanner.skip()


class _Unpacker:
    """The hooks through which msgpack builds a value, innermost parts first."""

    __slots__ = ("chunks", "containers", "loose_tags", "named_tuple_types")

    def __init__(self) -> None:
        self.chunks: deque[Span] = deque()
        self.containers = 0
        self.loose_tags = 0
        self.named_tuple_types: dict[tuple[str, tuple[str, ...]], Any] = {}

    def unpack(self, span: Span) -> Any:
        data = load(self.take_chunks(span) if span[5:8].tobytes() == _WITH_CHUNKS else span)
        check_claimed_lengths(data)
        # msgpack's own timestamp extension bypasses the hook. We write none; one that is there reads as an int.
        value = msgpack.unpackb(
            data, ext_hook=self.on_ext, list_hook=self.on_list, object_hook=self.on_map, timestamp=2
        )
        if self.loose_tags or self.chunks:
            raise Refusal("a tag or a chunk is out of place")
        if self.containers > MAX_DEPTH:
            _check_depth(value)
        return value

    def take_chunks(self, span: Span) -> Span:
        """Note where the leading chunks lie, which msgpack would copy, and return the value after them."""
        marker, count = struct.unpack(">BI", load(span[:5]))
        if marker != 0xDD:
            return span
        span = span[8:]
        for _ in range(count - 2):
            marker, size, code = _CHUNK_HEAD.unpack(load(span[: _CHUNK_HEAD.size]))
            span = span[_CHUNK_HEAD.size :]
            if (marker, code) != (0xC9, Tag.CHUNK) or not 0 < size < len(span):
                raise Refusal("a chunk is cut short or out of place")
            self.chunks.append(span[:size])
            span = span[size:]
        if not self.chunks:
            raise Refusal("chunks are announced, but there are none")
        return span

    def on_ext(self, code: int, data: bytes) -> Tag:
        self.loose_tags += 1
        if not data and code in _TAGS:
            return _TAGS[code]
        if not data or code != Tag.CHUNK:
            raise Refusal(f"extension {code} with {len(data)} bytes is unknown")
        self.chunks.append(memoryview(data))
        return Tag.CHUNK

    def on_map(self, value: dict[str, Any]) -> Any:
        self.containers += 1
        return value

    def on_list(self, items: list[Any]) -> Any:
        self.containers += 1
        if not items or type(items[0]) is not Tag:
            return items
        self.loose_tags -= 1
        return _BUILDERS[items[0]](self, items[1:])

    def with_chunks(self, fields: list[Any]) -> Any:
        """Finish a value with chunks that was spliced into a larger one."""
        *chunks, value = fields
        if not all(chunk is Tag.CHUNK for chunk in chunks):
            raise Refusal("a chunk is out of place")
        self.loose_tags -= len(chunks)
        return value

    def named_tuple(self, fields: list[Any]) -> Any:
        name, names, *items = fields
        if type(names) is not list or len(names) != len(items):
            raise Refusal("a named tuple's fields do not fit its items")
        key = name, tuple(names)
        if key not in self.named_tuple_types:
            if len(self.named_tuple_types) == MAX_NAMED_TUPLE_TYPES:
                raise Refusal(f"it has more than {MAX_NAMED_TUPLE_TYPES} types of named tuple")
            self.named_tuple_types[key] = named_tuples.class_for(*key)
        return tuple.__new__(self.named_tuple_types[key], items)  # Not the class's own, which may do anything.

    def array(self, fields: list[Any]) -> Any:
        description, sizes, content = fields
        dtype, shape = build_dtype(description), checked_shape(sizes)
        if dtype.subdtype is not None:
            raise Refusal("an array's dtype has a shape of its own")
        if type(content) is bytes:
            if arrays.is_dense(dtype):
                return np.frombuffer(content, dtype).reshape(shape).copy()
            return arrays.array_from_bytes(dtype, shape, [memoryview(content)])
        if type(content) is int and 0 < content <= len(self.chunks):
            return arrays.array_from_bytes(dtype, shape, [self.chunks.popleft() for _ in range(content)])
        if type(content) is not list or not dtype.hasobject:
            raise Refusal("an array's data does not fit its dtype")
        build = arrays.array_from_items if dtype.names is None else arrays.array_from_columns
        return build(dtype, shape, content)

    def scalar(self, fields: list[Any]) -> Any:
        description, content, *twin = fields
        array = self.array([description, [], content])
        if twin and _only(str, twin) in ("q", "Q") and array.dtype == twin[0]:
            return array.view(twin[0])[()]
        if twin or array.dtype.kind in "OT":
            raise Refusal("a scalar's type is unknown")
        return array[()]


def _only(kind: type, fields: list[Any]) -> Any:
    if len(fields) != 1 or type(fields[0]) is not kind:
        raise Refusal(f"a tag is not followed by one {kind.__name__}")
    return fields[0]


def _keyed(build: Callable[[Any], Any], keys: list[Any], entries: Iterable[Any]) -> Any:
    check_hashes(keys)
    built = build(entries)
    if len(built) != len(keys):
        raise Refusal("a key is repeated")
    return built


def _mapping(build: Callable[[Any], Any], fields: list[Any]) -> Any:
    return _keyed(build, fields[::2], zip(fields[::2], fields[1::2], strict=True))


def _ordered_dict(fields: list[Any]) -> Any:
    built = _mapping(OrderedDict, fields[1:])
    if fields[0] is not None:
        check_attributes(_only(dict, fields[:1]))
        vars(built).update(fields[0])
    return built


def _complex(fields: list[Any]) -> complex:
    return complex(_only(float, fields[:1]), _only(float, fields[1:]))


def _plain(build: Callable[[list[Any]], Any]) -> Callable[[_Unpacker, list[Any]], Any]:
    return lambda unpacker, fields: build(fields)


_BUILDERS: dict[Tag, Callable[[_Unpacker, list[Any]], Any]] = {
    Tag.TUPLE: lambda _, fields: tuple(fields),
    Tag.DICT: lambda _, fields: _mapping(dict, fields),
    Tag.ORDERED_DICT: _plain(_ordered_dict),
    Tag.SET: lambda _, fields: _keyed(set, fields, fields),
    Tag.FROZENSET: lambda _, fields: _keyed(frozenset, fields, fields),
    Tag.NAMED_TUPLE: _Unpacker.named_tuple,
    Tag.INT: lambda _, fields: int.from_bytes(_only(bytes, fields), "big", signed=True),
    Tag.COMPLEX: _plain(_complex),
    Tag.STR: lambda _, fields: _only(bytes, fields).decode("utf-8", "surrogatepass"),
    Tag.BYTEARRAY: lambda _, fields: bytearray(_only(bytes, fields)),
    Tag.ARRAY: _Unpacker.array,
    Tag.SCALAR: _Unpacker.scalar,
    Tag.NUMPY_STR: lambda _, fields: np.str_(_only(str, fields)),
    Tag.NUMPY_BYTES: lambda _, fields: np.bytes_(_only(bytes, fields)),
    Tag.DTYPE: lambda _, fields: build_dtype(fields[0] if len(fields) == 1 else None),
    Tag.DATE: _plain(stdlib.build_date),
    Tag.TIME: _plain(stdlib.build_time),
    Tag.DATETIME: _plain(stdlib.build_datetime),
    Tag.TIMEDELTA: _plain(stdlib.build_timedelta),
    Tag.DECIMAL: _plain(stdlib.build_decimal),
    Tag.PATH: _plain(stdlib.build_path),
    Tag.PANDAS_TIME: _plain(pandas_times.build_time),
    Tag.WITH_CHUNKS: _Unpacker.with_chunks,
}


def _check_depth(value: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        contents = [items for items in map(_contents, level) if items is not None]
        if not contents:
            return
        level = [item for item in chain.from_iterable(contents) if type(item) not in _FLAT]
    raise Refusal(f"it is nested more than {MAX_DEPTH} deep")


def _contents(value: Any) -> Iterable[Any] | None:
    if isinstance(value, dict):
        return chain(dict.keys(value), dict.values(value), [vars(value) or None] if type(value) is OrderedDict else ())
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, np.ndarray | np.void) and value.dtype.hasobject and value.dtype.kind != "T":
        array = np.asarray(value)
        return array.reshape(-1).tolist() if array.dtype.names is None else [c for _, c in arrays.columns(array)]
    return None
