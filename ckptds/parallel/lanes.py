"""Inner datasets in worker processes, as the parent sees them. Each stays with one process, where its cursor lives."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from ckptds.core.context import Context, Restore
from ckptds.core.cursor import END, Run
from ckptds.core.layout import Snapshot
from ckptds.core.stage import Role, Stage
from ckptds.parallel import hosting
from ckptds.parallel.ahead import AheadCursor, Failure, Feed
from ckptds.parallel.pickling import Recent
from ckptds.parallel.processes import STRIKES, WorkerDied, WorkerProcess
from ckptds.parallel.requests import Request, TransportError, WorkerError
from ckptds.parallel.threads import Crew, Pool
from ckptds.parallel.weight import capacity_for
from ckptds.parallel.workers import Workers

_numbers = itertools.count()


class _Lane:
    """A process and the one thread that talks to it."""

    def __init__(self, crew: Crew) -> None:
        self.pool = Pool(crew, 1)
        self.process = WorkerProcess(crew)
        self.feeds: set[ProcessFeed] = set()

    def load(self) -> tuple[int, int]:
        feeds = list(self.feeds)
        return sum(not feed.finished for feed in feeds), len(feeds)

    def readers(self) -> int:
        return sum(feed.claimed and not feed.finished for feed in list(self.feeds))


class _Lanes:
    def __init__(self, crew: Crew, workers: Workers) -> None:
        self.parcels = Recent()
        self._lanes = [_Lane(crew) for _ in range(workers.count)]

    def least_loaded(self) -> _Lane:
        return min(self._lanes, key=_Lane.load)

    def least_read(self) -> _Lane:
        return min(self._lanes, key=_Lane.readers)


class ProcessFeed(Feed):
    """Everything that talks to the worker runs on the lane's thread.

    `_tail` is the snapshot after the last entry queued. Whenever the worker's cursor may be lost or elsewhere, it is
    opened there again.
    """

    capacity = 2
    claimed = False
    """It is being read, and not just waiting for its turn."""
    _tail: Snapshot = None
    _life: int | None = None
    """The life of the lane's process in which the cursor stands at `_tail`."""
    _singly = 0
    """How many elements to ask for one at a time, to find the one that made a request fail."""
    _count = 0
    _origin: tuple[Snapshot, ...] = ()

    def __init__(self, stage: Stage, ctx: Context, workers: Workers) -> None:
        super().__init__(stage, ctx)
        self._lanes = self.crew.shared((_Lanes, workers.key(ctx)), lambda: _Lanes(self.crew, workers))
        self._lane = self._lanes.least_loaded()
        self._lane.feeds.add(self)
        self._number = next(_numbers)
        self._name = workers.name

    def find_pool(self) -> Pool:
        return self._lane.pool

    def claim(self) -> None:
        """A long dataset that was started before its turn may find that its lane is now the busier one: it moves."""
        if not self.claimed and self._origin and not self.finished and self._scheduled.acquire(False):
            lane = self._lanes.least_read()
            if lane.readers() < self._lane.readers():
                self._leave()
                self._lane, self._pool, self._life = lane, lane.pool, None
                lane.feeds.add(self)
            self._scheduled.release()
        self.claimed = True

    def open(self, state: Snapshot) -> Snapshot:
        self._tail, self._life = state, None
        if state is None:
            return None
        restore = self.ctx.restore
        mirror = Restore(adapt=restore.adapt)
        mirror.edited, mirror.lossy = restore.edited, restore.lossy
        reported = self._wait_for(partial(self._open, mirror))
        restore.changes += reported.changes
        restore.warnings += reported.warnings
        return self._tail

    def origin(self) -> Snapshot:
        """The snapshot of the stage before its first element."""
        if not self._origin:
            self._wait_for(self._attend)
        return self._origin[0]

    def advance(self, count: int) -> tuple[int, Snapshot]:
        def advance() -> int:
            self._attend()
            passed, self._tail = self._ask(hosting.advance_stream, count)
            return int(passed)

        passed = self._wait_for(advance)
        self._count += passed
        return passed, self._tail

    def hungry(self) -> bool:
        return 2 * self.queue.qsize() <= self.capacity

    def step(self) -> None:
        count = 1 if self._singly else self.capacity // 2
        if count == 1:
            self._insist(partial(self._read, 1))
            self._singly = max(0, self._singly - 1)
            return
        try:
            self._read(count)
        except (WorkerDied, TransportError):
            self._life, self._singly = None, count

    def _read(self, count: int) -> None:
        self._attend()
        request = self._request(hosting.read_stream, count)
        entries, ended = request.send(self._lane.process.exchange)
        element, state = entries[-1]
        if ended:
            entries[-1] = END, state
        if type(element) is not Failure:
            self._tail = state
        self._count += len(entries) - (ended or type(element) is Failure)
        self.capacity = capacity_for(request.bytes_sent // len(entries) + 1, most=min(max(4 * len(entries), 16), 256))
        self.finished = ended or type(element) is Failure
        for entry in entries:
            self.queue.put(entry)

    def _attend(self) -> None:
        if self._life != self._lane.process.deaths:
            self._open(Restore())

    def _open(self, restore: Restore) -> Restore:
        ctx = self.ctx._replace(resources=None, restore=restore)  # type: ignore[arg-type]
        functions = [each for stage in self.stage.walk() for each in stage.fields(Role.FUNCTION).values()]
        fresh = self._tail is None
        shared = [each for each in functions if each is not None]
        opened: tuple[Snapshot, Restore] = self._ask(hosting.open_stream, self.stage, ctx, self._tail, shared=shared)
        self._tail, reported = opened
        self._life = self._lane.process.deaths
        if fresh:
            self._origin = (self._tail,)
        return reported

    def _request(self, function: Callable[..., Any], *arguments: Any, shared: Any = ()) -> Request:
        return Request(self._name, function, (self._number, *arguments), shared, self._lanes.parcels)

    def _ask(self, function: Callable[..., Any], *arguments: Any, shared: Any = ()) -> Any:
        return self._request(function, *arguments, shared=shared).send(self._lane.process.exchange)

    def _insist(self, action: Callable[[], Any]) -> Any:
        for _ in range(STRIKES):
            try:
                return action()
            except WorkerDied as death:
                how = str(death)
        raise WorkerError(
            f"{self._name} killed its worker {STRIKES} times in a row on one element of {self.stage!r}, "
            f"{self._count} after it was opened; the last one {how}. Fix the function, or filter the element out."
        )

    def _wait_for(self, action: Callable[[], Any]) -> Any:
        done: SimpleQueue[Any] = SimpleQueue()

        def job() -> None:
            try:
                done.put(self._insist(action))
            except BaseException as error:
                done.put(Failure(error))

        self._lane.pool.submit(job)
        result = self.crew.take(done)
        if type(result) is Failure:
            raise result.release()
        return result

    def close(self) -> None:
        self.closed = self.paused = True
        self.drain()
        self._leave()

    def _leave(self) -> None:
        lane, request = self._lane, self._request(hosting.close_stream)

        def forget() -> None:
            if lane.process.running:
                with suppress(Exception):  # The worker is gone, or the iterator closed.
                    request.send(lane.process.exchange)

        lane.feeds.discard(self)
        if not (self.crew.closed.is_set() or self.crew.inherited):
            lane.pool.submit(forget)


class ProcessCursor(AheadCursor):
    """Opened at None, it does not wait for its worker until something is asked of it."""

    feed: ProcessFeed
    _fresh = False

    def start(self, state: Snapshot) -> None:
        super().start(state)
        self._fresh = state is None

    def run(self) -> Run:
        self.feed.claim()
        return super().run()

    def snapshot(self) -> Snapshot:
        if self._state is None and self._fresh:
            self._state, self._fresh = self.feed.origin(), False
        return self._state
