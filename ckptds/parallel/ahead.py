"""Reading ahead: a producer queues elements with their snapshots, and a cursor hands them on.

The cursor's snapshot is the one that came with the last element it handed on, so what is queued leaves no trace.
"""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias, cast

from ckptds.common.messages import log
from ckptds.kernel.context import Context, Restore
from ckptds.kernel.cursor import END, Cursor, Nothing, Run
from ckptds.kernel.layout import Snapshot
from ckptds.kernel.profiling import waiting
from ckptds.kernel.stage import Stage
from ckptds.parallel.failures import Failure
from ckptds.parallel.pool import GRACE, POLL, Pool, Pools, current
from ckptds.parallel.stopping import Stop, stoppable

Entry: TypeAlias = tuple[Any, Snapshot]
"""An element and the snapshot just after it. A producer's last entry has END or a `Failure` for its element."""

_TURN = 0.01
"""How long, in seconds, a producer keeps a thread that others are waiting for."""


def read_ahead(source: Stage, depth: int, ctx: Context, state: Snapshot) -> Cursor[Any]:
    """A cursor over `source`, which a thread reads up to `depth` elements ahead."""
    return AheadCursor(Producer(source, stoppable(ctx), depth), state)


class Producer:
    """Keeps a queue filled from a stage, on a thread of `pool`, or without one on a thread of its own.

    Only whoever holds `_working` touches the source, and `_scheduled` is held while a `_work` is queued or running.
    A full producer gives its thread back. All public methods but `step`, `fail` and `hungry` are for the one consumer.
    Its context comes from `stoppable`, and closing it sets that stop.
    """

    source: Cursor[Any] = Nothing()
    paused = True
    finished = False
    """The last entry has been queued."""
    closed = False

    def __init__(self, stage: Stage, ctx: Context, capacity: int, pool: Pool | None = None) -> None:
        self.stage = stage
        self.ctx = ctx
        self.capacity = capacity
        """How many items may wait in the queue."""
        self.pool = pool
        self.queue: SimpleQueue[Any] = SimpleQueue()
        self._own_pool = pool is None
        self._scheduled = threading.Lock()
        self._working = threading.Lock()

    @property
    def pools(self) -> Pools:
        return self.pool.pools if self.pool else Pools.of(self.ctx)

    def open(self, state: Snapshot) -> Snapshot:
        """Put the source at `state`. Returns its snapshot there, or None to leave that to `first_snapshot`."""
        self.source.close()
        self.source = self.ctx.open(self.stage, state)
        return self.source.snapshot()

    def first_snapshot(self) -> Snapshot:
        return None

    def advance(self, count: int) -> tuple[int, Snapshot]:
        """Advance the source of a paused, empty producer."""
        return self.source.advance(count), self.source.snapshot()

    def step(self) -> Any:
        """Queue some more."""
        element = next(self.source.elements, END)
        entry = element, self.source.snapshot()
        self.finished = element is END
        self.queue.put(entry)
        return element

    def fail(self, error: BaseException) -> None:
        self.queue.put((Failure(error), None))

    def hungry(self) -> bool:
        return self.queue.qsize() < self.capacity

    def empty(self) -> bool:
        return self.queue.empty()

    def near(self, count: int) -> bool:
        """Reading `count` more elements would be no more than the usual read-ahead."""
        return count <= self.capacity

    def take(self) -> Entry:
        entry: Entry = self.pools.take(self.queue)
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

    def resume(self, *, awaited: bool = True) -> None:
        """Start reading. It is not `awaited` if the consumer has yet to ask for anything."""
        if self.pool is None:
            self.pool = Pool(self.pools, 1)
        self.paused = False
        self.wake()

    def pause(self) -> None:
        """Stop reading, and wait for what is being read."""
        self.paused = True
        while not self._working.acquire(timeout=POLL):
            self.pools.check()
        self._working.release()

    def reopen(self, state: Snapshot) -> None:
        """After a failure has been taken: go back to a snapshot of this run."""
        self.pause()
        self.ctx = self.ctx._replace(restore=Restore(run=self.ctx.restore.run))
        self.finished = False
        self.open(state)

    def wake(self) -> None:
        if not (self.paused or self.finished) and self.hungry() and self._scheduled.acquire(False):
            assert self.pool is not None
            self.pool.submit(self._work)

    def close(self) -> None:
        """If a thread is stuck in the source, that thread releases it later."""
        self.closed = self.paused = True
        cast(Stop, self.ctx.hooks[-1]).set()
        if self.pool and self.pools.inherited:
            return
        hurried = current.job is self or self.ctx.resources.closed.is_set() or sys.is_finalizing()
        try:
            self._release_if_free(0 if hurried else GRACE)
        finally:
            if self.pool and self._own_pool:
                self.pool.retire()

    def _release_if_free(self, patience: float) -> None:
        if self._working.acquire(timeout=patience):
            try:
                self.drain()
                self.source.close()
            finally:
                self._working.release()

    def _work(self) -> None:
        assert self.pool is not None
        pool, closed = self.pool, self.pools.closed
        with self._working:
            current.job = self
            turn_ends = time.monotonic() + _TURN
            try:
                while not (self.paused or self.finished or closed.is_set()) and self.hungry():
                    self.step()
                    if pool.contended and time.monotonic() > turn_ends:
                        break
            except BaseException as error:
                self.finished = True
                self.fail(error)
            current.job = None
        self._scheduled.release()
        if self.closed:
            try:
                self._release_if_free(0)
            except BaseException:
                log.exception("closing %s failed", self.stage.op)
        elif not closed.is_set():
            self.wake()


class AheadCursor(Cursor[Stage]):
    """Hands on what a producer has read. The producer starts with the first element asked for."""

    _ended = False
    _state: Snapshot = None

    def __init__(self, producer: Producer, state: Snapshot) -> None:
        self.producer = producer
        super().__init__(producer.stage, producer.ctx, state)

    def start(self, state: Snapshot) -> None:
        self._state = self.producer.open(state)

    def run(self) -> Run:
        if self._ended:
            return
        self.producer.resume()
        take = waiting(self.ctx, self.producer.take)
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
        if self._state is None:
            self._state = self.producer.first_snapshot()
        return self._state

    def skip(self, count: int) -> int:
        """Use up what has been read ahead, and have the source itself skip the rest."""
        producer = self.producer
        passed, drop = 0, waiting(self.ctx, producer.drop)
        while passed < count and not self._ended:
            if producer.empty() and (producer.paused or not producer.near(count - passed)):
                self.restart()
                waiting(self.ctx, producer.pause)()
                if producer.empty():
                    break
            element, state = drop()
            if type(element) is Failure:
                self.restart()
                producer.reopen(self._state)
                break
            self._state = state
            if element is END:
                self.restart()
                self._ended = True
            else:
                passed += 1
        if passed < count and not self._ended:
            more, self._state = producer.advance(count - passed)
            passed += more
        return passed

    def release(self) -> None:
        self.producer.close()
