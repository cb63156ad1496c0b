"""Reading ahead: a feed queues elements with their snapshots, and a cursor hands them on.

The cursor's snapshot is the one that came with the last element it handed on, so what is queued leaves no trace.
"""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

from ckptds.core.context import Context, Restore, log
from ckptds.core.cursor import END, Cursor, Nothing, Run
from ckptds.core.layout import Snapshot
from ckptds.core.stage import Stage
from ckptds.parallel.threads import GRACE, POLL, Crew, Pool, current

Entry: TypeAlias = tuple[Any, Snapshot]
"""An element and the snapshot just after it. A feed's last entry has END or a `Failure` for its element."""

_TURN = 0.01
"""How long, in seconds, a feed keeps a thread that others are waiting for."""


class Failure:
    """An exception on its way to the position where it belongs."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def release(self) -> BaseException:
        """The exception, to be raised. Were it still held here, its traceback would keep the iterator in a cycle."""
        error = self.error
        del self.error
        return error


class Feed:
    """Keeps a queue filled from a stage, on a thread of a pool.

    Only whoever holds `_working` touches the source, and `_scheduled` is held while a `_work` is queued or running.
    A full feed gives its thread back. All public methods but `step` and `hungry` are for the one consumer.
    """

    capacity = 1
    """How many entries may wait in the queue."""
    paused = True
    finished = False
    """The last entry has been queued."""
    closed = False
    _pool: Pool | None = None
    _crew: Crew | None = None

    def __init__(self, stage: Stage, ctx: Context) -> None:
        self.stage = stage
        self.ctx = ctx
        self.queue: SimpleQueue[Any] = SimpleQueue()
        self._scheduled = threading.Lock()
        self._working = threading.Lock()

    def open(self, state: Snapshot) -> Snapshot:
        """Put the source at `state`, and return its snapshot there."""
        raise NotImplementedError

    def advance(self, count: int) -> tuple[int, Snapshot]:
        """Advance the source of a paused, empty feed."""
        raise NotImplementedError

    def step(self) -> None:
        """Queue some more."""
        raise NotImplementedError

    def find_pool(self) -> Pool:
        raise NotImplementedError

    def release(self) -> None:
        """Let go of the source. It may be called twice."""

    @property
    def crew(self) -> Crew:
        if self._crew is None:
            self._crew = Crew.of(self.ctx)
        return self._crew

    def hungry(self) -> bool:
        return self.queue.qsize() < self.capacity

    def empty(self) -> bool:
        return self.queue.empty()

    def near(self, count: int) -> bool:
        """Reading `count` more elements would be no more than the usual read-ahead."""
        return count <= self.capacity

    def take(self) -> Entry:
        entry: Entry = self.crew.take(self.queue)
        self.wake()
        return entry

    def drop(self) -> Entry:
        """`take`, for a caller that has no use for the element."""
        return self.take()

    def discard(self, queued: Any) -> None:
        """Undo what queueing this has started."""

    def drain(self) -> None:
        with suppress(Empty):
            while True:
                self.discard(self.queue.get_nowait())

    def fail(self, error: BaseException) -> None:
        self.queue.put((Failure(error), None))

    def resume(self) -> None:
        if self._pool is None:
            self._pool = self.find_pool()
        self.paused = False
        self.wake()

    def pause(self) -> None:
        """Stop reading, and wait for what is being read."""
        self.paused = True
        while not self._working.acquire(timeout=POLL):
            self.crew.check()
        self._working.release()

    def reopen(self, state: Snapshot) -> None:
        """After a failure has been taken: go back to a snapshot of this run."""
        self.pause()
        self.ctx = self.ctx._replace(restore=Restore())
        self.finished = False
        self.open(state)

    def wake(self) -> None:
        if not (self.paused or self.finished) and self.hungry() and self._scheduled.acquire(False):
            assert self._pool is not None
            self._pool.submit(self._work)

    def close(self) -> None:
        """If a thread is stuck in the source, that thread releases it later."""
        self.closed = self.paused = True
        if self._crew is not None and self._crew.inherited:
            return
        hurried = current.task is self or self.ctx.resources.closed.is_set() or sys.is_finalizing()
        self._release_if_free(0 if hurried else GRACE)

    def _release_if_free(self, patience: float) -> None:
        if self._working.acquire(timeout=patience):
            try:
                self.drain()
                self.release()
            finally:
                self._working.release()

    def _work(self) -> None:
        assert self._pool is not None
        pool, closed = self._pool, self.crew.closed
        with self._working:
            current.task = self
            turn_ends = time.monotonic() + _TURN
            try:
                while not (self.paused or self.finished or closed.is_set()) and self.hungry():
                    self.step()
                    if pool.contended and time.monotonic() > turn_ends:
                        break
            except BaseException as error:
                self.finished = True
                self.fail(error)
            current.task = None
        self._scheduled.release()
        if self.closed:
            try:
                self._release_if_free(0)
            except BaseException:
                log.exception("closing %s failed", self.stage.op)
        elif not closed.is_set():
            self.wake()


class LocalFeed(Feed):
    """A feed with its source in this process. Unless `find_pool` is overridden, it has a thread to itself."""

    source: Cursor[Any] = Nothing()
    _own: Pool | None = None

    def open(self, state: Snapshot) -> Snapshot:
        self.source.close()
        self.source = self.stage.open(self.ctx, state)
        return self.source.snapshot()

    def advance(self, count: int) -> tuple[int, Snapshot]:
        return self.source.advance(count), self.source.snapshot()

    def step(self) -> None:
        self.read()

    def read(self) -> Any:
        element = next(self.source.elements, END)
        entry = element, self.source.snapshot()
        self.finished = element is END
        self.queue.put(entry)
        return element

    def find_pool(self) -> Pool:
        self._own = Pool(self.crew, 1)
        return self._own

    def release(self) -> None:
        self.source.close()

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._own is not None:
                self._own.retire()


class AheadCursor(Cursor[Stage]):
    """Hands on what a feed has read. The feed starts with the first element asked for."""

    _ended = False
    _state: Snapshot = None

    def __init__(self, feed: Feed, state: Snapshot) -> None:
        self.feed = feed
        super().__init__(feed.stage, feed.ctx, state)

    def start(self, state: Snapshot) -> None:
        self._state = self.feed.open(state)

    def run(self) -> Run:
        if self._ended:
            return
        self.feed.resume()
        take = self.feed.take
        while True:
            element, state = take()
            if type(element) is Failure:
                raise element.release()
            self._state = state
            if element is END:
                self._ended = True
                return
            yield element

    def snapshot(self) -> Snapshot:
        return self._state

    def skip(self, count: int) -> int:
        feed = self.feed
        passed = 0
        while passed < count and not self._ended:
            if feed.empty() and (feed.paused or not feed.near(count - passed)):
                self.restart()
                feed.pause()
                if feed.empty():
                    break
            element, state = feed.drop()
            if type(element) is Failure:
                self.restart()
                feed.reopen(self._state)
                break
            self._state = state
            if element is END:
                self.restart()
                self._ended = True
            else:
                passed += 1
        if passed < count and not self._ended:
            more, self._state = feed.advance(count - passed)
            passed += more
        return passed

    def release(self) -> None:
        self.feed.close()
