"""Elements as records: immutable, hashable copies that are equal when the elements agree in value and type."""

import contextlib
import copy
import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ckptds.dataset import Dataset
from ckptds.elements.nest import is_torch_tensor

_LONGEST_INNER = 10_000
"""How many elements are compared of an element that is itself a dataset, which may have no end."""
_SHOWN = 160


class Record(NamedTuple):
    kind: str
    """The name of the type."""
    form: str
    """How `content` reads: "value", "text", "array", "items", "keys" or "object"."""
    content: Any


class _Mark(Record):
    """Stands for an end, and stays the same object in a new process."""

    def __reduce__(self) -> str:
        return "END" if self is END else "PASS_END"


END: Record = _Mark("", "text", "the end of the data")
PASS_END: Record = _Mark("", "text", "the end of a pass")


class _Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes | tuple[Record, ...]

    def flat(self) -> Any:
        if isinstance(self.data, tuple):
            return [show(item) for item in self.data]
        return np.frombuffer(self.data, self.dtype)


class _Object:
    """An instance of an unknown class. Two are equal if they hold the same, or if their own `==` says so."""

    def __init__(self, value: Any, inside: tuple[int, ...]) -> None:
        self.text = repr(value)
        self.parts: Any = getattr(value, "__qualname__", None)
        self.copy = None
        with contextlib.suppress(TypeError):  # It cannot be pickled or copied.
            if self.parts is None:
                reduced = value.__reduce_ex__(4)[1:]
                self.parts = record([list(p) if isinstance(p, Iterator) else p for p in reduced], inside)
            if any("__eq__" in vars(base) for base in type(value).__mro__[:-1]):
                self.copy = copy.deepcopy(value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Object):
            return False
        if self.parts is not None and self.parts == other.parts:
            return True
        if self.copy is None:
            return self.parts is None and other.parts is None
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # It holds arrays, whose `==` is no verdict.
            return bool(self.copy == other.copy)
        return False

    def __hash__(self) -> int:
        return 0


def record(value: Any, inside: tuple[int, ...] = ()) -> Record:
    """NaN equals NaN, a dict's order does not count, and a named tuple is known by its name and fields."""
    kind = type(value)
    name = kind.__name__
    if kind in (int, str, bytes, bool) or value is None:
        return Record(name, "value", value)
    if kind in (float, complex, bytearray):
        return Record(name, "text", repr(value))
    if isinstance(value, np.ma.MaskedArray):
        return Record(name, "items", (record(value.filled()), record(np.ma.getmaskarray(value))))
    if isinstance(value, np.ndarray | np.generic):
        return Record(f"numpy.{name}", "array", _array(np.asarray(value), inside))
    if is_torch_tensor(value):
        return Record(f"{name}({value.dtype}, {value.device.type})", "array", _array(_from_torch(value), inside))
    if id(value) in inside:
        return Record(name, "text", "...")
    inside = (*inside, id(value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Record(name, "keys", _keyed(zip(value._fields, value, strict=True), inside))
    if isinstance(value, tuple | list | deque):
        return Record(name, "items", tuple([record(item, inside) for item in value]))
    if isinstance(value, Mapping):
        return Record(name, "keys", tuple(sorted(_keyed(value.items(), inside), key=lambda item: show(item[0]))))
    if isinstance(value, set | frozenset):
        return Record(name, "items", tuple(sorted((record(item, inside) for item in value), key=repr)))
    if isinstance(value, Dataset):
        with value.iterator() as elements:
            return Record(name, "items", tuple(record(item, inside) for item in islice(elements, _LONGEST_INNER)))
    if dataclasses.is_dataclass(kind):
        fields = [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value) if each.compare]
        return Record(name, "keys", _keyed(fields, inside))
    if hasattr(kind, "__array__") or hasattr(kind, "__array_interface__"):
        return Record(name, "array", _array(np.asarray(value), inside))
    return Record(name, "object", _Object(value, inside))


def _keyed(items: Any, inside: tuple[int, ...]) -> tuple[tuple[Record, Record], ...]:
    return tuple([(record(key, inside), record(item, inside)) for key, item in items])


def _from_torch(tensor: Any) -> Any:
    tensor = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    narrow = tensor.is_floating_point() and tensor.element_size() < 4  # numpy lacks bfloat16 and float8.
    return (tensor.float() if narrow else tensor).numpy()


def _array(array: Any, inside: tuple[int, ...]) -> _Array:
    dtype = array.dtype
    if dtype.kind in "biuMm" or dtype.char in "efdFD":
        if dtype.kind == "f" and (missing := np.isnan(array)).any():
            array = np.where(missing, np.nan, array).astype(dtype)
        return _Array(dtype.str, array.shape, array.tobytes())
    if dtype.names is not None:  # Field by field, since padding holds anything.
        items = [Record(name, "array", _array(array[name], inside)) for name in dtype.names]
    elif dtype.char in "gG":
        items = [Record("", "text", repr(item)) for item in array.flat]
    else:
        items = [record(item, inside) for item in array.ravel().tolist()]
    return _Array(str(dtype), array.shape, tuple(items))


def rows_of(found: Record) -> list[Record] | None:
    """The rows of a record's first array, if it has one."""
    if found.form in ("items", "keys"):
        children = found.content if found.form == "items" else [item for _, item in found.content]
        return next((rows for child in children if (rows := rows_of(child)) is not None), None)
    if found.form != "array" or not found.content.shape or not isinstance(found.content.data, bytes):
        return None
    array = found.content.flat().reshape(found.content.shape)
    return [record(row) for row in (array.tolist() if array.ndim == 1 else array)]


def size_of(found: Record) -> int:
    """Roughly how many bytes a record takes."""
    content = found.content
    if found.form == "array":
        content = content.data
    elif found.form == "keys":
        content = tuple(item for _, item in content)
    if isinstance(content, tuple):
        return 64 + sum(map(size_of, content))
    return 64 + (len(content) if isinstance(content, str | bytes) else 0)


def show(found: Record) -> str:
    """A record as short text."""
    kind, form, content = found
    if form == "array":
        flat = content.flat()
        values = ", ".join(map(str, flat[:16])) + (", ..." if len(flat) > 16 else "")
        text = f"{kind}({values})"
        if content.shape or kind == "numpy.ndarray":
            dtype = content.dtype if isinstance(flat, list) else flat.dtype
            text = f"{kind}([{values}], shape={content.shape}, dtype={dtype})"
    elif form == "items":
        items = ", ".join(map(show, content[:16])) + (", ..." if len(content) > 16 else "")
        text = f"[{items}]" if kind == "list" else f"({items})" if kind == "tuple" else f"{kind}([{items}])"
    elif form == "keys":
        items = ", ".join(f"{show(key)}: {show(item)}" for key, item in content[:16])
        text = f"{{{items}}}" if kind == "dict" else f"{kind}({{{items}}})"
    else:
        text = repr(content) if form == "value" else content if form == "text" else content.text
    return text if len(text) <= _SHOWN else text[:_SHOWN] + "..."


def contrast(expected: Record, found: Record) -> str:
    """How two unequal records differ, down to the first leaf that does."""
    text = f"expected {show(expected)}, but got {show(found)}"
    if END in (expected, found) or PASS_END in (expected, found):
        return text
    path, detail = _first_difference(expected, found, "")
    return f"{text} (element{path}: {detail})" if path or expected.kind != found.kind else text


def _first_difference(expected: Record, found: Record, path: str) -> tuple[str, str]:
    left, right = expected.content, found.content
    if expected[:2] != found[:2]:
        return path, f"the type is {found.kind}, not {expected.kind}"
    if expected.form == "items" and len(left) == len(right):
        index = next(i for i in range(len(left)) if left[i] != right[i])
        return _first_difference(left[index], right[index], f"{path}[{index}]")
    if expected.form == "keys" and [key for key, _ in left] == [key for key, _ in right]:
        key, one, other = next((a[0], a[1], b[1]) for a, b in zip(left, right, strict=True) if a != b)
        return _first_difference(one, other, f"{path}[{show(key)}]")
    if expected.form == "array" and left[:2] == right[:2] and left.shape and isinstance(left.data, bytes):
        ones, others = left.flat(), right.flat()
        index = int(np.flatnonzero(ones.view(np.uint8) != others.view(np.uint8))[0]) // ones.itemsize
        where = ", ".join(map(str, np.unravel_index(index, left.shape)))
        return f"{path}[{where}]", f"{others[index]}, not {ones[index]}"
    return path, f"{show(found)}, not {show(expected)}"
