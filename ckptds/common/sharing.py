"""Letting the many datasets of one pipeline share what they find out from outside, such as a list of files."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


class Findings:
    """Results by key, of which it keeps the `most` that were used last. Threads that want the same one find it once."""

    def __init__(self, most: int = 512) -> None:
        self._most = most
        self._lock = threading.Lock()
        self._found: OrderedDict[Hashable, tuple[threading.Lock, list[Any]]] = OrderedDict()

    def get(self, key: Hashable, find: Callable[[], T]) -> T:
        with self._lock:
            kept = self._found  # `close` may replace it at any instant.
            if (slot := kept.get(key)) is None:
                slot = kept[key] = threading.Lock(), []
                if len(kept) > self._most:
                    kept.popitem(last=False)
            kept.move_to_end(key)
        lock, result = slot
        with lock:
            if not result:
                result.append(find())
        found: T = result[0]
        return found

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._found.pop(key, None)

    def close(self) -> None:
        """It takes no lock, since it may run in a signal handler."""
        self._found = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Findings, ()


_current: ContextVar[tuple[Findings, Hashable] | None] = ContextVar("findings", default=None)


class _Within:
    """Not a `contextmanager`, which would cost each inner dataset several times as much."""

    def __init__(self, value: tuple[Findings, Hashable] | None) -> None:
        self._value = value

    def __enter__(self) -> None:
        self._token = _current.set(self._value)

    def __exit__(self, *details: object) -> None:
        _current.reset(self._token)


def sharing(findings: Findings | None = None, occasion: Hashable = None) -> AbstractContextManager[None]:
    """Within this, `shared` finds each thing once for each `occasion`. Without `findings`, an outer one's serve."""
    return _Within((findings, occasion) if findings else _current.get() or (Findings(), None))


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, which shares nothing."""
    with _Within(None):
        return function(*arguments)


def shared(key: Hashable, find: Callable[[], T]) -> T:
    """`find()`, or what it gave earlier for `key` if this is within `sharing`."""
    current = _current.get()
    return find() if current is None else current[0].get((current[1], key), find)
