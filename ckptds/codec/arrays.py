"""The content of numpy arrays: as bytes that depend on the values alone, and back."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ckptds.codec.dtypes import DType
from ckptds.codec.spans import Span, blocks
from ckptds.codec.tags import Refusal

Array: TypeAlias = "np.ndarray[Any, Any]"

# A record with object fields is stored without its padding, so nothing in the blob pays for that memory.
MAX_RECORD_INFLATION = 16
# Nor does anything pay for items of no width, though comparing or printing them takes time and memory.
MAX_EMPTY_ITEMS = 2**20

# An x87 long double has 10 bytes of value. The rest of its 12 or 16 is whatever was in memory.
_PADDED_TYPES = (np.longdouble, np.clongdouble) if np.finfo(np.longdouble).nmant == 63 else ()
_X87_SIZE = 10


def is_dense(dtype: DType) -> bool:
    """Whether this is a type of number for which every byte counts and every bit pattern is a value."""
    return dtype.kind in "biufcmM" and dtype.type not in _PADDED_TYPES


def canonical_bytes(array: Array) -> memoryview:
    """Return the bytes of an array that holds no objects: in C order, with padding zeroed, copied only if need be."""
    if not array.nbytes:
        return memoryview(b"")
    dtype = array.dtype
    raw = _as_uint8(np.ascontiguousarray(array))
    if dtype.names is not None or dtype.type in _PADDED_TYPES:
        mask = _value_mask(dtype)
        if not mask.all():
            raw = (raw.reshape(-1, dtype.itemsize) & mask).reshape(-1)
    return raw.data


def _as_uint8(array: Array) -> Array:
    return np.frombuffer(array, np.uint8)


def _value_mask(dtype: Any) -> Array:
    """Return 255 for each byte of an item that belongs to its value, and 0 for padding."""
    if not dtype.itemsize:
        return np.zeros(0, np.uint8)
    if dtype.subdtype is not None:
        return np.tile(_value_mask(dtype.subdtype[0]), math.prod(dtype.subdtype[1]))
    mask = np.full(dtype.itemsize, 255 if dtype.names is None else 0, np.uint8)
    for name in dtype.names or ():
        field, offset = dtype.fields[name][:2]
        mask[offset : offset + field.itemsize] |= _value_mask(field)
    if dtype.type in _PADDED_TYPES:
        numbers = mask.reshape(-1, np.dtype(np.longdouble).itemsize)
        numbers[:, slice(_X87_SIZE, None) if dtype.isnative else slice(-_X87_SIZE)] = 0
    return mask


def columns(array: Array, path: str = "") -> Iterator[tuple[str, Array]]:
    """Yield a view of each innermost field that has any bytes, with the subscripts that lead to it."""
    if not array.nbytes:
        return
    if array.dtype.names is None:
        yield path, array
    for name in array.dtype.names or ():
        if array.dtype[name].itemsize:
            yield from columns(array[name], f"{path}[{name!r}]")


def check_items(array: Array) -> None:
    """Refuse fixed-width strings that Python could not turn into `str`, and too many items of no width."""
    if not array.itemsize and array.size > MAX_EMPTY_ITEMS:
        raise Refusal(f"an array has more than {MAX_EMPTY_ITEMS} items of no width")
    if array.dtype.kind not in "UV":
        return
    checked = 0
    for _, column in columns(array):
        if column.dtype.kind == "U":
            checked += column.nbytes
            if checked > array.nbytes:
                raise Refusal("string fields of a record overlap")
            points = np.frombuffer(canonical_bytes(column), column.dtype.str[0] + "u4")
            if points.max() > 0x10FFFF:
                raise Refusal("a string holds a code point that is not in Unicode")


def check_inflation(dtype: DType) -> None:
    if dtype.itemsize > MAX_RECORD_INFLATION * _field_bytes(dtype):
        raise Refusal("a record with object fields is nearly all padding. Use numpy.lib.recfunctions.repack_fields")


def _field_bytes(dtype: DType) -> int:
    if dtype.subdtype is not None:
        return _field_bytes(dtype.subdtype[0]) * math.prod(dtype.subdtype[1])
    return dtype.itemsize if dtype.names is None else sum(_field_bytes(dtype[name]) for name in dtype.names)


def array_from_bytes(dtype: DType, shape: tuple[int, ...], parts: Sequence[Span]) -> Array:
    """Return a new array filled from `parts`, which must hold exactly its bytes."""
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or size != sum(map(len, parts)):
        raise Refusal("an array's data does not fit its dtype and shape")
    array: Array = np.ndarray(shape, dtype)  # np.empty would widen a string of no width
    if size:
        target = _as_uint8(array).data
        filled = 0
        for part in parts:
            for block in blocks(part):
                target[filled : filled + len(block)] = block
                filled += len(block)
        if filled != size:
            raise Refusal("an array's data is cut short")
    check_items(array)
    return array


def array_from_items(dtype: Any, shape: tuple[int, ...], items: list[Any]) -> Array:
    """Return an array of objects or of variable-width strings, in which None stands for a missing one."""
    if len(items) != math.prod(shape):
        raise Refusal("an array's items do not fit its shape")
    if dtype.kind == "O":
        return np.fromiter(items, object, len(items)).reshape(shape)
    missing = getattr(dtype, "na_object", "")
    if not all(type(item) is str or (item is None and type(missing) is not str) for item in items):
        raise Refusal("an array of strings holds something else")
    return np.array([missing if item is None else item for item in items], dtype).reshape(shape)


def array_from_columns(dtype: DType, shape: tuple[int, ...], given: list[Any]) -> Array:
    """Return an array of records with object fields, from what `columns` yields for it."""
    check_inflation(dtype)
    if not all(type(column) is np.ndarray for column in given):
        raise Refusal("a record's column is not an array")
    if sum(column.nbytes for column in given) != math.prod(shape) * _field_bytes(dtype):
        raise Refusal("a record's columns do not fit its dtype and shape")
    array = np.zeros(shape, dtype)
    for (_, target), column in zip(columns(array), given, strict=True):
        if (target.dtype, target.shape) != (column.dtype, column.shape):
            raise Refusal("a record's columns do not fit its dtype and shape")
        target[...] = column
    check_items(array)
    return array
