"""Waiting for several requests at once.

The threads are daemons, unlike those of `ThreadPoolExecutor`, so a store that is down cannot hold up a program's exit.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")

AT_ONCE = 48
"""How many requests one caller keeps in flight."""
MOST_THREADS = 96
_IDLE_SECONDS = 5.0


class Task(Generic[T]):
    """A call that starts in the background. Whoever needs its result before a thread is free makes the call itself."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._pid = os.getpid()
        self._claimed, self._done = threading.Lock(), threading.Event()
        self._error: BaseException | None = None
        _pool.add(self)

    def run(self) -> None:
        if self._claimed.acquire(blocking=False):
            try:
                self._value = self._function()
            except BaseException as error:
                self._error = error
            self._done.set()

    def result(self) -> T:
        """Ask at most once."""
        if self._pid != os.getpid() or self._claimed.acquire(blocking=False):
            return self._function()
        self._done.wait()
        if self._error is not None:
            raise self._error
        return self._value

    def cancel(self) -> None:
        self._claimed.acquire(blocking=False)


class _Pool:
    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Task[Any]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0

    def add(self, task: Task[Any]) -> None:
        with self._lock:
            self._unfinished += 1
            self._tasks.put(task)
            if self._threads < min(self._unfinished, MOST_THREADS):
                with suppress(RuntimeError):  # No more threads are to be had, and none is needed.
                    threading.Thread(target=self._work, name="ckptds-files", daemon=True).start()
                    self._threads += 1

    def _work(self) -> None:
        while True:
            try:
                self._tasks.get(timeout=_IDLE_SECONDS).run()
                finished = 1
            except queue.Empty:
                finished = 0
            with self._lock:
                self._unfinished -= finished
                if not finished and self._threads > self._unfinished:
                    self._threads -= 1
                    return


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def side_by_side(function: Callable[[T], U], items: Iterable[T], at_once: int = AT_ONCE) -> Iterator[U]:
    """`map(function, items)`, with up to `at_once` calls in progress. An error comes in its item's turn."""
    calls = (partial(function, item) for item in items)
    first = list(islice(calls, at_once))
    if len(first) == 1 < at_once:
        yield first[0]()
        return
    tasks = deque(map(Task, first))
    try:
        while tasks:
            result = tasks.popleft().result()
            tasks.extend(map(Task, islice(calls, 1)))
            yield result
    finally:
        for task in tasks:
            task.cancel()
