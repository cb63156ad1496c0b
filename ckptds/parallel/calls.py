"""What a map does to its elements, as an object that can be sent to a worker."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any


class Call:
    """Subclasses write `__call__`, and `many` if they have a `batch_size`."""

    batch_size: int | None = None

    def __call__(self, item: Any) -> Any:
        raise NotImplementedError

    @property
    def kept(self) -> "Call":
        """The part that a worker is sent once and keeps. The rest travels with each task."""
        return self

    def many(self, items: list[Any]) -> list[Any]:
        """The results for up to `batch_size` items, or an error that need not say which is to blame."""
        return [self(item) for item in items]

    def each(self, items: Iterable[Any]) -> Iterator[Any]:
        """The results in order. An error comes in the place of its own item."""
        if not self.batch_size:
            for item in items:
                yield self(item)
            return
        items, failure = iter(items), None
        while failure is None:
            batch: list[Any] = []
            try:
                batch.extend(islice(items, self.batch_size))
            except Exception as error:
                failure = error
            if not batch:
                break
            results = None
            with suppress(Exception):
                results = self.many(batch) if len(batch) > 1 else None
            yield from (self(item) for item in batch) if results is None else results
        if failure is not None:
            raise failure


class WrappedCall(Call):
    """A call that a plan has put around another."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.batch_size = call.batch_size

    def many_except(self, kind: type, items: list[Any]) -> list[Any]:
        """Items of type `kind` keep their places in the result, and the wrapped call does not see them."""
        others = [item for item in items if type(item) is not kind]
        results = iter(self.call.many(others) if others else ())
        return [item if type(item) is kind else next(results) for item in items]


INIT_FAILED = "ckptds: raised by init"
"""The note on an error from `Once`, for which no element is to blame."""

_names: dict[int, tuple[Any, bytes]] = {}
"""By the `id` of a function: a reference to it, and the name that it has in every process."""
_done: set[tuple[int, bytes]] = set()
_locks: dict[tuple[int, bytes], threading.RLock] = {}


class Once:
    """Runs `function` the first time that it, or a copy of it, is called in each process."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        if (key := id(function)) not in _names:
            reference: Any = function
            if type(function).__weakrefoffset__:
                reference = weakref.ref(function, lambda _: _names.pop(key, None))
            _names.setdefault(key, (reference, os.urandom(16)))
        self.name = _names[key][1]

    def __call__(self) -> None:
        key = os.getpid(), self.name
        if key not in _done:
            with _locks.setdefault(key, threading.RLock()):
                if key not in _done:
                    try:
                        self.function()
                    except Exception as error:
                        error.add_note(INIT_FAILED)
                        raise
                    _done.add(key)


def run_init(init: Callable[[], Any] | None) -> None:
    if init is not None:
        Once(init)()
