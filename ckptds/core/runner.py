"""Running a pipeline for one iterator: where it stands, and the cursor that leads on from there."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from ckptds.core.context import Context, Resources, Restore
from ckptds.core.cursor import END, Cursor, Nothing, Run
from ckptds.core.description import Scope
from ckptds.core.layout import Snapshot
from ckptds.core.restoring import reopen, undeferred
from ckptds.core.stage import Stage


class Stream(NamedTuple):
    """What an iterator is reading."""

    stage: Stage
    scope: Scope
    epoch: int


Place: TypeAlias = tuple[int, Snapshot, Stream]
"""A position, its snapshot and its stream. Unlike a blob, it costs nothing to take."""


def _nothing() -> Run:
    yield from ()


class _OnError:
    """Not a `contextmanager`, which would turn the error that stands for a `StopIteration` back into one."""

    def __init__(self, handle: Callable[[BaseException], None]) -> None:
        self._handle = handle

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._handle(error)


class Runner:
    """`at` is the truth, and is replaced in one assignment after each element: so it can be read at any instant, from
    any thread. The cursor is only a way from there to the next element. After any exception it is thrown away, and
    opened again from `at`.

    A lock for each element would cost more than a short pipeline does. Instead the fast path is the generator
    `elements`, which Python lets only one thread into. All else takes the lock, and then waits to close that generator.
    """

    def __init__(self, stream: Stream, as_dataset: Callable[[Stage], Any]) -> None:
        self.at: Place = (0, None, stream)
        self.elements = _nothing()
        """Whenever it has nothing to give, or another thread is in it, call `next`."""
        self._as_dataset = as_dataset
        self._lock = threading.Lock()
        self._resources = Resources()
        self._cursor: Cursor[Any] = Nothing()
        self._source: Iterator[Any] | None = None
        """The elements that follow `at`, or None if the cursor cannot be trusted to stand there."""
        self._ended = False

    def next(self) -> Any:
        """The next element, or END."""
        with self._alone():
            with _OnError(self._recover):
                while self._ready():
                    elements = self._recorded()
                    if (element := next(elements, END)) is not END:
                        break
                    self._reach_end()
                else:
                    return END
            self.elements = elements  # Only now, when no recovery can close the cursor under it.
            if self._resources.closed.is_set():
                self.elements = _nothing()
            return element

    def has_ended(self) -> bool:
        """Look for the next element, and keep it for `next`."""
        with self._alone(), _OnError(self._recover):
            while source := self._ready():
                self._source = None
                if (element := next(source, END)) is not END:
                    self._source = chain([element], self._cursor.elements)
                    return False
                self._reach_end()
        return True

    def advance(self, count: int) -> int:
        left = count
        with self._alone(), _OnError(self._recover):
            while left and (source := self._ready()):
                self._source = None
                if source is not self._cursor.elements:  # `has_ended` has taken the cursor past `at`.
                    continue
                if passed := self._cursor.advance(left):
                    self.at = (self.at[0] + passed, self._cursor.snapshot(), self.at[2])
                if left := left - passed:
                    self._reach_end()
                else:
                    self._source = source
        return count - left

    def go_to(self, place: Place) -> None:
        """Go to a place that this runner has been at, or to the start of a stream."""
        with self._alone():
            self._revive()
            self._move(place, Nothing())

    def start_next_epoch(self) -> None:
        stream = self.at[2]
        self.go_to((0, None, stream._replace(epoch=stream.epoch + 1)))

    def restore(self, place: Place, saved: Scope, restore: Restore, announce: Callable[[], None]) -> None:
        """Go to a place that `saved` described. If that or `announce` raises, nothing changes."""
        position, state, stream = place
        with self._alone():
            was_closed = self._revive()
            cursor: Cursor[Any] = Nothing()
            try:
                scope, cursor = reopen(stream.scope, stream.stage.open, self._context(stream, restore), saved, state)
                restore.finish()
                announce()
            except BaseException as error:
                cursor.close()
                if was_closed:
                    self._resources.close()
                _unmask(error)
                raise
            self._move((position, None if state is None else cursor.snapshot(), stream._replace(scope=scope)), cursor)
            self._source = cursor.elements

    def close(self) -> None:
        """It never waits for a `next` in flight. That fails, or the one after it does, and closes the cursor."""
        self._resources.closed.set()
        try:
            if self._lock.acquire(blocking=False):
                try:
                    if self._stop_elements():
                        self._drop(Nothing())
                finally:
                    self._lock.release()
        finally:
            self._resources.close()
            if not self._stop_elements():
                self.elements = _nothing()

    def _recorded(self) -> Run:
        source, self._source = self._source, None
        assert source is not None
        position, _, stream = self.at
        cursor = self._cursor
        snapshot = cursor.snapshot
        try:
            for element in source:
                position += 1
                self.at = (position, snapshot(), stream)
                yield element
        except BaseException as error:
            if not (isinstance(error, GeneratorExit) and raised_here(error)):
                self._recover(error)
                raise
        if self._cursor is cursor:  # After an interrupt, a traceback may keep this generator beyond its cursor.
            self._source = cursor.elements

    def _stop_elements(self) -> bool:
        """Close the fast path, and say whether no thread was in it."""
        try:
            self.elements.close()
        except ValueError:
            return False
        return True

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self._lock:
            while not self._stop_elements():
                time.sleep(0.0001)
            yield

    def _recover(self, error: BaseException) -> None:
        self._drop(Nothing())
        _unmask(error)
        if isinstance(error, Exception) and not self._resources.closed.is_set():
            note = f"ckptds: the iterator stays at position {self.at[0]} of {self.at[2].stage!r}"
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)

    def _context(self, stream: Stream, restore: Restore) -> Context:
        return Context(self._resources, self._as_dataset, restore, (stream.epoch,), switches=stream.scope.switches)

    def _ready(self) -> Iterator[Any] | None:
        """The elements that follow `at`, from a cursor opened there if need be. None if the stream has ended."""
        if self._resources.closed.is_set():
            raise ValueError("the iterator is closed")
        if self._source is None and not self._ended:
            _, snapshot, stream = self.at
            self._drop(Nothing())
            stream.scope.prepare()
            self._cursor = stream.stage.open(self._context(stream, Restore()), snapshot)
            self._source = self._cursor.elements
        return self._source

    def _reach_end(self) -> None:
        position, _, stream = self.at
        if longer := undeferred(stream.scope):
            self._move((position, self._cursor.snapshot(), stream._replace(scope=longer)), Nothing())
        else:
            self._drop(Nothing())
            self._ended = True
            self._resources.rest()

    def _move(self, place: Place, cursor: Cursor[Any]) -> None:
        self._source, self._ended = None, False
        self.at = place
        self._drop(cursor)

    def _drop(self, replacement: Cursor[Any]) -> None:
        self._source = None
        old, self._cursor = self._cursor, replacement
        old.close()

    def _revive(self) -> bool:
        was_closed = self._resources.closed.is_set()
        if was_closed:
            self._drop(Nothing())
            self._resources = Resources()
        return was_closed


def _unmask(error: BaseException) -> None:
    if isinstance(error, StopIteration):
        raise RuntimeError("a function in the pipeline raised StopIteration") from error


def raised_here(error: BaseException) -> bool:
    """Whether Python raised this in the frame that has caught it, so that it comes from no function of the user's."""
    return error.__traceback__ is None or error.__traceback__.tb_next is None
