"""Values as they travel between a parent and its own workers. Nothing here ever reaches a blob.

On top of cloudpickle, this keeps large buffers out of the pickle, sends a function only to a worker that lacks it,
brings the parent's classes back as themselves, and gets an exception across whatever it holds.
"""

from __future__ import annotations

import io
import marshal
import os
import pickle
import threading
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import xxhash

from ckptds.core.cursor import Hole
from ckptds.parallel.ahead import Failure

_OUT_OF_BAND = 1 << 14
"""The smallest buffer that is worth keeping out of the pickle."""
_RECENT = 16
_WITHOUT_REFERENCES = 2
"""The last version of marshal's format in which equal code gives equal bytes."""


class Packet(NamedTuple):
    body: bytes | bytearray
    buffers: list[Any]

    @property
    def size(self) -> int:
        return len(self.body) + sum(map(len, self.buffers))


class Recent:
    """The few values that were last put or asked for."""

    def __init__(self) -> None:
        self._items: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key not in self._items:
                self._items[key] = make()
                if len(self._items) > _RECENT:
                    self._items.popitem(last=False)
            self._items.move_to_end(key)
            return self._items[key]


class Parcel:
    """A function, pickled once and named by its digest."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.body = dump(function, inline=True).body
        self.digest = xxhash.xxh3_128_digest(self.body)


class MissingParcel(Exception):
    """The worker has not got a function that a request only names."""


class WorkerTraceback(Exception):
    """The cause of an exception from a worker. Its text is the traceback there."""


_unpacked = Recent()
_sent_classes: weakref.WeakValueDictionary[Hashable, type] = weakref.WeakValueDictionary()
_received_classes: weakref.WeakKeyDictionary[type, Hashable] = weakref.WeakKeyDictionary()
_ORIGIN = os.urandom(8)


def dump(
    value: Any,
    *,
    reply: bool = False,
    inline: bool = False,
    parcels: Mapping[int, Parcel] | None = None,
    enclose: Container[bytes] = (),
) -> Packet:
    """`parcels`, by the id of their function, are only named, unless `enclose` has their digest."""
    buffers: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if inline or raw.nbytes < _OUT_OF_BAND:
            return True
        buffers.append(raw)
        return False

    file = io.BytesIO()
    pickler = _Pickler(file, protocol=5, buffer_callback=in_band)
    pickler.reply, pickler.parcels, pickler.enclose, pickler.classes = reply, parcels or {}, enclose, {}
    pickler.dump((value, _Roll()))
    return Packet(file.getvalue(), buffers)


def load(packet: Packet) -> Any:
    return pickle.loads(packet.body, buffers=packet.buffers)[0]


class _Roll:
    """Stands last in a pickle for the classes that the pickle has copied."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    reply: bool
    parcels: Mapping[int, Parcel]
    enclose: Container[bytes]
    classes: dict[Hashable, type]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return _reduce_array(value)
        if id(value) in self.parcels:
            parcel = self.parcels[id(value)]
            return _unpack, (parcel.digest, parcel.body if parcel.digest in self.enclose else None)
        if (kind is Failure or kind is Hole) and value.error is not None:
            return _revive, (kind, *_preserve(value.error, self.reply))
        if kind is CodeType:  # cloudpickle may drop the file name, and with it the source lines of tracebacks.
            return marshal.loads, (marshal.dumps(value, _WITHOUT_REFERENCES),)
        if kind is _Roll:
            return _enrol, (list(self.classes.items()),)
        if self.reply and isinstance(value, type) and value in _received_classes:
            # Sent back by value, the copy's methods and attributes would overwrite those of the user's own class.
            return _sent_class, (_received_classes[value],)
        reduced = super().reducer_override(value)
        if not self.reply and reduced is not NotImplemented and isinstance(value, type):
            name = _ORIGIN, id(value)
            self.classes[name] = _sent_classes[name] = value
        return reduced


def _unpack(digest: bytes, body: bytes | None) -> Any:
    def make() -> Any:
        if body is None:
            raise MissingParcel(digest)
        return load(Packet(body, []))

    return _unpacked.get(digest, make)


def _enrol(classes: list[tuple[Hashable, type]]) -> None:
    _received_classes.update((cls, name) for name, cls in classes)


def _sent_class(name: Hashable) -> type:
    return _sent_classes[name]


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    """Where numpy's own pickle would copy twice, swap the byte order or forget that an array is read-only."""
    writable = array.flags.writeable
    if array.dtype.hasobject:
        return NotImplemented if writable else (_flagged, (array.copy(), False))
    if (array.flags.forc and array.dtype.kind not in "mMV") or not array.itemsize:
        return NotImplemented
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    turned = array.transpose(axes)
    data = np.ascontiguousarray(turned).reshape(-1).view(np.uint8)
    return _array, (pickle.PickleBuffer(data), array.dtype, turned.shape, axes, writable)  # type: ignore[arg-type]


def _array(data: Any, dtype: np.dtype[Any], shape: tuple[int, ...], axes: list[int], writable: bool) -> Any:
    return _flagged(np.ndarray(shape, dtype, data).transpose([*map(axes.index, range(len(axes)))]), writable)


def _flagged(array: np.ndarray[Any, Any], writable: bool) -> Any:
    array.flags.writeable = writable
    return array


def _preserve(error: BaseException, reply: bool) -> tuple[list[Any], str, str]:
    """Pickles of an exception, each less faithful and more likely to load than the last; its text; its traceback."""

    def pickled(value: Any) -> Any:
        with suppress(Exception):
            return dump(value, reply=reply, inline=True).body

    arguments = [each if pickled(each) else repr(each) for each in error.args]
    attributes = {name: each for name, each in vars(error).items() if pickled(each)}
    kind = type(error)
    built_in = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    forms = [error, (kind, arguments, attributes), (built_in, [_text(error)], {})]
    return [pickled(form) for form in forms], _text(error), "".join(traceback.format_exception(error))


def _revive(wrapper: Any, forms: list[Any], text: str, trace: str) -> Any:
    error: BaseException = RuntimeError(text)
    for body in filter(None, forms):
        with suppress(Exception):
            form = load(Packet(body, []))
            if isinstance(form, tuple):  # Without `__init__`, whose parameters need not be the `args`.
                kind, arguments, attributes = form
                error = kind.__new__(kind, *arguments)
                error.args = tuple(arguments)
                vars(error).update(attributes)
                break
            if _text(form) == text:
                error = form
                break
    error.__cause__ = WorkerTraceback(f"in the worker:\n{trace.rstrip()}")
    return wrapper(error)


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()
