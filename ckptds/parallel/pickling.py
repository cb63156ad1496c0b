"""Values as they travel between a parent and its own workers. Nothing here ever reaches a blob.

On top of cloudpickle, this keeps large buffers out of the pickle, sends a function only to a worker that lacks it,
brings the parent's classes back as themselves, and gets an exception across whatever it holds.
"""

from __future__ import annotations

import functools
import io
import marshal
import os
import pickle
import random
import sys
import threading
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import xxhash

from ckptds.kernel.cursor import Failed
from ckptds.kernel.snapshot import Log
from ckptds.parallel import arrays
from ckptds.parallel.failures import Failure

_OUT_OF_BAND = 1 << 14
"""The smallest buffer that is worth keeping out of the pickle."""
_RECENT = 16
_WITHOUT_REFERENCES = 2
"""The last version of marshal's format in which equal code gives equal bytes."""
CACHED_FUNCTION: Any = type(functools.cache(print))
_NAMED = (type, FunctionType, ModuleType, CACHED_FUNCTION)


class Packet(NamedTuple):
    body: bytes | bytearray
    buffers: list[Any]
    reached: Sequence[Any] = ()
    """For the sender: the functions, classes and modules that the pickle only names, and the code that it holds."""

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
            items = self._items
            if key not in items:
                items[key] = make()
                if len(items) > _RECENT:
                    items.popitem(last=False)
            items.move_to_end(key)
            return items[key]

    def forget(self, stale: Callable[[Any], bool]) -> None:
        """It takes no lock, since closing must not wait."""
        self._items = OrderedDict((key, value) for key, value in self._items.copy().items() if not stale(value))


class Pickled:
    """A function, pickled once and named by its digest."""

    def __init__(self, function: Any, local: bool) -> None:
        self.function = function
        self.body, _, self.reached = dump(function, inline=True, local=local)
        self.digest = xxhash.xxh3_128_digest(self.body)


class KnownLogs:
    """How long the receiver's copies of some logs are, by name. Of a log later in the pickle, only the rest is sent.

    It arrives as a dict of the copies of all those later logs, which the receiver keeps until it next asks.
    """

    def __init__(self, lengths: dict[bytes, int]) -> None:
        self.lengths = lengths


class Missing(Exception):
    """The worker has not got some things that a request only names. The arguments are their names."""


class WorkerTraceback(Exception):
    """The cause of an exception from a worker. Its text is the traceback there."""


_unpacked = Recent()
_sent_classes: weakref.WeakValueDictionary[Hashable, type] = weakref.WeakValueDictionary()
_received_classes: weakref.WeakKeyDictionary[type, Hashable] = weakref.WeakKeyDictionary()
_log_copies: weakref.WeakValueDictionary[bytes, Log] = weakref.WeakValueDictionary()
_ORIGIN = os.urandom(8)
_CLASSES = object()
"""A placeholder at the end of each pickle. It becomes the list of the classes that were pickled by value."""


def this_process() -> Hashable:
    return _ORIGIN, os.getpid()


def dump(
    value: Any,
    *,
    reply: bool = False,
    inline: bool = False,
    local: bool = False,
    shared: Mapping[int, Pickled] | None = None,
    enclose: Container[Hashable] = (),
) -> Packet:
    """`shared`, by the id of their function, are only named, unless `enclose` has their digest.

    A `local` receiver is on this machine, and maps the files that are mapped here.
    """
    buffers: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if inline or raw.nbytes < _OUT_OF_BAND:
            return True
        buffers.append(raw)
        return False

    file = io.BytesIO()
    pickler = _Pickler(file, in_band)
    pickler.reply, pickler.local, pickler.shared, pickler.enclose = reply, local, shared or {}, enclose
    pickler.dump((value, _CLASSES))
    return Packet(file.getvalue(), buffers, pickler.reached)


def digest(value: Any) -> tuple[bytes | None, int, list[Any]]:
    """A digest of the value's pickle or None if it has none, the pickle's size, and what a packet has as `reached`."""
    sink = _Hashing()
    pickler = _Comparer(sink, lambda buffer: sink.write(buffer.raw()))
    try:
        pickler.dump(value)
    except Exception:
        return None, sink.size, pickler.reached
    return sink.hash.digest(), sink.size, pickler.reached


def load(packet: Packet) -> Any:
    return pickle.loads(packet.body, buffers=packet.buffers)[0]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    reply = local = False
    logs: KnownLogs | None = None
    shared: Mapping[int, Pickled] = {}
    enclose: Container[Hashable] = ()

    def __init__(self, file: Any, in_band: Callable[[pickle.PickleBuffer], Any]) -> None:
        super().__init__(file, protocol=5, buffer_callback=in_band)
        self.classes: dict[Hashable, type] = {}
        self.reached: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (kind is FunctionType or kind is type) and _is_ours(value):  # Most of a request, and slow to look up.
            return NotImplemented
        if kind is np.ndarray or kind is np.memmap:
            if self.local and (mapped := arrays.reduce_mapped(value)):
                return mapped
            return arrays.reduce_array(value) if kind is np.ndarray else NotImplemented
        if arrays.is_tensor(kind):
            return arrays.reduce_tensor(value)
        if id(value) in self.shared:
            pickled = self.shared[id(value)]
            return _unpack, (pickled.digest, pickled.body if pickled.digest in self.enclose else None)
        if (kind is Failure or kind is Failed) and value.error is not None:
            return _revive, (kind, *_preserve(value.error, self.reply))
        if kind is CodeType:  # cloudpickle may drop the file name, and with it the source lines of tracebacks.
            self.reached.append(value)
            return marshal.loads, (marshal.dumps(value, _WITHOUT_REFERENCES),)
        if kind is KnownLogs:
            self.logs = value
            return dict, ()
        if kind is Log and self.logs:
            start = self.logs.lengths.get(value.name, 0)
            return _extended, (self.logs, value.name, start, value[start:])
        if value is _CLASSES:
            return _enrol, (list(self.classes.items()),)
        if self.reply and isinstance(value, type) and value in _received_classes:
            # Sent back by value, the copy's methods and attributes would overwrite those of the user's own class.
            return _sent_class, (_received_classes[value],)
        if kind is functools.cached_property:  # It holds a lock on Python 3.11.
            return _cached_property, (value.func, value.attrname)
        if kind is CACHED_FUNCTION and not _is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and issubclass(kind, _NAMED):
            self.reached.append(value)
        if not self.reply and reduced is not NotImplemented and isinstance(value, type):
            name = _ORIGIN, id(value)
            self.classes[name] = _sent_classes[name] = value
        return reduced


class _Comparer(_Pickler):
    """Leaves out what rightly differs between processes."""

    local = True

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, io.IOBase):  # cloudpickle would read it.
            raise TypeError("an open file")
        if issubclass(kind, random.Random) or kind.__name__ in ("Generator", "RandomState"):
            return str, (kind.__name__,)
        return super().reducer_override(value)


class _Hashing:
    size = 0

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()

    def write(self, data: Any) -> None:
        self.hash.update(data)
        self.size += len(data)


def _is_ours(named: Any) -> bool:
    """Whether this function or class lies at the top of one of this package's modules."""
    name = named.__module__
    ours = isinstance(name, str) and name.startswith("ckptds.")
    return ours and getattr(sys.modules.get(name), named.__qualname__, None) is named


def _is_importable(function: Any) -> bool:
    module = getattr(function, "__module__", None)
    found = sys.modules.get(module) if module and module != "__main__" else None
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is function


def _unpack(digest: bytes, body: bytes | None) -> Any:
    def make() -> Any:
        if body is None:
            raise Missing(digest)
        return load(Packet(body, []))

    return _unpacked.get(digest, make)


def _extended(copies: dict[bytes, Log], name: bytes, start: int, rest: list[Any]) -> Log:
    log = copies[name] = _log_copies[name] if start else Log()
    _log_copies[name] = log
    log += rest[len(log) - start :]
    return log


def forget_functions(stale: Callable[[Any], bool]) -> None:
    """In a worker: let go of functions that it has been sent. The parent sends one again if it is needed."""
    _unpacked.forget(stale)


def _enrol(classes: list[tuple[Hashable, type]]) -> None:
    _received_classes.update((cls, name) for name, cls in classes)


def _sent_class(name: Hashable) -> type:
    return _sent_classes[name]


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _cached_property(function: Any, name: str | None) -> Any:
    made = functools.cached_property(function)
    made.attrname = name
    return made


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
