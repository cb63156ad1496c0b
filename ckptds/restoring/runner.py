"""Running a pipeline for one iterator: where it stands, and the cursor that leads on from there."""

import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeAlias, TypeVar

from ckptds.kernel.context import CALLED_BACK, Context, Resources, Restore
from ckptds.kernel.cursor import END, Cursor, Nothing, Run
from ckptds.kernel.description import Scope
from ckptds.kernel.hooks import Hook
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.stage import Stage
from ckptds.kernel.witness import Recorder, Witness
from ckptds.restoring.reopening import reopen
from ckptds.restoring.switches import undeferred
from ckptds.restoring.verifying import MakeRecorder, verify

P = ParamSpec("P")
T = TypeVar("T")


class Stream(NamedTuple):
    """What an iterator is reading."""

    stage: Stage
    scope: Scope
    epoch: int
    witness: Witness | None = None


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


def _alone(method: Callable[Concatenate["Runner", P], T]) -> Callable[Concatenate["Runner", P], T]:
    """Run a method with the lock held and the fast path closed. A context manager could be interrupted holding it."""

    def locked(runner: "Runner", /, *args: P.args, **kwargs: P.kwargs) -> T:
        runner._check_caller()
        me = threading.get_ident()
        with runner._lock:
            try:
                runner._holder = me
                while not runner._stop_elements():
                    time.sleep(0.0001)
                return method(runner, *args, **kwargs)
            finally:
                runner._holder = None

    return locked


class Runner:
    """`at` is the truth, and is replaced in one assignment after each element: so it can be read at any instant, from
    any thread. The cursor is only a way from there to the next element. After any exception it is thrown away, and
    opened again from `at`.

    A lock for each element would cost more than a short pipeline does. Instead the fast path is the generator
    `elements`, which Python lets only one thread into. All else takes the lock, and then waits to close that generator.
    """

    def __init__(
        self,
        stream: Stream,
        as_dataset: Callable[[Stage], Any],
        hooks: tuple[Hook, ...],
        *,
        make_recorder: MakeRecorder = lambda stage, epoch: None,
    ) -> None:
        self.at: Place = (0, None, stream)
        self.elements = _nothing()
        """Whenever it has nothing to give, or another thread is in it, call `renew`."""
        self._as_dataset = as_dataset
        self._hooks = hooks
        self._make_recorder = make_recorder
        self._recorder: Recorder | None = None
        """The cursor's, if the witness may not be whole yet."""
        self._lock = threading.Lock()
        self._holder: int | None = None
        """The thread that has the lock."""
        self._pid = os.getpid()
        self._resources = Resources()
        self._run: bytes | None = None
        self._cursor: Cursor[Any] = Nothing()
        self._source: Iterator[Any] | None = None
        """The elements that follow `at`, or None if the cursor cannot be trusted to stand there."""
        self._ended = False

    @property
    def threads(self) -> set[int]:
        """Those that work for it in the background."""
        return self._resources.threads

    @_alone
    def renew(self) -> bool:
        """Have `elements` ready to give the next element. False if the stream has ended.

        It never moves `at`. That is left to the fast path, where no interrupt can come between that and the caller.
        """
        if not self._look_ahead():
            return False
        self.elements = self._recorded()
        self._resources.reader = weakref.ref(self.elements)
        if self._resources.closed.is_set():
            self.elements = _nothing()
        return True

    @_alone
    def has_ended(self) -> bool:
        return not self._look_ahead()

    def _look_ahead(self) -> bool:
        """Whether there is a next element, which is then kept."""
        with _OnError(self._recover):
            while source := self._ready():
                self._source = None
                if (element := next(source, END)) is not END:
                    self._source = chain(iter([element]), self._cursor.elements)
                    return True
                self._reach_end()
        return False

    @_alone
    def advance(self, count: int) -> int:
        left = count
        with _OnError(self._recover):
            while left and (source := self._ready()):
                self._source = None
                if source is not self._cursor.elements:  # `_look_ahead` has taken the cursor past `at`.
                    continue
                if passed := self._cursor.advance(left):
                    self.at = (self.at[0] + passed, self._cursor.snapshot(), self.at[2])
                if left := left - passed:
                    self._reach_end()
                else:
                    self._source = source
        return count - left

    @_alone
    def go_to(self, place: Place) -> None:
        """Go to a place that this runner has been at, or to the start of a stream."""
        self._revive()
        self._run = None
        self._move(place, Nothing())

    def start_next_epoch(self) -> None:
        stream = self.at[2]
        self.go_to((0, None, stream._replace(epoch=stream.epoch + 1)))

    @_alone
    def restore(self, place: Place, saved: Scope, restore: Restore, announce: Callable[[], None]) -> None:
        """Go to a place that `saved` described. If that or `announce` raises, nothing changes."""
        position, state, stream = place
        was_closed = self._revive()
        cursor: Cursor[Any] = Nothing()
        try:
            ctx, make = self._context(stream, restore), self._make_recorder
            witness = verify(stream.stage, stream.scope, ctx, saved, state, stream.witness, position, make)
            stream = stream._replace(witness=witness)
            recorder = self._recorder_at((position, state, stream), saved)
            scope, cursor = reopen(stream.scope, recorder.added_to(ctx) if recorder else ctx, saved, state)
            restore.finish()
            announce()
        except BaseException as error:
            cursor.close()
            if was_closed:
                self._resources.close()
            _unmask(error)
            raise
        self._move((position, None if state is None else cursor.snapshot(), stream._replace(scope=scope)), cursor)
        self._source, self._run, self._recorder = cursor.elements, restore.run, None if scope.switches else recorder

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
        recorder = self._recorder
        try:
            for element in source if recorder and recorder.goes_on(stream.witness, position) else ():
                assert recorder
                position, stream = position + 1, stream._replace(witness=recorder.after(stream.witness, element))
                self.at = (position, snapshot(), stream)
                yield element
                if not recorder.goes_on(stream.witness, position):
                    break
            for elements in (islice(source, 1), cursor.elements):  # Only the first can have been read ahead.
                for element in elements:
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

    def _check_caller(self) -> None:
        """Raise where waiting for the lock or for the fast path could never end."""
        if self._pid != os.getpid():
            if self._lock.locked() or inspect.getgeneratorstate(self.elements) == inspect.GEN_RUNNING:
                raise RuntimeError(
                    "this process was forked while the iterator was being read, and the reading thread stayed behind. "
                    "Make a new iterator, and restore this one's save_state() into it."
                )
            self._pid = os.getpid()
        me = threading.get_ident()
        if me in self._resources.threads or self._resources.is_reading() or self._holder == me:
            raise RuntimeError(CALLED_BACK)

    def _recover(self, error: BaseException) -> None:
        self._drop(Nothing())
        _unmask(error)
        if isinstance(error, Exception) and not self._resources.closed.is_set():
            note = f"ckptds: the iterator stays at position {self.at[0]} of {self.at[2].stage!r}"
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)

    def _context(self, stream: Stream, restore: Restore) -> Context:
        return Context(self._resources, self._as_dataset, restore, (stream.epoch,), hooks=self._hooks)

    def _recorder_at(self, place: Place, saved: Scope) -> Recorder | None:
        """A run with adapted arguments takes no witness as it goes, since a later check would start without them."""
        position, snapshot, stream = place
        witness = stream.witness
        if (position != witness.length if witness else snapshot is not None) or saved.switches:
            return None
        recorder = self._make_recorder(stream.stage, stream.epoch)
        return recorder if recorder and recorder.goes_on(witness, position) else None

    def _ready(self) -> Iterator[Any] | None:
        """The elements that follow `at`, from a cursor opened there if need be. None if the stream has ended."""
        if self._resources.closed.is_set():
            raise ValueError("the iterator is closed")
        if self._source is None and not self._ended:
            _, snapshot, stream = self.at
            self._drop(Nothing())
            stream.scope.prepare()
            ctx = self._context(stream, Restore(run=self._run))
            self._run, self._recorder = ctx.restore.run, self._recorder_at(self.at, stream.scope)
            ctx = self._recorder.added_to(ctx) if self._recorder else ctx
            self._cursor = ctx.open(ctx.planned(stream.scope.plan), snapshot)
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
